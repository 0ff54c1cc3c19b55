"""User code is retraced at each call, stores detect changes to it, and the caches stay bounded."""

import functools
import gc
import itertools
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
from helpers import KEY, ConstantAgent, assert_same_results, record_compilations

import jaxchaos as jc
from jaxchaos.backend import tracing
from jaxchaos.backend.jobs import CompiledJob
from jaxchaos.training.budget import Budget
from jaxchaos.training.job import TrainingJob

GLOBAL_SETTINGS = {"offset": 1}


def compute_measure(measure, agent=None, **options):
    agent = agent or ConstantAgent()
    return jc.sweep(agent, jc.TMaze(), steps=5, measure=measure, **options)["measure"].item()


@pytest.mark.slow
def test_modified_global_or_method_is_retraced(tmp_path, monkeypatch):
    def measure(run):
        return run.steps + GLOBAL_SETTINGS["offset"]

    @jc.component
    class UserAgent(ConstantAgent):
        pass

    assert compute_measure(measure, UserAgent(), store=tmp_path) == 6
    assert compute_measure(measure, UserAgent()) == 6
    monkeypatch.setitem(GLOBAL_SETTINGS, "offset", 2)
    with pytest.raises(ValueError, match="code .* has changed"):
        compute_measure(measure, UserAgent(), store=tmp_path)
    assert compute_measure(measure, UserAgent()) == 7

    assert jc.train(UserAgent(), jc.TMaze(), KEY, steps=5).agent_state == 5
    UserAgent.init = lambda self, weights, spec: jnp.int32(100)
    assert jc.train(UserAgent(), jc.TMaze(), KEY, steps=5).agent_state == 105


@pytest.mark.slow
def test_modified_module_attribute_or_array_is_retraced():
    settings = types.ModuleType("settings")

    def measure(run):
        return settings.scale * settings.offsets[0]

    for scale, offset, expected in [(1, 1, 1), (-1, 1, -1), (-2, 1, -2), (-2, 3, -6)]:
        settings.scale, settings.offsets = scale, jnp.array([offset])
        assert compute_measure(measure) == expected


@pytest.mark.slow
@pytest.mark.parametrize("is_bound_method", [False, True])
def test_modified_callable_object_is_retraced(is_bound_method):
    class ScaledSteps:
        def __call__(self, run):
            return self.scale * run.steps

    instance = ScaledSteps()
    for instance.scale in (1, 2):
        measure = instance.__call__ if is_bound_method else instance
        assert compute_measure(measure) == 5 * instance.scale


@pytest.mark.slow
def test_unchanged_code_is_not_recompiled():
    def train_and_sweep(learning_rate):
        @jc.component
        class UserAgent(jc.TabularQ):
            pass

        agent = UserAgent(learning_rate)
        run = jc.train(agent, jc.Centering(), KEY, steps=50)
        jc.sweep(agent, jc.Centering(), steps=50, measure=lambda run: run.steps)
        return np.asarray(run.agent_state.q).sum()

    user_function, x = jax.jit(lambda x: x + 1), np.zeros(3)
    q_sums = {train_and_sweep(1)}
    user_function(x)
    with record_compilations() as compilations:
        q_sums.update(map(train_and_sweep, (0.5, np.float32(0.25))))
        user_function(x)
    assert not compilations
    assert len(q_sums) == 3


@pytest.mark.slow
def test_map_target_follows_modified_pandas_settings():
    settings = pandas.Series({"height": 1.0})
    env = jc.MapControl(
        lambda x, r: settings["height"] * r * x * (1 - x), 3.8, [0], [[0, 1]], [[0.1, 0.9]]
    )
    for settings["height"] in (1.0, 0.97):
        fixed_point = 1 - 1 / (3.8 * settings["height"])
        assert env.target()[0, 0] == pytest.approx(fixed_point)
        record = {"target": lambda step: step.env.orbit.points[0, 0]}
        run = jc.train(ConstantAgent(0), env, KEY, steps=1, record=record)
        assert run.records["target"][0] == pytest.approx(fixed_point)


@pytest.mark.slow
def test_fingerprint_covers_constants_of_a_jitted_helper(tmp_path):
    table = np.zeros(5000, np.float32)
    lookup_value = jax.jit(lambda index: jnp.asarray(table)[index + 2500])
    assert compute_measure(lambda run: lookup_value(run.steps), store=tmp_path) == 0
    table[2505] = 7
    with pytest.raises(ValueError, match="code .* has changed"):
        compute_measure(lambda run: lookup_value(run.steps), store=tmp_path)
    assert compute_measure(lambda run: lookup_value(run.steps)) == 7
    table = np.zeros(5000, np.float32)
    assert compute_measure(lambda run: lookup_value(run.steps), store=tmp_path) == 0
    assert compute_measure(lambda run: lookup_value(run.steps)) == 0


