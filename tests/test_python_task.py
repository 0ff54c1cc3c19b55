"""`PythonTask`: environments with Gymnasium's interface, stepped from Python."""

from concurrent.futures import ThreadPoolExecutor

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from helpers import (
    KEY,
    ConstantAgent,
    ConstantForceAgent,
    assert_same_results,
    run_python,
    skip_llvm_optimization,
)

import jaxchaos as jc


class Corridor(gymnasium.Env):
    """Has cells 10 to 14 and actions -1, 0 and 1, and appends each reset and close to `log`.

    With probability `failure_probability`, decided at seeding, it raises in its third episode.
    """

    observation_space = spaces.Discrete(5, start=10)
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, log=None, goal_reward=1.0, failure_probability=0.0):
        self.log = [] if log is None else log
        self.goal_reward = goal_reward
        self.failure_probability = failure_probability
        self.should_fail = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.log.append(("reset", seed))
        self.cell, self.step_count = 10, 0
        if seed is not None:
            self.should_fail = self.np_random.random() < self.failure_probability
        return self.cell, {}

    def step(self, action):
        assert self.action_space.contains(action)
        if self.should_fail and len(self.log) > 2:
            raise OSError("simulated failure")
        self.cell = max(self.cell + action, 10)
        self.step_count += 1
        is_at_goal = self.cell == 14
        return self.cell, self.goal_reward * is_at_goal, is_at_goal, self.step_count == 6, {}

    def close(self):
        self.log.append(("close", None))


@pytest.fixture(autouse=True)
def _unoptimized_compilation():
    with skip_llvm_optimization():
        yield


def run_sweep_in_thread(agent, env, **options):
    with ThreadPoolExecutor(1) as executor:
        return jc.sweep(agent, env, executor=executor, **options)


def test_space_offsets_termination_seeding_and_closing_follow_gymnasium():
    log = []
    env = jc.PythonTask(Corridor, {"log": log})
    assert (env.spec.states, env.spec.actions, log) == (5, 3, [("close", None)])
    record = {"terminal": lambda step: step.now.terminal, "cell": lambda step: step.now.observation}
    for action, expected_length, expected_means in ((2, 4, (0.25, 2.5)), (0, 6, (0, 0))):
        log.clear()
        run = jc.train(ConstantAgent(action), env, KEY, episodes=3, record=record)
        assert run.episode_length.tolist() == [expected_length] * 3
        assert (run.records["terminal"][0], run.records["cell"][0]) == expected_means
        assert type(log[0][1]) is int
        assert log[1:] == [("reset", None)] * 2 + [("close", None)]
    training_seed = log[0][1]
    log.clear()
    jc.evaluate(run, episodes=1)
    jc.train(ConstantAgent(0), env, jax.random.key(1), episodes=3, record=record)
    assert len({training_seed, log[0][1], log[2][1]}) == 3


def test_max_steps_truncates_episodes():
    run = jc.train(ConstantAgent(), jc.PythonTask(Corridor, max_steps=2), KEY, steps=5)
    assert run.episode_length.tolist()[:4] == [2] * 4


@pytest.mark.slow
def test_learns_the_optimal_value_of_frozen_lake(tmp_path):
    env = jc.PythonTask("FrozenLake-v1", {"is_slippery": False})
    run = jc.train(jc.TabularQ(1, exploration=jc.Optimistic()), env, KEY, episodes=300)
    mdp = jc.FiniteMDP.from_gymnasium("FrozenLake-v1", is_slippery=False)
    assert run.agent_state.q[0].max() == pytest.approx(jc.optimal_values(mdp, 0.9)[0])
    jc.save_run(run, tmp_path / "run.npz")
    trace = jc.trace(jc.load_run(tmp_path / "run.npz"), episodes=2)
    assert trace["reward"].values.tolist() == [0, 0, 0, 0, 0, 1] * 2


class RobotArm(gymnasium.Env):
    """Has a `Dict` observation that echoes its action, which is a matrix."""

    action_space = spaces.Box(-1, np.array([[0.1], [2]], np.float32))
    observation_space = spaces.Dict(gripper=spaces.Discrete(2), position=spaces.Box(-9, 9, (2, 1)))

    def reset(self, *, seed=None, options=None):
        return {"gripper": 0, "position": np.zeros((2, 1), np.float32)}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return {"gripper": 1, "position": action}, 0.0, True, False, {}


@pytest.mark.parametrize(
    ("agent", "wrap_task", "expected_position"),
    [
        (ConstantForceAgent(), lambda env: env, [0.1, 2]),
        pytest.param(
            ConstantAgent(1), lambda env: jc.Levels(env, 2), [-1, 2], marks=pytest.mark.slow
        ),
    ],
    ids=["box", "levels"],
)
def test_flattens_observations_and_restores_action_shape(agent, wrap_task, expected_position):
    run = jc.train(agent, wrap_task(jc.PythonTask(RobotArm)), KEY, steps=1)
    expected = {"gripper": 1, "position": expected_position}
    np.testing.assert_allclose(
        jc.trace(run)["next_observation"][0], spaces.flatten(RobotArm.observation_space, expected)
    )


