"""The results, reproducibility, faults and argument checks of `sweep` and `replay`."""

import io
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas
import pytest
import xarray
from helpers import ConstantAgent, assert_same_results, record_compilations, run_python

import jaxchaos as jc

# At gain 2 the reservoir is chaotic, so a rounding difference soon changes the run.
AGENT, ENV = jc.ChaoticQ(gain=2), jc.GridWorld(rotate_every=20)
GRID = {"gain": [2, 2.2, 2.4, 2.6], "learning_rate": [0.003, 0.01, 1e6]}
TABULAR_AGENT = jc.TabularQ(0.5)
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def results():
    return jc.sweep(AGENT, ENV, grid=GRID, seeds=3, episodes=40)


def test_results_are_labelled_and_complete(results):
    assert results["episode_length"].dims == ("gain", "learning_rate", "seed", "episode")
    assert results["gain"].values.tolist() == GRID["gain"]
    stable = results.sel(learning_rate=[0.003, 0.01])
    assert stable["episode_length"].notnull().all()
    assert not stable["diverged"].any()
    np.testing.assert_array_equal(stable["episode_length"].sum("episode"), stable["steps"])


def test_diverged_run_is_flagged_and_does_not_affect_its_batch(results):
    diverged = results.sel(learning_rate=1e6)
    assert diverged["diverged"].all()
    assert diverged["episode_length"][..., 1:].isnull().all()
    stable_grid = GRID | {"learning_rate": [0.003, 0.01, 0.005]}
    stable = jc.sweep(AGENT, ENV, grid=stable_grid, seeds=3, episodes=40)
    assert_same_results(stable.isel(learning_rate=[0, 1]), results.isel(learning_rate=[0, 1]))


def test_results_do_not_depend_on_other_seeds_or_the_executor(results):
    with ThreadPoolExecutor(1) as executor:
        single_seed = jc.sweep(AGENT, ENV, grid=GRID, seeds=[2], episodes=40, executor=executor)
    assert_same_results(single_seed, results.sel(seed=[2]))


def test_new_float_values_need_no_compilation_and_grid_is_not_mutated(results):
    grid = {"gain": [1, 1.5, np.float32(2), 3], "learning_rate": [0, 0.1, 0.2]}
    with record_compilations() as compilations:
        first, second = (
            jc.sweep(jc.ChaoticQ(gain=1), ENV, grid=grid, seeds=[9], episodes=40) for _ in range(2)
        )
        assert not compilations
        jax.jit(lambda x: x + 1)(1)
    assert compilations
    assert grid == {"gain": [1, 1.5, 2, 3], "learning_rate": [0, 0.1, 0.2]}
    assert_same_results(first, second)


def test_replay_reproduces_the_recorded_run(results):
    run = results.sel(gain=2.4, learning_rate=0.01, seed=2)
    trajectory = jc.replay(AGENT, ENV, run, episodes=[0, -1])
    rewards = trajectory["reward"].groupby(trajectory["episode"])
    np.testing.assert_array_equal(rewards.count(), run["episode_length"][[0, 39]])
    np.testing.assert_allclose(rewards.sum(), run["episode_return"][[0, 39]], atol=1e-4)
    np.testing.assert_array_equal(trajectory["outputs"].argmax("choice"), trajectory["action"])
    assert trajectory["activity"].sizes["unit"] == 200


def test_diverged_run_can_be_reproduced(results):
    run = results.sel(gain=2, learning_rate=1e6, seed=0)
    assert np.isfinite(jc.replay(AGENT, ENV, run)["outputs"]).all()
    assert jc.trained(AGENT, ENV, run).diverged


def test_replay_rejects_a_mismatch_or_an_invalid_selection(results):
    run = results.sel(gain=2.4, learning_rate=0.01, seed=2)
    with pytest.raises(RuntimeError, match="episode_length differs from the record"):
        jc.replay(AGENT, ENV, run.assign(episode_length=run["episode_length"] + 1), episodes=0)
    with pytest.raises(ValueError, match="agent.discount was 0.9, and is now 0.5"):
        jc.replay(jc.ChaoticQ(gain=2, discount=0.5), ENV, run)
    with pytest.raises(ValueError, match=r"results.sel\(seed="):
        jc.replay(AGENT, ENV, results.sel(gain=2, learning_rate=0.01))
    with pytest.raises(ValueError, match="at most 39"):
        jc.replay(AGENT, ENV, run, episodes=[40])