def test_callback_is_not_cached_and_is_rejected_with_a_store(tmp_path):
    def make_measure(value):
        shape = jax.ShapeDtypeStruct((), np.float32)
        return lambda run: jax.pure_callback(
            lambda _: np.float32(value), shape, run.steps, vmap_method="sequential"
        )

    assert [compute_measure(make_measure(value)) for value in (1, 2)] == [1, 2]
    with pytest.raises(ValueError, match="calls back into Python"):
        compute_measure(make_measure(1), store=tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_fingerprint_ignores_function_names(tmp_path):
    def is_penalized(step):
        return step.now.reward < 0

    def has_negative_reward(step):
        return step.now.reward < 0

    first, second = (
        jc.sweep(ConstantAgent(0), jc.TMaze(), steps=5, record={"x": f}, seeds=n, store=tmp_path)
        for n, f in ((1, is_penalized), (2, has_negative_reward))
    )
    assert_same_results(first, second.sel(seed=[0]))


@pytest.mark.slow
def test_sweep_respects_threefry_option_and_ignores_default_prng_impl(tmp_path):
    agent, env = jc.TabularQ(), jc.GridWorld()
    run_sweep = functools.partial(jc.sweep, agent, env, episodes=9, seeds=3)
    default_results = run_sweep(store=tmp_path)
    with jax.threefry_partitionable(False):
        results = run_sweep()
        run = jc.train(agent, env, jax.random.key(1), episodes=9)
        with pytest.raises(ValueError, match="jax_threefry_partitionable was True"):
            run_sweep(store=tmp_path)
    assert (results["episode_return"] != default_results["episode_return"]).any()
    np.testing.assert_array_equal(results["episode_length"][1], run.episode_length)
    with jax.default_prng_impl("rbg"):
        assert_same_results(run_sweep(seeds=[2]), default_results.sel(seed=[2]))


@pytest.mark.slow
def test_new_budgets_evict_old_programs_but_not_user_traces(monkeypatch):
    cache_size = 3
    make_alias = functools.lru_cache(cache_size)(tracing._make_alias.__wrapped__)
    monkeypatch.setattr(tracing, "MAX_CACHED_PROGRAMS", cache_size)
    monkeypatch.setattr(tracing, "_make_alias", make_alias)
    monkeypatch.setattr(tracing, "_function_cache", type(tracing._function_cache)())
    traced_arguments = []
    user_function = jax.jit(lambda x: traced_arguments.append(x.shape) or x + 1)
    user_function(1)
    agent, env, client = jc.TabularQ(), jc.Centering(), jnp.zeros(()).device.client

    def count_executables_after_training(steps):
        jc.train(agent, env, KEY, steps=steps)
        gc.collect()
        return len(client.live_executables())

    compiled_job = CompiledJob(TrainingJob.from_arguments(agent, env, KEY, Budget(steps=71)))
    first_traces = [weakref.ref(program.jaxpr.jaxpr) for program in compiled_job.programs]
    del compiled_job
    executable_counts = list(map(count_executables_after_training, range(71, 74)))
    assert executable_counts[-1] <= executable_counts[0]
    assert [reference() for reference in first_traces] == [None] * 3
    user_function(1)
    assert len(traced_arguments) == 1


def call_user_function(function, x):
    return tracing.call_compiled(jax.tree_util.Partial.__call__, jax.tree_util.Partial(function), x)


def test_many_fresh_traces_do_not_recompile_user_functions():
    unrelated_fn, helper_fn = jax.jit(lambda x: jnp.tanh(x) + 1), jax.jit(lambda x: 2 * x)
    x = np.ones(3, np.float32)

    def call_everything():
        call_user_function(lambda x: helper_fn(jnp.tanh(x)), x)
        return unrelated_fn(x), jax.vmap(unrelated_fn)(x), helper_fn(x)

    call_everything()
    with record_compilations() as compilations:
        for _ in range(500):
            with tracing.ensure_fresh_traces(call_everything):
                pass
        call_everything()
    assert not compilations


def test_expired_traces_are_freed_and_never_reused(monkeypatch):
    interval = 5
    monkeypatch.setattr(tracing, "_EVICTION_INTERVAL", interval)
    monkeypatch.setattr(tracing, "_fresh_trace_counter", itertools.count(1))
    scale, references = 0, []
    helper_fn = jax.jit(lambda x: scale * x)
    for scale in range(1, 4 * interval + 1):
        with tracing.ensure_fresh_traces(helper_fn):
            jaxpr = helper_fn.trace(1.0).jaxpr.jaxpr
        assert f"mul {float(scale)}" in str(jaxpr)
        references.append(weakref.ref(jaxpr))
    assert gc.isenabled()
    # This bounded cache of JAX's also refers to recent traces.
    jax._src.pjit._infer_params_cached.cache_clear()
    gc.collect()
    assert sum(reference() is not None for reference in references) <= interval