def test_binned_discretizes_observations():
    env = jc.Binned(jc.PythonTask("CartPole-v1"), jc.CartPole().boxed().partition)
    q_values = np.asarray(jc.train(jc.TabularQ(), env, KEY, episodes=9).agent_state.q)
    assert q_values.any(axis=1).sum() > 5


@pytest.mark.slow
def test_sweep_stores_the_same_variables_as_on_a_jax_task(tmp_path):
    def measure(run):
        return {"greedy": jc.evaluate(run, episodes=1).episode_return[0]}

    agent = jc.TabularQ(1, exploration=jc.Optimistic(3))
    grid = {"options.goal_reward": [1, 2], "discount": [0.5, 0.9]}
    results = run_sweep_in_thread(
        agent, jc.PythonTask(Corridor), grid=grid, episodes=30, measure=measure, store=tmp_path
    )
    jax_results = jc.sweep(agent, jc.Centering(), episodes=2, measure=measure)
    assert dict(results.dtypes) == dict(jax_results.dtypes)
    assert results["greedy"].sel(discount=0.5).values.ravel().tolist() == [1, 2]
    assert_same_results(jc.load(tmp_path), results)


@pytest.mark.slow
def test_store_detects_a_changed_simulator(tmp_path):
    def run_sweep(make_env):
        env = jc.PythonTask(make_env)
        return run_sweep_in_thread(ConstantAgent(2), env, episodes=4, store=tmp_path)

    assert_same_results(run_sweep(lambda: Corridor(goal_reward=1)), run_sweep(Corridor))
    with pytest.raises(ValueError, match="another experiment: the code"):
        run_sweep(lambda: Corridor(goal_reward=3))


def test_simulator_exception_fails_only_its_run_of_a_sweep():
    env = jc.PythonTask(lambda: Corridor(failure_probability=0.5))
    with pytest.warns(UserWarning, match="runs met a fault.*OSError: simulated failure"):
        results = run_sweep_in_thread(ConstantAgent(2), env, seeds=8, episodes=4)
    has_failed = results["fault"] != ""
    assert 0 < has_failed.sum() < 8
    assert (results["episode_length"].count("episode") == np.where(has_failed, 2, 4)).all()


def test_train_closes_the_simulator_and_reraises_its_exception():
    log = []
    env = jc.PythonTask(Corridor, {"failure_probability": 1, "log": log})
    with pytest.raises(OSError, match="simulated failure"):
        jc.train(ConstantAgent(2), env, KEY, episodes=4)
    assert log[-1] == ("close", None)


SCRIPT = """
import os, gymnasium, jax, jaxchaos as jc

class ScriptEnv(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 1, self.np_random.random() + 10 * (os.getpid() == PARENT_PID), True, False, {}

PARENT_PID = os.getpid()
gymnasium.register("Script-v0", "__main__:ScriptEnv")
tasks = {"id": jc.PythonTask("Script-v0"), "lambda": jc.PythonTask(lambda: ScriptEnv())}
results = jc.sweep(jc.TabularQ(), tasks["id"], grid={"env": tasks}, seeds=2, episodes=3)
parent_returns = jc.train(jc.TabularQ(), tasks["id"], jax.random.key(1), episodes=3).episode_return
print(abs(results["episode_return"].sel(seed=1) + 10 - parent_returns).max().item() < 1e-5)
"""


@pytest.mark.slow
def test_environments_defined_in_main_run_in_worker_processes(tmp_path):
    script_path = tmp_path / "script.py"
    script_path.write_text(SCRIPT)
    code = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    assert run_python(code, script_path) == "True\n"


def test_features_that_require_a_jax_task_raise_type_error():
    agent, env = ConstantAgent(2), jc.PythonTask(Corridor)
    for call in (
        lambda: jax.jit(lambda key: jc.train(agent, env, key, steps=2).steps)(KEY),
        lambda: jax.vmap(lambda key: jc.train(agent, env, key, steps=2).steps)(KEY[None]),
        lambda: jc.check(agent, env),
        lambda: jc.train(agent, jc.Changing([env, env], every=2), KEY, steps=2),
        lambda: jc.replay(agent, env, run_sweep_in_thread(agent, env, episodes=4)),
    ):
        with pytest.raises(TypeError, match="needs a task written in JAX"):
            call()


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        ("CartPool-v1", "Did you mean: `CartPole`"),
        ("os:Custom-v0", "import os yourself"),
        (Corridor(), "an id, or a function that makes"),
        (lambda: 3, "must return an environment"),
        (type("Custom", (Corridor,), {"action_space": spaces.MultiBinary(2)}), "Discrete or a Box"),
    ],
)
def test_rejects_invalid_environment(make_env, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jc.PythonTask(make_env)
