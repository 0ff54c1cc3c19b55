"""The least-squares learners under outliers and reward offsets, and on two textbook tasks."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, PointMass

import jaxchaos as jc

pytestmark = pytest.mark.slow

OUTLIER = -9999.0
SMALL_AGENT = jc.LeastSquaresQ(units=32, waves=32, megabytes=4)


@jc.component
class CorruptedInput(jc.Agent):
    """Adds `reward_offset` to every reward that `agent` receives, and `OUTLIER` to one reward or
    observation. The step numbers count from 1, so 0 means never."""

    agent: jc.Agent
    observation_step: float = 0.0
    reward_step: float = 0.0
    reward_offset: float = 0.0

    def build(self, key, spec):
        return self.agent.build(key, spec)

    def init(self, weights, spec):
        return self.agent.init(weights, spec), jnp.int32(0)

    def step(self, weights, state, now, draws):
        step_count = state[1] + now.learn
        reward = now.reward + self.reward_offset + OUTLIER * (step_count == self.reward_step)
        is_corrupted = now.learn & (step_count == self.observation_step)
        observation = now.observation + is_corrupted * int(OUTLIER)
        now = now._replace(observation=observation, reward=reward)
        inner_state, action, is_finite = self.agent.step(weights, state[0], now, draws)
        return (inner_state, step_count), action, is_finite

    def update(self, weights, state, turn):
        return self.agent.update(weights, state[0], turn), state[1]


def compile_evaluation(agent, env, steps, metric="episode_return"):
    """Return a function from `CorruptedInput` fields to each seed's greedy score."""

    @jax.jit
    def train_and_evaluate(corrupted_agent, seed):
        run = jc.train(corrupted_agent, env, jax.random.key(seed), steps=steps)
        return getattr(jc.evaluate(run, episodes=10), metric).mean()

    def evaluate_seeds(seed_count, **corruption):
        corrupted_agent = CorruptedInput(agent, **corruption)
        return np.array([train_and_evaluate(corrupted_agent, seed) for seed in range(seed_count)])

    return evaluate_seeds


def test_least_squares_q_balances_the_pole_despite_one_outlier():
    evaluate_seeds = compile_evaluation(SMALL_AGENT, jc.CartPole(), 20_000, "episode_length")
    for name in ("observation_step", "reward_step"):
        lengths = [evaluate_seeds(1, **{name: step}) for step in (2, 3000, 15_000)]
        assert min(lengths) > 100, name  # A failed run lasts 20 to 40 steps.


@jc.component
class DoubleWell(jc.Task):
    """`dx/dt = x - x^3 + u`, with a reward of 1 within 0.2 of the unstable point."""

    @property
    def spec(self):
        return jc.Spec(jc.Box(-1, 1), features=1, max_steps=50, reset_draws=1)

    def reset(self, draws):
        return 2 * draws - 1

    def step(self, state, action, draws):
        state = state + 0.1 * (state - state**3 + action)
        return state, (jnp.abs(state[0]) < 0.2).astype(float), False


def test_actor_critic_is_unaffected_by_a_reward_offset_or_one_outlier():
    agent = jc.ChaoticActorCritic(units=8, landmarks=16, megabytes=1)
    evaluate_seeds = compile_evaluation(agent, DoubleWell(), 5000)
    corruptions = [{"reward_offset": offset} for offset in (-100, 100)]
    corruptions += [
        {name: step} for name in ("observation_step", "reward_step") for step in (1, 3000)
    ]
    for corruption in corruptions:
        assert np.median(evaluate_seeds(3, **corruption)) > 44, corruption  # Of 50 steps.


def make_river_swim(state_count):
    transitions, rewards = np.zeros((state_count, 2, state_count)), np.zeros((state_count, 2))
    for state in range(state_count):
        left, right = max(state - 1, 0), min(state + 1, state_count - 1)
        transitions[state, 0, left] = 1
        np.add.at(transitions[state, 1], [left, state, right], [0.05, 0.55, 0.4])
    rewards[0, 0], rewards[-1, 1] = 0.01, 1
    return jc.FiniteMDP.from_arrays(transitions, rewards, max_steps=80)


def test_least_squares_q_escapes_the_local_optimum_of_river_swim():
    agent = jc.LeastSquaresQ(units=8, megabytes=1)
    evaluate_seeds = compile_evaluation(agent, make_river_swim(7), 20_000)
    assert np.sum(evaluate_seeds(10) > 45) >= 9  # Always left gives 0.8, always right 56.
    for corruption in ({"reward_offset": 100}, {"reward_offset": -100}, {"reward_step": 1}):
        assert np.median(evaluate_seeds(3, **corruption)) > 45, corruption


@jc.component
class DelayedRecall(jc.Task):
    """Shows one of 3 random symbols, and rewards the action that names the one two steps back."""

    @property
    def spec(self):
        return jc.Spec(3, states=3, max_steps=100, reset_draws=3, step_draws=1)

    def reset(self, draws):
        return (3 * draws).astype(jnp.int32)

    def observe(self, state):
        return state[0]

    def step(self, state, action, draws):
        return jnp.append(self.reset(draws), state[:2]), (action == state[2]).astype(float), False


def test_least_squares_q_recalls_a_random_symbol():
    agent = jc.LeastSquaresQ(units=64, megabytes=4)
    correct_counts = compile_evaluation(agent, DelayedRecall(), 100_000)(1)
    assert correct_counts.min() > 90  # Of 100. Without memory it is 33.


def test_actor_critic_has_a_correct_derivative_with_respect_to_its_noise():
    agent = jc.ChaoticActorCritic(units=2, landmarks=2, megabytes=1, exploration=jc.Noise())

    def compute_return(noise):
        run = jc.train(dataclasses.replace(agent, noise=noise), PointMass(), KEY, episodes=60)
        return run.episode_return.mean()

    differentiate = jax.jit(lambda noise: jax.jvp(compute_return, (noise,), (1.0,)))
    (below, _), (_, derivative), (above, _) = map(differentiate, (0.48, 0.5, 0.52))
    np.testing.assert_allclose(derivative, (above - below) / 0.04, rtol=0.15)
