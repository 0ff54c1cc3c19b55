"""`train` and `evaluate`: budgets, curves, resumption, faults and JAX transformations."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    KEY,
    ConstantAgent,
    compile_unoptimized,
    record_compilations,
    record_steps,
    run_python,
    skip_llvm_optimization,
)
from scipy import stats

import jaxchaos as jc

CORRIDOR = "S......G"  # `ConstantAgent()` reaches the goal in 7 steps.


@pytest.mark.parametrize(("max_steps", "expected_return"), [(1, 0), (2, 0), (7, 1), (8, 1)])
def test_episode_lengths_are_exact_and_include_the_step_at_the_time_limit(
    max_steps, expected_return
):
    env = jc.GridWorld.from_text(CORRIDOR, max_steps=max_steps)
    run = jc.train(ConstantAgent(), env, KEY, episodes=150)
    assert run.episode_length.tolist() == [min(max_steps, 7)] * 150
    assert run.episode_return.tolist() == [expected_return] * 150
    assert run.agent_state == run.steps == 150 * min(max_steps, 7)


@pytest.mark.parametrize(("steps", "expected_lengths"), [(3, [np.nan] * 3), (1001, [10] * 91)])
def test_step_budget_is_exact_and_unfinished_episode_is_nan(steps, expected_lengths):
    run = jc.train(ConstantAgent(), jc.GridWorld.from_text("S.........G"), KEY, steps=steps)
    assert run.agent_state == run.steps == steps
    assert run.episodes == steps // 10
    assert not run.diverged
    np.testing.assert_array_equal(run.episode_length, expected_lengths)


def test_window_without_episode_end_takes_the_spanning_episode():
    tasks = [jc.GridWorld.from_text(text) for text in ("S" + "." * 24 + "G", "S.G#" + "." * 22)]
    run = jc.train(ConstantAgent(), jc.Changing(tasks, after=[1]), KEY, steps=1000)
    assert run.episode_length[:4].tolist() == [25, 25, pytest.approx((25 + 2 + 2) / 3), 2]


@pytest.mark.slow
def test_sweep_fills_windows_without_episode_end():
    lengths = jc.sweep(jc.TabularQ(), jc.GridWorld(), seeds=32, steps=2000)["episode_length"]
    assert lengths[:, :90].notnull().all()
    assert lengths[:, 0].median() == 200


def test_windows_exclude_episodes_that_end_after_divergence():
    @jc.component
    class DivergingAgent(ConstantAgent):
        def step(self, weights, state, now, draws):
            return state, jnp.int32(1), now.clock.step < 50

    run = jc.train(DivergingAgent(), jc.Centering(max_steps=30), KEY, steps=100)
    np.testing.assert_array_equal(run.episode_length, [30] * 30 + [np.nan] * 70)


@pytest.mark.parametrize(("is_terminal", "expected_value"), [(False, 10), (True, 1)])
def test_bootstraps_at_truncation_but_not_at_termination(is_terminal, expected_value):
    env = jc.FiniteMDP.from_arrays([[[1.0]]], 1.0, is_terminal, max_steps=5)
    run = jc.train(jc.TabularQ(learning_rate=0.5), env, KEY, steps=2000)
    assert run.agent_state.q[0, 0] == pytest.approx(expected_value, rel=1e-4)


def test_agent_receives_final_observation_of_truncated_episode():
    run = record_steps(
        ConstantAgent(),
        jc.GridWorld.from_text(CORRIDOR, max_steps=2),
        steps=4,
        observation=lambda step: step.now.observation,
        terminal=lambda step: step.now.terminal,
    )
    assert run.records["observation"].tolist() == [1, 2, 1, 2]
    assert not run.records["terminal"].any()


@pytest.mark.slow
def test_jit_and_vmap_over_keys_and_hyperparameters_compile_to_one_program():
    def train_readout(key, learning_rate):
        agent = jc.ChaoticQ(units=50, learning_rate=learning_rate)
        run = jc.train(agent, jc.GridWorld(max_steps=20), key, episodes=5)
        return run.agent_state.readout.from_hidden, run.diverged

    keys, learning_rates = jax.random.split(KEY, 2), jnp.array([0.01, 0.02, 1e9])
    train_grid = jax.vmap(jax.vmap(train_readout, (None, 0)), (0, None))
    lowered = compile_unoptimized(train_grid).lower(keys, learning_rates)
    assert "callback" not in lowered.as_text()
    readouts, has_diverged = lowered.compile()(keys, learning_rates)
    assert has_diverged.tolist() == [[False, False, True]] * 2
    expected_readout, _ = compile_unoptimized(train_readout)(keys[1], 0.02)
    np.testing.assert_allclose(readouts[1, 1], expected_readout, atol=1e-4)


def test_record_function_can_close_over_a_tracer():
    def record_double(value):
        record = {"double": lambda step: 2 * value}
        return jc.train(ConstantAgent(), jc.TMaze(), KEY, steps=1, record=record).records["double"]

    assert jax.vmap(record_double)(jnp.array([1.0, 4.0])).tolist() == [[2], [8]]


def test_scalar_type_of_a_hyperparameter_does_not_cause_recompilation():
    learning_rates = (1, 0.5, np.float32(0.25), jnp.array(0.125))
    runs = [jc.train(jc.TabularQ(1), jc.Centering(), KEY, steps=50)]
    with record_compilations() as compilations:
        for learning_rate in learning_rates:
            runs.append(jc.train(jc.TabularQ(learning_rate), jc.Centering(), KEY, steps=50))
    assert not compilations
    assert len({float(run.agent_state.q.sum()) for run in runs}) == 4


@pytest.mark.slow
def test_resuming_equals_one_longer_run_and_evaluation_is_frozen():
    agent = jc.TabularQ(0.5, exploration=jc.Optimistic())
    env = jc.GridWorld(rotate_every=400, slip=0.01)
    expected = jc.train(agent, env, KEY, episodes=800)
    first = jc.train(agent, env, KEY, episodes=400)
    second = jc.train(agent, env, KEY, episodes=400, start=first)
    np.testing.assert_array_equal(
        np.append(first.episode_length, second.episode_length), expected.episode_length
    )
    np.testing.assert_array_equal(second.agent_state.q, expected.agent_state.q)

    evaluation = jc.evaluate(first, episodes=900)  # The clock is fixed, so the task never rotates.
    lengths = np.asarray(evaluation.episode_length)
    assert np.median(lengths[:400]) == np.median(lengths[400:]) == 8
    np.testing.assert_array_equal(evaluation.agent_state.q, first.agent_state.q)
    assert evaluation.trained == first.trained


@pytest.mark.slow
def test_greedy_evaluation_disables_exploration():
    agent = jc.TabularQ(0.5, exploration=jc.EpsilonGreedy(0.5))
    run = jc.train(agent, jc.GridWorld(), KEY, episodes=500)
    assert np.max(jc.evaluate(run).episode_length) <= 10
    assert np.mean(jc.evaluate(run, greedy=False).episode_length) > 14


def test_linear_schedule_reaches_zero_at_the_end_of_the_budget():
    run = record_steps(
        ConstantAgent(), jc.Centering(), 50, factor=lambda step: jc.Linear()(step.now.clock)
    )
    np.testing.assert_allclose(run.records["factor"], 1 - np.arange(50) / 50, atol=1e-6)


@pytest.mark.slow
def test_tie_breaking_is_uniform_and_independent_of_the_initial_state():
    record = {"start": lambda step: step.env_state, "action": lambda step: step.action}
    agent = jc.TabularQ(exploration=jc.Boltzmann(temperature=0))

    def record_first_step(seed):
        return jc.train(agent, jc.GridWorld(), jax.random.key(seed), steps=1, record=record).records

    records = jax.device_get(jax.vmap(record_first_step)(jnp.arange(10_000)))
    counts = stats.contingency.crosstab(records["start"][:, 0], records["action"][:, 0]).count
    assert counts.shape == (4, 4)
    assert stats.chisquare(counts.ravel()).pvalue > 0.001


@pytest.mark.slow
def test_memory_does_not_grow_with_a_step_budget():
    def measure_memory(steps):
        program = compile_unoptimized(
            lambda key: jc.train(jc.FisherEigen(), jc.Centering(), key, steps=steps)
        )
        analysis = program.lower(KEY).compile().memory_analysis()
        return analysis.temp_size_in_bytes + analysis.output_size_in_bytes

    assert measure_memory(10**7) < 1.1 * measure_memory(10**3)


@pytest.mark.slow
def test_sums_means_and_counts_stay_accurate_over_20_million_steps():
    env = jc.GridWorld.from_text("SG", max_steps=20_000_000, bump_reward=0.1)
    record = {"visits": jc.Visits(), "constant": lambda step: 0.1}
    run = jc.train(ConstantAgent(0), env, KEY, episodes=1, record=record)
    assert run.episode_return[0] == pytest.approx(2_000_000, rel=1e-7)
    assert run.records["constant"][0] == pytest.approx(0.1, rel=1e-6)
    assert run.records["visits"][0, 0] == 20_000_000


def test_derived_property_is_computed_once_per_grid_point():
    computations = []

    @jc.component
    class DerivedStartsTask(jc.Centering):
        @jc.derived
        def initial_states(self):
            jax.debug.callback(computations.append, self.reward)
            return jnp.int32(self.reward) + jnp.arange(2)

        def reset(self, draws):
            return self.initial_states[jnp.int32(2 * draws[0])]

    results = jc.sweep(
        ConstantAgent(),
        DerivedStartsTask(max_steps=1),
        grid={"reward": [2, 7]},
        episodes=50,
        record={"start": lambda step: step.env_state},
    )
    assert [sorted(set(starts.ravel())) for starts in results["start"].values] == [[2, 3], [7, 8]]
    assert len(computations) == 2


def test_step_counter_raises_before_int32_overflow():
    agent, env = ConstantAgent(), jc.Centering()
    run = jc.train(agent, env, KEY, episodes=9)

    def resume_at(step):
        start = dataclasses.replace(run, trained=run.trained._replace(step=jnp.int32(step)))
        return jc.train(agent, env, KEY, episodes=9, start=start)

    assert resume_at(2_099_999_000).steps == 450
    with pytest.raises(ValueError, match="limit of 2,100,000,000 steps"):
        resume_at(2_099_999_900)


def test_out_of_range_action_raises():
    with pytest.raises(ValueError, match="action outside 0 to 3"):
        jc.train(ConstantAgent(4), jc.GridWorld.from_text(CORRIDOR, max_steps=8), KEY, episodes=150)


@pytest.mark.slow
def test_raise_faults_reports_a_build_fault_in_a_batch():
    agent, keys = jc.ChaoticQ(units=5, density=0.02), jax.random.split(KEY, 8)
    with skip_llvm_optimization():
        runs = jax.vmap(lambda key: jc.train(agent, jc.GridWorld(), key, episodes=1))(keys)
    assert not runs.diverged.any()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(runs.weights))
    with pytest.raises(ValueError, match="spectral radius is 0.*units or density"):
        runs.raise_faults()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"episodes": None}, "either episodes or steps"),
        ({"steps": 5}, "not both"),
        ({"episodes": 0}, "episodes must be at least 1"),
        ({"episodes": 2.5}, "must be an integer"),
        ({"key": 0}, "jax.random.key"),
        ({"agent": jc.ChaoticQ}, r"call it, as in ChaoticQ\(\)"),
        ({"env": "grid"}, "env must be an instance of jaxchaos.Task"),
        ({"env": jc.CartPole()}, "is tabular.*vector of length 4.*Binned"),
        ({"agent": jc.FisherEigen(floor=0.3)}, "floor must be below 1/4"),
        ({"record": {"visits": jc.Visits}}, "must be a probe"),
        ({"start": 3}, "start must be a Run"),
    ],
)
def test_rejects_invalid_arguments(overrides, message):
    arguments = {"agent": jc.TabularQ(), "env": jc.GridWorld(), "key": KEY, "episodes": 1}
    with pytest.raises((ValueError, TypeError), match=message):
        jc.train(**arguments | overrides)


@pytest.mark.slow
def test_import_has_no_side_effects():
    code = """
        import sys, jax
        original_config = dict(jax.config.values)
        from jaxchaos import sweep, replay, check, Controller, SelfTuningChaoticQ, load_run
        from jax._src import xla_bridge
        assert not xla_bridge.backends_are_initialized()
        assert all(jax.config.values[name] == value for name, value in original_config.items())
        assert not {"matplotlib", "gymnasium", "gymnax", "distributed"} & sys.modules.keys()
    """
    run_python(code)


@pytest.mark.slow
def test_lazy_import_inside_jit_does_not_cause_retracing():
    code = """
        import jax, jaxchaos as jc

        @jax.jit
        def count_steps(key):
            print("traced")
            return jc.train(jc.TabularQ(), jc.Centering(), key, steps=5).steps

        count_steps.trace(jax.random.key(0))
        count_steps.trace(jax.random.key(1))
    """
    assert run_python(code).split() == ["traced"]


@pytest.mark.slow
def test_trains_under_jit_with_task_arrays_as_constants():
    env = jc.FiniteMDP.from_gymnasium("CliffWalking-v1")
    count_steps = jax.jit(lambda key: jc.train(jc.ChaoticQ(units=30), env, key, steps=50).steps)
    assert count_steps(KEY) == 50


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_agent", "get_parameters"),
    [
        (lambda rate: jc.FisherEigen(tau_v=1 / rate), lambda state: state.values),
        (
            lambda gain: jc.SelfTuningChaoticQ(30, density=0.3, gain=gain),
            lambda state: state.readout[1],
        ),
    ],
    ids=["FisherEigen", "SelfTuningChaoticQ"],
)
def test_forward_mode_derivative_matches_finite_difference(make_agent, get_parameters, x64):
    def sum_parameters(value):
        run = jc.train(make_agent(value), jc.Centering(), KEY, steps=30)
        return get_parameters(run.agent_state).sum()

    with skip_llvm_optimization():
        difference = float(sum_parameters(0.1 + 1e-6) - sum_parameters(0.1 - 1e-6)) / 2e-6
    derivative = compile_unoptimized(jax.jacfwd(sum_parameters))(0.1)
    assert float(derivative) == pytest.approx(difference, rel=1e-4)
    assert difference != 0
