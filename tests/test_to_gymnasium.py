"""`to_gymnasium` and the registered ids."""

import copy
import pickle

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env, data_equivalence
from helpers import PointMass, record_compilations, run_python, skip_llvm_optimization
from hypothesis import given, strategies as st
from matplotlib import pyplot
from scipy.integrate import solve_ivp

import jaxchaos as jc
from jaxchaos.core.gymnasium_ids import TASK_NAMES

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error", "ignore:.*symmetric and normalized space")

LARGE_INDEX = 2**24 + 1  # The smallest positive integer that float32 cannot represent.


@pytest.fixture(autouse=True)
def _skip_llvm_optimization():
    with skip_llvm_optimization():
        yield


@jc.component
class Counter(jc.Task):
    """Adds the action to its state, and terminates at 3. The reward is `offset` plus a sample."""

    offset: float = 0.0

    spec = jc.Spec(actions=5, states=LARGE_INDEX + 4, max_steps=3, step_draws=1)

    def reset(self, draws):
        return 0

    def step(self, state, action, draws):
        return state + action, self.offset + draws[0], state + action == 3

    def observe(self, state):
        return LARGE_INDEX + state

    def signals(self, state):
        return {"mask": jnp.eye(2) < state, "is_odd": state % 2 == 1, "large": jnp.zeros(5000)}

    def faults(self, state):
        return {"the counter reached 4": state == 4}


@pytest.fixture(scope="module")
def counter_env():
    with skip_llvm_optimization():
        env = jc.to_gymnasium(Counter())
        env.reset()
        env.step(0)
    return env


@pytest.fixture(scope="module")
def point_env():
    with skip_llvm_optimization():
        env = jc.to_gymnasium(PointMass(), render_mode="rgb_array")
        env.reset()
        env.step([0, 0])
    return env


def collect_rewards(env, episode_count, seed=None):
    """Return the rewards of `episode_count` episodes of 3 steps, of which the first is seeded."""
    rewards = []
    for episode in range(episode_count):
        env.reset(seed=None if episode else seed)
        rewards += [env.step(0)[1] for _ in range(3)]
    return np.array(rewards)


def test_check_env_passes_without_warnings_or_pyplot_figures(point_env):
    figure_numbers = pyplot.get_fignums()
    check_env(point_env)
    assert pyplot.get_fignums() == figure_numbers
    assert point_env.action_space == gymnasium.spaces.Box(np.float32([-1, 0]), np.float32([1, 0.5]))


@given(st.lists(st.floats(allow_nan=False), min_size=2, max_size=2))
def test_continuous_action_is_clipped(point_env, action):
    start, _ = point_env.reset(seed=0)
    observation, reward, *_ = point_env.step(action)
    clipped = np.clip(action, [-1, 0], [1, 0.5])
    np.testing.assert_allclose(observation - start, clipped, atol=1e-6)
    assert reward == pytest.approx(clipped.sum(), abs=1e-6)


def test_invalid_action_raises_and_changes_nothing(point_env, counter_env):
    for env, valid_action, invalid_actions in (
        (point_env, [0, 0], [0.0, [0], [[0, 0]], [0, np.nan], ["a", "b"], None, [0, [1]]]),
        (counter_env, 1, [-1, 5, 1.0, [1], "1", None, 2**70]),
    ):
        env.reset(seed=0)
        expected = env.step(valid_action)
        env.reset(seed=0)
        for action in invalid_actions:
            with pytest.raises(ValueError, match="^action must"):
                env.step(action)
        assert data_equivalence(env.step(valid_action), expected, exact=True)


def test_termination_and_truncation(counter_env):
    counter_env.reset()
    flags = [counter_env.step(0)[2:4] for _ in range(3)]
    assert flags == [(False, False), (False, False), (False, True)]
    counter_env.reset()
    assert [counter_env.step(1)[2:4] for _ in range(3)][-1] == (True, False)
    with pytest.raises(ResetNeeded, match="terminated"):
        counter_env.step(0)


