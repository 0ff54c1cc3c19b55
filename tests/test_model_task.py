"""`ModelTask`, on a model of a linear system whose response is known."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, ConstantForceAgent
from logged_system import GAINS, LOG, OFFSETS, OUTPUT_NAMES, POLES, fit_driven_model

import jaxchaos as jc

SETPOINT, STEP_COUNT = 11.0, 60


def compute_reward(output, action):
    return -((output[0] - SETPOINT) ** 2) - 0.01 * action[0] ** 2


@pytest.fixture(scope="module")
def env():
    return jc.ModelTask(fit_driven_model(), compute_reward, max_steps=STEP_COUNT)


def test_spec_defaults_to_the_range_of_the_logged_inputs(env):
    assert (env.spec.features, env.spec.max_steps) == (2, STEP_COUNT)
    bounds = np.concatenate([env.spec.box.low, env.spec.box.high])
    np.testing.assert_allclose(bounds, [LOG["valve"].min(), LOG["valve"].max()], rtol=1e-6)
    assert dataclasses.replace(env, actions=jc.Box(-0.5, 0.5)).spec.box.high == [0.5]


def test_episodes_start_at_different_logged_outputs(env):
    draws = jnp.linspace(0, 1 - 1e-7, 8)[:, None]
    starts = np.array(jax.jit(jax.vmap(lambda x: env.observe(env.reset(x))))(draws))
    distances = np.abs(starts[:, None] - LOG[OUTPUT_NAMES].to_numpy()[None]).max(2).min(1)
    assert distances.max() < 0.02
    assert len(np.unique(starts[:, 0])) == 8


def test_return_and_its_gradient_match_the_true_system(env):
    def compute_return(force):
        def advance(state, _):
            return env.step(state, force[None], jnp.zeros(0))[:2]

        return jax.lax.scan(advance, env.reset(jnp.array([0.5])), length=STEP_COUNT)[1].sum()

    force, start = 0.2, float(env.observe(env.reset(jnp.array([0.5])))[0])
    decay = POLES[0] ** np.arange(1, STEP_COUNT + 1)
    errors = decay * start + (1 - decay) * (OFFSETS[0] + GAINS[0] * force) - SETPOINT
    expected_return = -np.sum(errors**2 + 0.01 * force**2)
    expected_gradient = -np.sum(2 * errors * (1 - decay) * GAINS[0] + 0.02 * force)
    actual = jax.jit(jax.value_and_grad(compute_return))(force)
    np.testing.assert_allclose(actual, [expected_return, expected_gradient], rtol=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"actions": jc.Box(-1, [1, 1])}, r"actions has size 2, but the model has 1 .*'valve'"),
        ({"actions": jc.Box(-1, np.inf)}, "actions must have finite bounds"),
        ({"reward": lambda y, u: -y}, r"reward must return one number, not shape \(2,\)"),
        ({"reward": lambda y, u: None}, "reward must return one number, not None"),
        ({"reward": lambda y, u: y[2]}, "reward indexes an array out of bounds"),
        ({"reward": lambda y: y[0]}, r"reward must take two arguments, \(output, action\)"),
        ({"reward": lambda y, u: 1.0 if y[0] > 0 else 0.0}, "ModelTask.reward"),
        ({"model": "model.npz"}, "model must be an instance of ReservoirModel"),
    ],
)
def test_invalid_argument_is_rejected(env, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dataclasses.replace(env, **arguments)


def test_reward_may_be_a_vector_of_one_number(env):
    env = dataclasses.replace(env, reward=lambda output, action: -(action**2))
    state = jax.eval_shape(env.reset, jnp.zeros(1))
    assert jax.eval_shape(env.step, state, jnp.ones(1), jnp.zeros(0))[1].shape == ()


@pytest.mark.slow
def test_check_sweep_trace_and_saved_run(env, tmp_path):
    agent = ConstantForceAgent(0.5)
    jc.check(agent, env)
    results = jc.sweep(agent, env, grid={"magnitude": [0, 0.5, 1]}, seeds=2, episodes=4)
    assert results["episode_return"].mean(["seed", "episode"]).argmax("magnitude") == 1

    run = jc.train(agent, env, KEY, episodes=4)
    jc.save_run(run, tmp_path / "run.npz")
    with pytest.raises(ValueError, match="refers to compute_reward.*pass env="):
        jc.load_run(tmp_path / "run.npz")
    trace = jc.trace(jc.load_run(tmp_path / "run.npz", env=env))
    np.testing.assert_allclose(trace["observation"][-1], OFFSETS + GAINS * 0.5, atol=0.03)
