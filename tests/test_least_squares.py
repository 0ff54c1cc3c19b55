"""`LeastSquaresQ`, its planner and its random number generator."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from helpers import KEY

import jaxchaos as jc
from jaxchaos.agents.least_squares.chaotic_generator import generate_uniforms
from jaxchaos.agents.least_squares.planner import Planner, PlannerState
from jaxchaos.learning.replay_buffer import Transition

SMALL_AGENT = jc.LeastSquaresQ(units=16, waves=16, megabytes=1)


def test_planner_computes_the_values_of_the_counted_model():
    # Each row is a state, an action, a reward and the next state, or None for a termination.
    samples = [(0, 0, 0.0, 1)] * 3 + [(0, 0, 0.0, 0), (1, 0, 2.0, None), (1, 1, -1.0, 0)]
    planner, state = (
        Planner(0.9, 1.0, jnp.array(2.0), jnp.array(0.0)),
        PlannerState.create_empty(2, 2),
    )
    for observation, action, reward, successor in samples:
        flags = np.array([False, successor is None, True])
        transition = Transition(successor or 0, None, action, reward, *flags)
        state, _ = jax.jit(Planner.step)(planner, state, observation, transition)
    state = jax.jit(Planner.plan)(planner, state, np.eye(2) / 2)
    greedy, exploratory = np.asarray(jax.jit(Planner.compute_action_values)(planner, state))
    first_value = 0.9 * 0.75 / (1 - 0.9 * 0.25)
    np.testing.assert_allclose(greedy[:, 0], [first_value, 1], rtol=1e-5)
    assert greedy[1, 1] == pytest.approx(-0.5 + 0.9 * first_value, rel=1e-4)
    assert (greedy[0].argmax(), exploratory[0].argmax()) == (0, 1)  # Action 1 is unvisited.


@pytest.mark.parametrize(
    "reservoir",
    [
        pytest.param(jc.Reservoir(64, wiring=jc.Orthogonal()), marks=pytest.mark.slow),
        jc.Reservoir(8, wiring=jc.Ring()),
        jc.Reservoir(8, wiring=jc.GivenMatrix(np.eye(8, k=-1), scaled=False)),
    ],
    ids=["orthogonal", "ring", "delay line"],
)
def test_generator_is_uniform_and_uncorrelated_for_any_wiring(reservoir):
    @jax.jit
    def generate_samples(key):
        weights = reservoir.build(key, inputs=1)
        return generate_uniforms(weights, weights.input[0] % 1, 2000, 128)[1]

    samples = np.asarray(generate_samples(KEY))
    assert 0 <= samples.min() < samples.max() < 1
    assert scipy.stats.kstest(samples.ravel(), "uniform").statistic < 0.01
    assert np.abs(np.corrcoef(samples.T) - np.eye(128)).max() < 0.13  # Independence gives 0.09.


@jc.component
class Steering(jc.Task):
    """A point moves by `-step_size` or `step_size`, at a cost of its distance from 0."""

    step_size: float = 0.2
    observation_scale: float = 1.0
    reward_scale: float = 1.0
    reward_offset: float = 0.0

    @property
    def spec(self):
        return jc.Spec(2, features=2, max_steps=10, reset_draws=1)

    def reset(self, draws):
        return 2 * draws[0] - 1

    def step(self, state, action, draws):
        state = state + self.step_size * (2 * action - 1)
        return state, self.reward_offset - self.reward_scale * jnp.abs(state), False

    def observe(self, state):
        return self.observation_scale * jnp.stack([state, 7.0])


@jax.jit
def train_small_agent(env, seed):
    run = jc.train(SMALL_AGENT, env, jax.random.key(seed), episodes=4000)
    return run.episode_return, run.diverged


def compute_steering_returns(*, should_swap, seed=0, **fields):
    """Train for 4,000 episodes. If `should_swap`, the two actions are swapped after 1,500."""
    step_sizes = [0.2, -0.2 if should_swap else 0.2]
    env = jc.Changing.of(Steering(**fields), "step_size", step_sizes, after=[1500])
    returns, has_diverged = train_small_agent(env, seed)
    assert not has_diverged
    return np.asarray(returns)


@pytest.mark.parametrize("scale", [2.0**-10, 2.0**10])  # A power of 2 does not change rounding.
def test_learning_is_invariant_to_observation_and_reward_scales(scale):
    returns = compute_steering_returns(
        should_swap=True, observation_scale=1 / scale, reward_scale=scale
    )
    np.testing.assert_array_equal(returns / scale, compute_steering_returns(should_swap=True))


@pytest.mark.parametrize("reward_offset", [-1000.0, 1000.0])
def test_learns_with_a_reward_offset(reward_offset):
    returns = compute_steering_returns(should_swap=False, reward_offset=reward_offset)
    # The optimum is about -1.6, and a random policy gives -6.
    assert (returns[-500:] - 10 * reward_offset).mean() > -2


def test_stays_finite_with_zero_rewards():
    assert not compute_steering_returns(should_swap=True, reward_scale=0.0).any()


@pytest.mark.slow
def test_detects_swapped_actions_with_few_false_alarms():
    swapped, stationary = (
        np.array([compute_steering_returns(should_swap=x, seed=seed)[:3000] for seed in range(7)])
        for x in (True, False)
    )
    assert np.median(swapped[:, 1500:1520].mean(1)) < -4  # A constant action gives about -11.
    assert np.median(swapped[:, -200:].mean(1)) > -2
    assert (stationary[:, 1000:].reshape(7, -1, 100).mean(2) < -3).mean() < 0.06


@pytest.mark.slow
def test_infers_unobserved_velocities():
    @jc.component
    class PositionOnlyCartPole(jc.CartPole):
        @property
        def spec(self):
            return jc.Spec(2, features=2, max_steps=200, reset_draws=4)

        def observe(self, state):
            return jnp.stack(state[::2])

    def measure_length(run):
        return jc.evaluate(run, episodes=5).episode_length.mean()

    agent = jc.LeastSquaresQ(units=48, waves=16, megabytes=2)
    results = jc.sweep(agent, PositionOnlyCartPole(), seeds=3, steps=15_000, measure=measure_length)
    assert results["measure"].median() > 150  # Without memory, no policy lasts 60 steps.


@pytest.mark.slow
def test_relearns_a_changed_maze_and_is_frozen_in_evaluation(tmp_path):
    run = jc.train(SMALL_AGENT, jc.GridWorld(rotate_every=100), KEY, episodes=200)
    for end in (100, 200):
        assert run.episode_length[end - 50 : end].mean() < 8.5

    jc.save_run(run, tmp_path / "run.npz")
    evaluation = jc.evaluate(jc.load_run(tmp_path / "run.npz"), episodes=40)
    assert (evaluation.episode_length == 8).all()
    buffer_paths = "buffer.reward_statistics", "buffer.segments", "buffer.commit_count"
    get_learned = operator.attrgetter("readout", "planner", "grams", *buffer_paths)
    before, after = get_learned(run.agent_state), get_learned(evaluation.agent_state)
    jax.tree.map(np.testing.assert_array_equal, before, after)


@pytest.mark.slow
def test_sweep_learns_to_recall_a_cue_and_replays():
    maze = jc.TMaze(3, max_steps=20)
    results = jc.sweep(SMALL_AGENT, maze, seeds=8, episodes=1500)
    final_returns = results["episode_return"][:, -100:].mean("episode")
    assert final_returns.median() > 0.9  # Without memory it is 0.45, and a few seeds stay there.
    trace = jc.replay(SMALL_AGENT, maze, results.isel(seed=0), episodes=[-1])
    assert trace["reward"].sum() == results["episode_return"][0, -1]
    assert trace["activity"].shape[-1] == SMALL_AGENT.units