def test_integer_observation_and_signals_keep_their_values_and_types(counter_env):
    counter_env.reset()
    observation, *_, info = counter_env.step(np.int64(1))
    assert observation == LARGE_INDEX + 1
    expected = {"mask": np.eye(2) < 1, "is_odd": True}
    assert data_equivalence(info, expected, exact=True)


def test_seed_determines_a_stream_of_distinct_uniform_samples(counter_env):
    rewards = collect_rewards(counter_env, 200, seed=1)
    np.testing.assert_array_equal(collect_rewards(counter_env, 200, seed=1), rewards)
    assert (
        len({*rewards, *collect_rewards(counter_env, 2), *collect_rewards(counter_env, 2, 2)})
        == 612
    )
    assert (rewards.mean(), rewards.var()) == pytest.approx((1 / 2, 1 / 12), rel=0.1)


def test_modifying_a_result_does_not_affect_the_environment(point_env):
    observation, _ = point_env.reset(seed=0)
    expected, frame = observation.copy(), point_env.render()
    observation[:] = 9
    np.testing.assert_array_equal(point_env.render(), frame)
    np.testing.assert_array_equal(point_env.step([0, 0])[0], expected)
    assert (point_env.render() != frame).any()


def test_faults_raise_their_messages(counter_env):
    counter_env.reset()
    with pytest.raises(ValueError, match="^the counter reached 4$"):
        counter_env.step(4)
    counter_env.step(2)
    with pytest.raises(ValueError, match=f"state outside 0 to {LARGE_INDEX + 3}"):
        counter_env.step(3)


def test_calls_before_reset_and_invalid_arguments_raise():
    env = jc.to_gymnasium(Counter(), render_mode="rgb_array")
    for call in (lambda: env.step(0), env.render):
        with pytest.raises(ResetNeeded, match=r"call reset\(\)"):
            call()
    with pytest.raises(ValueError, match="options must be None or empty"):
        env.reset(options={"x": 1})
    with pytest.raises(ValueError, match="render_mode must be one of .* not 'ansi'"):
        jc.to_gymnasium(Counter(), render_mode="ansi")
    with pytest.raises(TypeError, match="env is a class"):
        jc.to_gymnasium(Counter)
    with pytest.raises(TypeError, match="simulated outside JAX"):
        jc.to_gymnasium(jc.Levels(jc.PythonTask("Pendulum-v1")))
    with pytest.raises(ValueError, match="task_name='load_run' is not a registered task"):
        gymnasium.make("jaxchaos/TMaze-v0", task_name="load_run")


@pytest.mark.parametrize("make_copy", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_continues_the_episode_and_the_stream_without_compiling(counter_env, make_copy):
    counter_env.reset(seed=0)
    counter_env.step(1)
    with record_compilations() as compilations:
        envs = make_copy(counter_env), counter_env
        results = [(env.step(1), collect_rewards(env, 2)) for env in envs]
    assert data_equivalence(*results, exact=True)
    assert not compilations


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("steps", [0, 0, *[1] * 7]), pytest.param("episodes", [*[0] * 6, 1, 1, 1], marks=slow)],
)
def test_changing_task_follows_its_schedule_from_each_seeded_reset(unit, expected):
    env = jc.to_gymnasium(jc.Changing.of(Counter(), "offset", [0, 1], after=[2], unit=unit))
    for _ in range(2):
        assert (collect_rewards(env, 3, seed=0) // 1).tolist() == expected


def test_registered_id_passes_arguments_and_works_in_wrappers_and_vectors():
    import jaxchaos.gymnasium  # noqa: F401

    options = {"length": 2, "max_steps": 250}
    env = gymnasium.make("jaxchaos/TMaze-v0", **options)
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.wrappers.FlattenObservation(env))
    env.reset(seed=0)
    *_, is_truncated, info = [env.step(1) for _ in range(250)][-1]
    assert (is_truncated, info["position"], info["episode"]["l"]) == (True, 2, 250)
    vector_env = gymnasium.make_vec("jaxchaos/TMaze-v0", 2, **options)
    vector_env.reset(seed=0)
    assert vector_env.step(np.array([1, 3]))[4]["position"].tolist() == [1, 0]