def test_results_export_to_netcdf_and_csv_and_can_be_replayed_after_import(results, tmp_path):
    results.to_netcdf(tmp_path / "results.nc")
    loaded = xarray.load_dataset(tmp_path / "results.nc")
    xarray.testing.assert_identical(loaded, results)
    run = loaded.isel(gain=0, learning_rate=0, seed=0)
    assert jc.replay(AGENT, ENV, run, episodes=1).sizes["step"]
    frame = pandas.read_csv(io.StringIO(results.to_dataframe().to_csv()))
    assert frame["episode_length"].sum() == results["episode_length"].sum()


@pytest.mark.parametrize("agent", [pytest.param(AGENT, marks=slow), TABULAR_AGENT], ids=repr)
def test_run_is_identical_among_1_10_and_50_seeds(agent):
    expected, *others = (
        jc.sweep(agent, ENV, seeds=seeds, episodes=40).sel(seed=7)
        for seeds in ([7], 10, range(56, 6, -1))
    )
    for actual in others:
        assert_same_results(actual, expected)


@slow
def test_two_devices_on_one_core_give_identical_results(tmp_path):
    run_python(
        """
        import contextlib, io, os, sys
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])
        import jax, jaxchaos as jc
        from jaxchaos.sweeps import workers
        devices, runner_class = set(), workers.JobRunner
        workers.JobRunner = lambda *args: devices.add(args[-1]) or runner_class(*args)
        with contextlib.redirect_stderr(io.StringIO()) as bar:
            jc.sweep(jc.ChaoticQ(gain=2), jc.GridWorld(rotate_every=20), seeds=5, episodes=40,
                     store=sys.argv[1], progress=True)
        assert len(devices) == 2, devices
        assert bar.getvalue().split("\\r")[-1].startswith("100%") and "5/5" in bar.getvalue()
        """,
        tmp_path,
        JAX_NUM_CPU_DEVICES="2",
        JAX_PLATFORMS="cpu",
    )
    with jax.default_device(jax.devices("cpu")[0]):
        assert_same_results(jc.load(tmp_path), jc.sweep(AGENT, ENV, seeds=5, episodes=40))


