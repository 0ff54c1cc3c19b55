"""`RewardScaling`, alone and in the self-tuning agent."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY

import jaxchaos as jc
from jaxchaos.envs.wrappers.base import Wrapper

AGENT = jc.SelfTuningChaoticQ()


@jc.component
class AffineReward(Wrapper):
    env: jc.Task
    scale: float = 1.0
    offset: float = 0.0

    def step(self, state, action, draws):
        state, reward, terminal = self.inner.step(state, action, draws)
        return state, self.scale * reward + self.offset, terminal


def scale_rewards(rewards, terminals, observation):
    """Return the final state, and the scaled rewards and discounts of a stream of steps."""
    scaling = jc.RewardScaling()

    def step(state, sample):
        timestep = jc.TimeStep(observation, sample[0], False, sample[1], np.True_, False, None)
        state, timestep, discount = scaling.step(state, timestep, 0.9, 1.0)
        return state, (timestep.reward, discount)

    scan_fn = jax.jit(lambda samples: jax.lax.scan(step, scaling.init(), samples))
    state, outputs = scan_fn((np.float32(rewards), terminals))
    return state, *map(np.asarray, outputs)


@pytest.mark.parametrize("observation", [np.int32(0), np.zeros(2)], ids=["table", "vector"])
def test_scaled_returns_are_an_affine_function_of_the_returns(observation):
    generator, lengths = np.random.default_rng(0), [5, 9, 2, 14, 30]
    episodes = [
        [*generator.choice([-1, -1, -1, -8], length), generator.choice([3, -20])]
        for length in lengths
    ]
    warmup = [-1, -8, 3, -20] + [-1] * 100_000
    rewards = np.concatenate([warmup, *episodes])
    _, scaled_rewards, discounts = scale_rewards(rewards, np.isin(rewards, [3, -20]), observation)
    assert discounts[-1] == pytest.approx(0.9)
    scaled_episodes = np.split(scaled_rewards[len(warmup) :], np.cumsum(np.add(lengths, 1))[:-1])
    returns = [np.polyval(x[::-1], 0.9) for x in episodes]
    scaled_returns = [np.polyval(x[::-1], 0.9) for x in scaled_episodes]
    coefficients = np.polyfit(returns, scaled_returns, 1)
    # The scale is the terminal reward of 3, minus the return of a constant reward of -1.
    assert coefficients[0] == pytest.approx(1 / 13, rel=0.01)
    np.testing.assert_allclose(np.polyval(coefficients, returns), scaled_returns, atol=1e-3)


def test_median_reward_converges():
    rewards = np.random.default_rng(0).exponential(size=20_000) - 40
    state, _, _ = scale_rewards(rewards, rewards > 0, np.int32(0))
    assert float(state.median_reward) == pytest.approx(np.log(2) - 40, abs=0.05)


def test_vector_horizon_is_the_shortest_episode_up_to_a_limit():
    _, _, discounts = scale_rewards(np.ones(50), np.arange(50) == 39, np.zeros(2))
    np.testing.assert_allclose(1 / (1 - discounts[[38, 39, 49]]), [100, 40, 40], rtol=1e-4)


@jax.jit
def compute_episode_lengths(env):
    return jc.train(AGENT, env, KEY, episodes=400).episode_length


@pytest.mark.slow
@pytest.mark.parametrize("env", [jc.GridWorld(), jc.CartPole()], ids=["table", "vector"])
def test_learning_is_invariant_to_the_reward_scale(env):
    expected = compute_episode_lengths(AffineReward(env))
    for scale in (2.0**-10, 2.0**10):  # A power of 2 does not change rounding.
        np.testing.assert_array_equal(compute_episode_lengths(AffineReward(env, scale)), expected)


@pytest.mark.slow
def test_step_reward_is_equivalent_to_a_terminal_penalty():
    lengths = compute_episode_lengths(AffineReward(jc.CartPole(), scale=0, offset=1))
    np.testing.assert_array_equal(lengths, compute_episode_lengths(AffineReward(jc.CartPole())))
    assert jnp.mean(lengths[-200:]) > 100  # A random policy lasts 22 steps.


@pytest.mark.slow
def test_learns_cliff_walking_from_negative_rewards():
    pytest.importorskip("gymnasium")
    env = jc.FiniteMDP.from_gymnasium("CliffWalking-v1")
    results = jc.sweep(AGENT, env, seeds=5, episodes=1000)
    assert results["episode_return"][:, -500:].median() == -13