@slow
def test_lorenz_step_matches_scipy_and_renders():
    env = gymnasium.make("jaxchaos/LorenzControl-v0", noise=0, render_mode="rgb_array_list")
    start = env.reset(seed=0)[1]["x"]
    observation, reward, *_, info = env.step(np.float32([2]))

    def compute_derivative(time, state):
        x, y, z = state
        return 10 * (y - x), x * (28 - z) - y + 2, x * y - 8 / 3 * z

    expected = solve_ivp(compute_derivative, (0, 0.05), start, rtol=1e-8).y[:, -1]
    np.testing.assert_allclose(info["x"], expected, atol=1e-3)
    assert observation == info["x"][1]
    distance = np.linalg.norm(expected - [72**0.5, 72**0.5, 27])
    assert reward == pytest.approx((1 - 0.1 * 0.4**2) / np.hypot(1, distance / 2), rel=1e-4)
    first, second = env.render()
    assert (first.shape, first.dtype) == ((400, 480, 3), np.uint8)
    assert (first != second).any()


@slow
def test_rendered_maze_follows_a_change_of_walls():
    env = gymnasium.make("jaxchaos/ShortcutMaze-v0", change_after=1, render_mode="rgb_array")
    wall_areas = []
    for _ in range(2):
        env.reset()
        env.step(0)
        wall_areas.append((env.render() == round(0.35 * 255)).all(-1).sum())
    assert wall_areas[1] / wall_areas[0] == pytest.approx(7 / 8, abs=0.02)


@slow
def test_environment_keeps_the_precision_in_which_it_was_created():
    with jax.enable_x64(True):
        env = jc.to_gymnasium(PointMass())
    start, _ = env.reset(seed=0)
    observation, *_ = env.step([1e-12, 0])
    assert observation.dtype == env.observation_space.dtype == np.float64
    assert observation[0] - start[0] == pytest.approx(1e-12, rel=1e-3, abs=0)


def test_first_use_of_a_public_name_registers_each_id(monkeypatch):
    monkeypatch.delitem(vars(jc), "Task", raising=False)  # lazy_loader may have cached it.
    monkeypatch.delitem(gymnasium.registry, "jaxchaos/TMaze-v0")
    task_class = jc.Task
    assert all(isinstance(gymnasium.make(x).unwrapped.task, task_class) for x in TASK_NAMES)


@slow
@pytest.mark.parametrize(
    "code",
    [
        "import gymnasium, jaxchaos",
        "import jaxchaos; assert 'gymnasium' not in sys.modules; import jaxchaos.gymnasium",
    ],
)
def test_registration_does_not_import_jax(code):
    check = "import gymnasium; gymnasium.spec('jaxchaos/TMaze-v0'); print('jax' in sys.modules)"
    assert run_python(f"import sys; {code}; {check}") == "False\n"


@slow
def test_asynchronous_vector_works_with_spawn_and_rejects_fork():
    code = """
        import multiprocessing, gymnasium, pytest

        def reset_vector(mode, **vector_kwargs):
            env = gymnasium.make_vec("jaxchaos:jaxchaos/CartPole-v0", 1, mode, vector_kwargs)
            try:
                return env.reset(seed=0)[0].tolist()
            finally:
                env.close(terminate=True)

        assert reset_vector("sync") == reset_vector("async", context="spawn")
        if "fork" in multiprocessing.get_all_start_methods():
            with pytest.raises(RuntimeError, match="cannot run in a forked process"):
                reset_vector("async", context="fork")
        print("finished")
    """
    assert run_python(code) == "finished\n"