def test_progress_bar_is_shown_in_a_notebook_but_not_in_a_log(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    jc.sweep(TABULAR_AGENT, ENV, seeds=5, episodes=40)
    assert not capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    jc.sweep(TABULAR_AGENT, ENV, seeds=5, episodes=40)
    assert "5/5" in capsys.readouterr().err


@slow
def test_run_equals_train_with_the_same_key_and_field_values():
    grid = {"learning_rate": [0.25, 0.5], "env.slip": [0, 0.5], "exploration.temperature": [0.5, 1]}
    results = jc.sweep(
        TABULAR_AGENT, ENV, grid=grid, seeds=[5, 3], episodes=8, measure=lambda x: x.agent_state.q
    )
    actual = results.sel(
        {"learning_rate": 0.25, "env.slip": 0.5, "exploration.temperature": 1, "seed": 3}
    )
    agent = jc.TabularQ(0.25, exploration=jc.Boltzmann(1))
    env = jc.GridWorld(rotate_every=20, slip=0.5)
    expected = jc.train(agent, env, jax.random.key(3), episodes=8)
    np.testing.assert_array_equal(actual["episode_length"], expected.episode_length)
    np.testing.assert_allclose(actual["measure"], expected.agent_state.q, atol=1e-6)


@slow
def test_agent_classes_with_equal_fields_share_start_states_but_not_programs():
    @jc.component
    class NorthAgent(ConstantAgent):
        def step(self, weights, state, now, draws):
            return state, jnp.int32(0), jnp.bool(True)

    agents = {"east": ConstantAgent(), "north": NorthAgent()}
    env = jc.GridWorld.from_text("S..G\nS...\nS...", max_steps=5)
    record = {"start": lambda step: jnp.where(step.length == 1, step.env_state, 0)}
    results = jc.sweep(agents, env, seeds=2, episodes=30, record=record)
    start_states = (results["start"] * results["episode_length"]).round()
    np.testing.assert_array_equal(start_states[0], start_states[1])
    assert len(np.unique(start_states)) == 3
    assert results["episode_length"].min(["seed", "episode"]).values.tolist() == [3, 5]


@slow
def test_grid_sets_labelled_values_and_fields_that_determine_the_weights():
    def measure(run):
        optimizer_state = run.agent_state.learning.optimizer_state
        return {
            "nonzero_fraction": (run.weights.features.recurrent.matrix != 0).mean(),
            "moment_count": len(jax.tree.leaves(optimizer_state)),
            "actual_rate": run.agent.learning_rate,
        }

    grid = {
        "density": [0.2, 0.8],
        "optimizer": {"sgd": optax.sgd, "adam": optax.adam},
        "learning_rate": [0.01, 0.02],
    }
    results = jc.sweep(jc.ChaoticQ(units=30), jc.TMaze(1), grid=grid, episodes=3, measure=measure)
    assert abs(results["nonzero_fraction"] - results["density"]).max() < 0.06
    assert abs(results["actual_rate"] - results["learning_rate"]).max() < 1e-8
    assert ((results["moment_count"] > 0) == (results["optimizer"] == "adam")).all()


@slow
def test_replay_with_a_step_budget_and_labelled_values():
    agents, env = {"tabular": TABULAR_AGENT}, jc.Centering(max_steps=7)
    grid = {
        "exploration": {"softmax": jc.Boltzmann(), "epsilon": jc.EpsilonGreedy(0.1)},
        "discount": [0.5, 0.9],
    }
    results = jc.sweep(agents, env, grid=grid, seeds=2, steps=1000)
    assert results["episode_return"].dims[-1] == "window"
    assert results["step"][-1] == 1000
    trajectory = jc.replay(agents, env, results.sel(exploration="epsilon", discount=0.9, seed=1))
    np.testing.assert_array_equal(trajectory["step"], np.arange(1000))
    np.testing.assert_array_equal(trajectory["episode"], np.arange(1000) // 7)


def test_worker_threads_inherit_64_bit_mode(x64):
    assert jc.sweep(ConstantAgent(), jc.TMaze(), episodes=2)["episode_return"].dtype == np.float64


def test_fault_message_identifies_the_run():
    with pytest.raises(ValueError, match=r"action outside 0 to 3 \(at action=9, seed=0\)"):
        jc.sweep(ConstantAgent(), jc.TMaze(), grid={"action": [9]}, episodes=2)


@slow
def test_fault_affects_only_its_own_run(tmp_path):
    env = jc.MapControl(lambda x, r: r * x * (1 - x), 3.8, [0, 0.15], [[0, 1]], [[0.1, 0.9]])
    options = {"grid": {"parameter": [3.8, 3.95]}, "seeds": 2, "episodes": 9, "store": tmp_path}
    for _ in range(2):  # The second call reads the faults from the store.
        with pytest.warns(UserWarning, match=r"2 of 4 runs.*out of the range.*=3.95, seed=0\)"):
            results = jc.sweep(ConstantAgent(), env, **options)
    assert results["finished"].all()
    assert (results["fault"][0] == "").all()
    assert all("out of the range" in fault for fault in results["fault"][1].values)
    assert results["episode_return"][..., -1].isnull().values.tolist() == [[False] * 2, [True] * 2]
    assert jc.summary(results, "episode_return")["faulted"].tolist() == [0, 2]
    xarray.testing.assert_identical(jc.load(tmp_path), results)
    assert jc.replay(ConstantAgent(), env, results.sel(parameter=3.95, seed=0)).sizes["step"] < 450


@slow
def test_fault_inside_measure_is_raised():
    def measure(run):
        return jc.evaluate(run, env=jc.LogisticControl(r=2.8), episodes=1).steps

    with pytest.raises(ValueError, match=r"in measure, the map's orbit .* is stable.*seed=0"):
        jc.sweep(TABULAR_AGENT, jc.LogisticControl(), steps=5, measure=measure)


@slow
def test_measure_receives_the_state_at_the_last_step():
    @jc.component
    class CountingAgent(ConstantAgent):
        """Counts its calls, including those after the end of its run."""

        def step(self, weights, state, now, draws):
            return state + 1, jnp.int32(1), True

    agent, env = CountingAgent(), jc.GridWorld.from_text("S.G\n...\nS..", max_steps=9, slip=0.3)
    results = jc.sweep(agent, env, seeds=4, episodes=40, measure=lambda run: run.agent_state)
    assert len(np.unique(results["steps"])) > 2
    np.testing.assert_array_equal(results["measure"], results["steps"] + 40)
    runs = jax.vmap(lambda seed: jc.train(agent, env, jax.random.key(seed), episodes=40))(
        np.arange(4)
    )
    np.testing.assert_array_equal(runs.agent_state, results["measure"])
    unmeasured = jc.sweep(agent, env, seeds=4, episodes=40).sel(seed=3)
    assert jc.trained(agent, env, unmeasured).agent_state == runs.agent_state[3]


@slow
def test_grid_sets_float_and_static_fields_of_a_changing_env():
    env, grid = jc.blocking_maze(1), {"step_reward": [-1, -2], "env.max_steps": [3, 5]}
    results = jc.sweep(ConstantAgent(), env, grid=grid, episodes=2).squeeze("seed")
    assert (results["episode_length"] == results["env.max_steps"]).all()
    assert (results["episode_return"] == results["step_reward"] * results["env.max_steps"]).all()
    run = results.sel({"step_reward": -2, "env.max_steps": 3})
    assert jc.replay(ConstantAgent(), env, run)["reward"].values.tolist() == [-2] * 6


@slow
def test_grid_sets_a_field_of_a_wrapped_env():
    env, grid = jc.CartPole().boxed(), {"failure_reward": [-3]}
    assert jc.sweep(ConstantAgent(), env, grid=grid, episodes=1)["episode_return"].item() == -3


def test_rejects_a_field_that_the_env_changes_on_a_schedule():
    env = jc.Changing.of(jc.Centering(), "offset", [0, 2], every=1)
    with pytest.raises(ValueError, match="changes 'offset' on a schedule"):
        jc.sweep(ConstantAgent(), env, grid={"offset": [1]}, episodes=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"learning_rat": [1]}}, "did you mean 'learning_rate'"),
        ({"grid": {"temperature": [1]}}, "did you mean 'exploration.temperature'"),
        ({"grid": {"exploration.epsilon": [0.1]}}, "has no field 'epsilon'"),
        ({"grid": {"discount": [0.5, 2, 0.7]}}, "discount must be at least 0 and at most 1, not 2"),
        ({"grid": {"discount": 0.5}}, "must be a list"),
        ({"grid": {"discount": []}}, "needs from 1 to"),
        ({"grid": {"discount": [0.5, 0.5]}}, "twice"),
        ({"grid": {"discount": [0.5], "agent.discount": [0.1]}}, "one field twice"),
        ({"grid": {"exploration": [jc.Boltzmann()]}}, "label: value"),
        ({"agent": jc.FisherEigen(), "grid": {"floor": [0.01, 0.3]}}, "floor must be below"),
        ({"seeds": 0}, "seeds must be at least 1"),
        ({"seeds": [1, 1]}, "without duplicates"),
        ({"seeds": [-1]}, "a seed must be at least 0"),
        ({"seeds": 10**9}, "seeds must be .* at most 10,000,000"),
        ({"seeds": range(10**9)}, "seeds must be .* at most 10,000,000"),
        ({"seeds": 10**6, "episodes": 10**6}, r"would take 8,000.0 GB.*use fewer seeds"),
        ({"seeds": 10**4, "episodes": 10**5, "record": {"v": jc.Visits()}}, "would take"),
        ({"executor": 4}, "client.get_executor"),
    ],
)
def test_rejects_invalid_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jc.sweep(**{"agent": TABULAR_AGENT, "env": ENV, "episodes": 40} | options)


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        (lambda run: {"steps": 1.0}, "'steps' is already in use"),
        (lambda run: {"seed": 1.0}, "the name 'seed' twice"),
        (lambda run: {"a/b": 1.0}, "cannot store the name 'a/b'"),
        (lambda run: run, "dict of named arrays"),
    ],
)
def test_rejects_invalid_measure_output(measure, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jc.sweep(ConstantAgent(), jc.TMaze(), episodes=2, measure=measure)
