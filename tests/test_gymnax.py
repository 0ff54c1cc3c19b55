"""`GymnaxTask`. gymnax pins older versions of JAX and Gymnasium, so CI runs this separately."""

import jax
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import KEY, ConstantAgent, ConstantForceAgent, record_steps

import jaxchaos as jc

gymnax = pytest.importorskip("gymnax")


@pytest.fixture(autouse=True)
def allow_rank_promotion():
    """gymnax relies on rank promotion. The setting is global, so that worker threads see it."""
    jax.config.update("jax_numpy_rank_promotion", "allow")
    yield
    jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.mark.parametrize("time_limit", [4, pytest.param(500, marks=pytest.mark.slow)])
def test_final_observation_and_terminal_flag_are_unaffected_by_auto_reset(time_limit):
    env = jc.GymnaxTask.make("CartPole-v1", max_steps_in_episode=time_limit)
    records = record_steps(
        ConstantAgent(1),
        env,
        40,
        observation=lambda step: step.env.observe(step.env_state),
        next_observation=lambda step: step.now.observation,
        is_terminal=lambda step: step.now.terminal,
        is_last=lambda step: step.ended,
    ).records
    step_reference = jax.jit(jax.vmap(lambda state: jc.CartPole().step(tuple(state), 1, None)))
    expected, _, has_failed = step_reference(records["observation"])
    np.testing.assert_allclose(records["next_observation"], np.transpose(expected), atol=1e-5)
    np.testing.assert_array_equal(records["is_terminal"], has_failed)
    assert records["is_last"].sum() == (10 if time_limit == 4 else has_failed.sum()) > 2


@pytest.mark.slow
@pytest.mark.parametrize("name", gymnax.registered_envs)
def test_training_traces_on_every_registered_environment(name):
    if "MNIST" in name:
        pytest.skip("this environment downloads a data set")
    env = jc.GymnaxTask.make(name)
    agent = ConstantForceAgent() if env.spec.box else jc.NetworkQ(units=4)
    run = jax.eval_shape(lambda key: jc.train(agent, env, key, episodes=2), KEY)
    assert run.episode_return.shape == (2,)


@pytest.mark.slow
def test_action_bounds_follow_swept_parameter():
    env = jc.GymnaxTask.make("Pendulum-v1")
    grid = {"params.max_torque": [0.5, 2.0]}
    record = {"torque": lambda step: step.action[0]}
    results = jc.sweep(ConstantForceAgent(), env, grid=grid, episodes=1, record=record)
    assert results["torque"].values.ravel().tolist() == [0.5, 2]


@pytest.mark.slow
def test_discretized_pendulum_matches_equation_of_motion():
    env = jc.Levels(jc.GymnaxTask.make("Pendulum-v1"))
    trace = jc.trace(jc.train(ConstantAgent(0), env, KEY, steps=1))
    _, sin, angular_velocity = trace["observation"].values.T
    expected = np.clip(angular_velocity + 0.05 * (15 * sin - 3 * 2), -8, 8)
    np.testing.assert_allclose(trace["next_observation"][:, 2], expected, atol=1e-5)


@pytest.mark.slow
def test_sweep_learns_and_can_be_replayed(tmp_path):
    agent, env = jc.NetworkQ(units=50, learning_rate=0.05), jc.GymnaxTask.make("Catch-bsuite")
    results = jc.sweep(agent, env, seeds=2, episodes=20_000, store=tmp_path)
    assert results["episode_return"][:, :100].mean() < 0
    assert results["episode_return"][:, -300:].mean() > 0.3
    assert jc.replay(agent, env, results.sel(seed=1), episodes=5)["observation"].shape == (9, 50)


@pytest.mark.slow
def test_parameters_can_be_swept_and_run_can_be_saved(tmp_path):
    env = jc.GymnaxTask.make("CartPole-v1")
    results = jc.sweep(ConstantAgent(1), env, grid={"params.force_mag": [1.0, 10.0]}, episodes=5)
    assert (results["episode_length"][0] > results["episode_length"][1]).all()
    jc.save_run(jc.train(ConstantAgent(1), env, KEY, episodes=5), tmp_path / "run.npz")
    assert jc.evaluate(jc.load_run(tmp_path / "run.npz", env=env)).episode_length.max() < 12


def test_rejects_unknown_parameter():
    with pytest.raises(ValueError, match="did you mean 'gravity'"):
        jc.GymnaxTask.make("CartPole-v1", gravty=1)


@pytest.mark.slow
def test_discrete_observation_becomes_state_index():
    env = jc.GymnaxTask.make("FrozenLake-misc", {"desc": ["SF", "FG"], "is_slippery": False})
    assert env.spec.states == 4
    assert jc.evaluate(jc.train(jc.TabularQ(), env, KEY, episodes=200)).episode_length.max() == 2


@pytest.mark.slow
def test_integer_parameters_and_time_limit_can_be_swept():
    env = jc.GymnaxTask.make("Pong-misc")
    grid = {"params.paddle_y_speed": [1, 2], "max_steps": [2, 3]}
    lengths = jc.sweep(ConstantAgent(1), env, grid=grid, episodes=1)["episode_length"]
    assert (lengths == lengths["max_steps"]).all()
    with pytest.raises(ValueError, match="max_steps, not params.max_steps_in_episode"):
        jc.sweep(ConstantAgent(1), env, grid={"params.max_steps_in_episode": [5, 50]}, episodes=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Pendulum-v1", "FourRooms-misc"])
def test_gymnasium_environment_passes_check_env_and_truncates(name):
    env = jc.to_gymnasium(jc.GymnaxTask.make(name, max_steps_in_episode=3))
    check_env(env)
    env.reset(seed=0)
    flags = [env.step(env.action_space.sample())[2:4] for _ in range(3)]
    assert flags == [(False, False), (False, False), (False, True)]
