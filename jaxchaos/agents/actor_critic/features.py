"""The feature map of `ChaoticActorCritic`: radial basis functions centred on visited states."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxchaos.backend import threefry
from jaxchaos.backend.batching import tree_where
from jaxchaos.core.components import component
from jaxchaos.learning.features import compute_radial_features, recompute_features
from jaxchaos.learning.normalization import MAX_Z_SCORE, Standardizer, find_inliers
from jaxchaos.learning.replay_buffer import SEGMENT_LENGTH, ReplayBuffer, Transition
from jaxchaos.reservoirs.reservoir import Reservoir, ReservoirWeights

INPUT_BIAS = 0.3  # Without a bias, a tanh network is an odd function.
RBF_SHAPE = 0.1  # Small, so that a basis function fits the sharp peak of the value at a target.
MAX_SCALE_RATIO = 6  # The normaliser's scale over the reward-weighted mean absolute deviation.
REWARD_QUANTILE = 0.95  # Steps with a reward above this quantile have full weight in that mean.


class FeatureWeights(NamedTuple):
    reservoir: ReservoirWeights
    center_positions: Array  # Where each centre is read from the buffer, as a fraction of its size.


class FeatureStatistics(NamedTuple):
    standardizer: Standardizer
    centers: Array  # (observation size + units, centres)


@component
class RadialFeatureMap:
    """The features (1, z-scores, reservoir state, multiquadric radial basis functions).

    The basis functions take both the z-scores and `memory_weight` times the reservoir state. Their
    centres are sampled from the replay buffer, so the resolution follows the state distribution.
    """

    reservoir: Reservoir
    center_count: int
    memory_weight: float

    def build(self, key: Array, observation_size: int, action_size: int) -> FeatureWeights:
        keys = threefry.split(key, 2)
        return FeatureWeights(
            self.reservoir.build(keys[0], observation_size + 1, action_size),
            threefry.sample_uniform(keys[1], self.center_count),
        )

    def get_activity(self, features: Array) -> Array:
        return features[..., : -self.center_count][..., -self.reservoir.units :].astype(float)

    def fit_statistics(
        self, weights: FeatureWeights, previous: FeatureStatistics, buffer: ReplayBuffer
    ) -> FeatureStatistics:
        segments = buffer.segments
        standardizer = previous.standardizer.fit(segments.observation, segments.is_valid)
        standardizer = _limit_scale(standardizer, segments)
        positions = (weights.center_positions * buffer.size * SEGMENT_LENGTH).astype(jnp.int32)
        indices = jnp.divmod(positions, SEGMENT_LENGTH)
        z_scores = jax.vmap(standardizer.standardize)(segments.observation[indices])
        activity = self.get_activity(segments.features[indices])
        return FeatureStatistics(standardizer, jax.vmap(self._make_rbf_input)(z_scores, activity).T)

    def step(
        self,
        weights: FeatureWeights,
        statistics: FeatureStatistics,
        previous_features: Array,
        transition: Transition,
    ) -> Array:
        """Compute the features of a step from those of the previous step."""
        previous_state = None, self.get_activity(previous_features)
        state = self._step_state(weights, statistics, previous_state, transition)
        return self._expand_state(statistics, state)

    def recompute(
        self, weights: FeatureWeights, statistics: FeatureStatistics, segment: Transition
    ) -> Array:
        """Compute the features of a stored segment under new `statistics`."""
        return recompute_features(
            segment,
            (
                statistics.standardizer.standardize(segment.observation[0]),
                self.get_activity(segment.features[0]),
            ),
            partial(self._step_state, weights, statistics),
            partial(self._expand_state, statistics),
        )

    def _step_state(
        self,
        weights: FeatureWeights,
        statistics: FeatureStatistics,
        state: tuple[Array | None, Array],
        transition: Transition,
    ) -> tuple[Array, Array]:
        """Advance the recurrent state, which holds the z-scores and the reservoir state."""
        z_scores = statistics.standardizer.standardize(transition.observation)
        inputs = jnp.append(z_scores / len(z_scores) ** 0.5, INPUT_BIAS)
        return z_scores, self.reservoir.step(
            weights.reservoir, state[1], inputs, transition.action, transition.is_first
        )

    def _expand_state(self, statistics: FeatureStatistics, state: tuple[Array, Array]) -> Array:
        radial = compute_radial_features(
            self._make_rbf_input(*state), statistics.centers, RBF_SHAPE
        )
        return jnp.concatenate([jnp.ones(1), *state, radial - 1])  # Distances are about 1.

    def _make_rbf_input(self, z_scores: Array, activity: Array) -> Array:
        memory = self.memory_weight * activity / len(activity) ** 0.5
        return jnp.append(z_scores / len(z_scores) ** 0.5, memory)


def _limit_scale(standardizer: Standardizer, segments: Transition) -> Standardizer:
    """Limit the scale to what covers the initial states and the states with high rewards.

    If an unstable system diverges during exploration, the standard deviation of all observations is
    too large to resolve the target.
    """
    observations = segments.observation.reshape(segments.is_valid.size, -1)
    is_inlier = find_inliers(segments.observation, segments.is_valid).all(-1)
    is_valid = (segments.is_valid & is_inlier).reshape(-1, 1)
    is_first = (segments.is_first & is_inlier).reshape(-1, 1)
    rewards = segments.reward.reshape(-1, 1)
    quantiles = jnp.array([0, REWARD_QUANTILE])
    low, high = jnp.nanquantile(jnp.where(is_valid, rewards, jnp.nan), quantiles)
    relative_rewards = jnp.where(high > low, jnp.minimum((rewards - low) / (high - low), 1), 1)
    weights = jnp.where(is_valid, relative_rewards**2, 0)
    mean = (weights * observations).sum(0) / weights.sum()
    deviations = jnp.abs(observations - mean[None])
    mean_deviation = (weights * deviations).sum(0) / weights.sum()
    initial_deviation = deviations.max(0, where=is_first, initial=0)
    scale = jnp.maximum(MAX_SCALE_RATIO * mean_deviation, initial_deviation / MAX_Z_SCORE)
    limited = Standardizer(jnp.clip(standardizer.mean, mean - scale, mean + scale), scale)
    return tree_where((mean_deviation > 0) & (scale < standardizer.scale), limited, standardizer)
