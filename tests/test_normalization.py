"""The outlier-resistant statistics, and the scalers that are built on them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxchaos as jc
from jaxchaos.agents.least_squares.tabular_model import TabularModel
from jaxchaos.learning.normalization import RewardStatistics, Standardizer, find_inliers

OUTLIER = -9999.0
STREAM_LENGTH = 5000
EMPTY_STANDARDIZER = Standardizer(np.zeros(2), np.zeros(2))


@jax.jit
def accumulate_rewards(rewards, terminals, is_valid):
    def add(statistics, sample):
        return statistics.add_reward(*sample), None

    return jax.lax.scan(add, RewardStatistics.create_empty(), (rewards, terminals, is_valid))[0]


def get_statistics(rewards, terminal_indices=()):
    indices = np.arange(16)  # One padded length, so one compilation.
    padded = np.pad(np.float32(rewards), (0, len(indices) - len(rewards)))
    return accumulate_rewards(padded, np.isin(indices, terminal_indices), indices < len(rewards))


@pytest.mark.parametrize(
    ("rewards", "terminal_indices", "expected_bounds"),
    [
        pytest.param([], [], (0, 0), id="empty"),
        pytest.param([0, 3, 1, 2, 8], [], (0, 8), id="extreme within the fence"),
        pytest.param([OUTLIER, 1, 1], [], (1, 1), id="first sample"),
        pytest.param([0, 1, 0, 1, OUTLIER, -OUTLIER], [], (0, 1), id="both sides"),
        pytest.param([1, 1, 1, 1, OUTLIER], [1, 4], (1, 1), id="at a termination"),
        pytest.param([0, OUTLIER, 0, 0, -1], [4], (-1, 0), id="before any scale"),
        pytest.param([0, 0, 0, 1], [], (0, 1), id="sparse reward"),
        pytest.param([-1, -1, -100, -1], [], (-1, -1), id="unconfirmed cliff"),
        pytest.param([-1, -1, -100, -1, -100], [], (-100, -1), id="confirmed cliff"),
        pytest.param([-1, 0, -1, 0, 1000, 0, 0], [1, 4, 5, 6], (-1, 1000), id="goal reached once"),
    ],
)
def test_reward_bounds_exclude_only_unconfirmed_outliers(
    rewards, terminal_indices, expected_bounds
):
    assert get_statistics(rewards, terminal_indices).get_bounds() == expected_bounds


@pytest.mark.parametrize(
    ("rewards", "terminal_indices", "expected_offset"),
    [([101, 100], [], 100), ([-100, -99], [], -99), ([-1, 1], [], 0), ([101, 100], [1], 0)],
)
def test_reward_offset_is_zero_once_an_episode_terminates(
    rewards, terminal_indices, expected_offset
):
    assert get_statistics(rewards, terminal_indices).get_offset() == expected_offset


def test_standardization_ignores_bursts_of_outliers_and_keeps_rare_indicators():
    clean = np.random.default_rng(0).normal(size=(64, 20, 2)).astype(np.float32)
    clean[..., 1] = 0
    clean[7, 3, 1] = 1
    corrupted, is_valid = clean.copy(), np.ones((64, 20), bool)
    corrupted[[0, 30, 63], 5:9, 0] = OUTLIER
    np.testing.assert_array_equal(jax.jit(find_inliers)(corrupted, is_valid), corrupted != OUTLIER)

    standardizer = jax.jit(Standardizer.fit)(EMPTY_STANDARDIZER, corrupted, is_valid)
    np.testing.assert_allclose(standardizer.mean, clean.mean((0, 1)), atol=0.01)
    np.testing.assert_allclose(standardizer.scale, [1, 0.2], rtol=0.05)


def test_constant_dimension_has_a_z_score_of_zero_until_it_varies():
    observations, is_valid = np.array([[[0.1, 1], [0.1, 3], [9, 9]]]), np.array([[1, 1, 0]], bool)
    standardizer = jax.jit(Standardizer.fit)(EMPTY_STANDARDIZER, observations, is_valid)
    standardize = jax.jit(standardizer.standardize)
    assert standardize(np.array([0.1, 3])).tolist() == [0, 1]
    assert standardize(np.array([0.2, 2])).tolist() == [5, 0]


def test_tabular_model_resets_only_the_pairs_that_counted_an_outlier():
    model = TabularModel(
        successors=np.zeros((3, 1, 1), int),
        counts=np.array([2.0, 1.0, 1e5]).reshape(3, 1, 1),
        reward_mean=np.array([[0.0], [OUTLIER], [OUTLIER / 1e5]]),
        reward_m2=np.array([[2.0], [0.0], [OUTLIER**2]]),
    )
    model = jax.jit(TabularModel.clear_outliers)(model, -1, 1)
    assert model.visit_counts.tolist() == [[2], [0], [0]]


@jax.jit
def scale_stream(observations, rewards, terminals):
    """Return the observations and rewards as `SelfTuningChaoticQ` scales them."""
    input_scaling, reward_scaling = jc.InputScaling(), jc.RewardScaling()

    def step(carry, sample):
        observation, reward, terminal = sample
        timestep = jc.TimeStep(observation, reward, False, terminal, jnp.bool(True), False, None)
        input_state, timestep = input_scaling.step(carry[0], timestep)
        reward_state, timestep, _ = reward_scaling.step(carry[1], timestep, 0.9, 1.0)
        return (input_state, reward_state), (timestep.observation, timestep.reward)

    initial = input_scaling.init(2), reward_scaling.init()
    return jax.lax.scan(step, initial, (observations, rewards, terminals))[1]


@pytest.mark.parametrize("outlier", [OUTLIER, -OUTLIER, 1e30])
@pytest.mark.parametrize("index", [0, 1, 18, 1000, 4000])
def test_online_scaling_recovers_from_an_outlier(index, outlier):
    observations = np.random.default_rng(0).normal(size=(STREAM_LENGTH, 2))
    terminals = np.arange(STREAM_LENGTH) % 20 == 19
    rewards = np.ones(STREAM_LENGTH)
    expected = scale_stream(observations, rewards, terminals)
    observations[index], rewards[index] = outlier, outlier
    for actual, clean in zip(scale_stream(observations, rewards, terminals), expected, strict=True):
        np.testing.assert_allclose(actual[-500:], clean[-500:], rtol=0.03, atol=1e-3)
