"""The feature map of `LeastSquaresQ`, which is invariant to the units of the observation."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxchaos.backend import threefry
from jaxchaos.backend.numerics import compute_safe_sqrt, dot, sample_normal
from jaxchaos.core.components import component
from jaxchaos.core.interfaces import Spec
from jaxchaos.learning.features import (
    compute_fourier_features,
    recompute_features,
    sample_fourier_weights,
)
from jaxchaos.learning.normalization import Standardizer, find_inliers
from jaxchaos.learning.replay_buffer import Transition
from jaxchaos.reservoirs.reservoir import Reservoir, ReservoirWeights

MAX_INPUT_SIZE = 256  # A longer observation is projected, as the cost is quadratic in its size.
INPUT_BIAS = 0.8  # Without a bias, a tanh network is an odd function.


class FeatureWeights(NamedTuple):
    reservoir: ReservoirWeights
    projection: Array | None  # (observation size, MAX_INPUT_SIZE)
    frequencies: Array  # (input size, Fourier features)
    phases: Array  # (Fourier features,)


class FeatureStatistics(NamedTuple):
    """The normaliser of a vector observation."""

    standardizer: Standardizer
    delta_rms: Array  # The root mean square first difference of each z-score.


@component
class FourierFeatureMap:
    """The features (z-scores, random Fourier features, 1, reservoir state).

    An integer observation has `statistics=None`, and only the last two. For a vector, the features
    before the reservoir state number `direct_feature_count`, unless the z-scores alone exceed that.

    The reservoir also receives the last action, and `delta_scale` times the standardised first
    difference of the z-scores. The ridge penalty would otherwise suppress a small difference, such
    as the one that reveals a velocity.
    """

    reservoir: Reservoir
    direct_feature_count: int
    frequency_scale: float
    delta_scale: float

    def build(self, key: Array, spec: Spec) -> FeatureWeights:
        keys, observation_size = threefry.split(key, 3), spec.features or 0
        size = min(observation_size, MAX_INPUT_SIZE)
        fourier_count = max(self.direct_feature_count - size - 1, 0) if size else 0
        return FeatureWeights(
            self.reservoir.build(keys[1], spec.states or 2 * size + 1, spec.choices),
            sample_normal(keys[2], observation_size, size) / size**0.5
            if observation_size > size
            else None,
            *sample_fourier_weights(keys[0], size, fourier_count),
        )

    def get_activity(self, features: Array) -> Array:
        return features[-self.reservoir.units :].astype(float)

    def fit_statistics(
        self, weights: FeatureWeights, previous: FeatureStatistics, segments: Transition
    ) -> FeatureStatistics:
        observations, is_valid = segments.observation, segments.is_valid
        standardizer = previous.standardizer.fit(observations, is_valid)
        rows = observations.reshape(is_valid.size, -1)
        z_scores = jax.vmap(partial(_compute_z_scores, weights, standardizer))(rows)
        is_inlier = find_inliers(observations, is_valid).all(-1).reshape(-1, 1)
        mask = is_valid.reshape(-1, 1) & is_inlier & jnp.roll(is_inlier, 1, 0)
        squares = jnp.sum(mask * (z_scores - jnp.roll(z_scores, 1, 0)) ** 2, 0)
        delta_rms = compute_safe_sqrt(squares / jnp.maximum(mask.sum(), 1))
        return FeatureStatistics(standardizer, delta_rms)

    def step(
        self,
        weights: FeatureWeights,
        statistics: FeatureStatistics | None,
        previous_features: Array,
        transition: Transition,
    ) -> Array:
        """Compute the features of a step from those of the previous step."""
        state = previous_features[: len(weights.frequencies)], self.get_activity(previous_features)
        return self._expand_state(weights, self._step_state(weights, statistics, state, transition))

    def recompute(
        self, weights: FeatureWeights, statistics: FeatureStatistics, segment: Transition
    ) -> Array:
        """Compute the features of a stored segment under new `statistics`."""
        return recompute_features(
            segment,
            (
                _compute_z_scores(weights, statistics.standardizer, segment.observation[0]),
                self.get_activity(segment.features[0]),
            ),
            partial(self._step_state, weights, statistics),
            partial(self._expand_state, weights),
        )

    def _step_state(
        self,
        weights: FeatureWeights,
        statistics: FeatureStatistics | None,
        state: tuple[Array, Array],
        transition: Transition,
    ) -> tuple[Array, Array]:
        """Advance the recurrent state, which holds the z-scores and the reservoir state."""
        z_scores, activity = state
        inputs = transition.observation
        if statistics is not None:
            delta_standardizer = Standardizer(z_scores, statistics.delta_rms)
            z_scores = _compute_z_scores(weights, statistics.standardizer, inputs)
            deltas = _scale_inputs(delta_standardizer.standardize(z_scores) * ~transition.is_first)
            bias = jnp.full(1, INPUT_BIAS)
            inputs = jnp.concatenate([_scale_inputs(z_scores), self.delta_scale * deltas, bias])
        action = jax.nn.one_hot(transition.action, len(weights.reservoir.feedback))
        return z_scores, self.reservoir.step(
            weights.reservoir, activity, inputs, action, transition.is_first
        )

    def _expand_state(self, weights: FeatureWeights, state: tuple[Array, Array]) -> Array:
        z_scores, activity = state
        if not len(z_scores):
            return jnp.concatenate([jnp.ones(1), activity])
        fourier_features = compute_fourier_features(
            _scale_inputs(z_scores), weights.frequencies, weights.phases, self.frequency_scale
        )
        return jnp.concatenate([z_scores, fourier_features, jnp.ones(1), activity])


def _scale_inputs(z_scores: Array) -> Array:
    """Scale `z_scores` to a norm of 4/3 in up to 3 dimensions, falling to 2/3 from 6 dimensions.

    A fixed number of features can resolve few dimensions more finely than many.
    """
    size = len(z_scores)
    return min(max(4 / size, 2 / 3), 4 / 3) / size**0.5 * z_scores


def _compute_z_scores(
    weights: FeatureWeights, standardizer: Standardizer, observation: Array
) -> Array:
    z_scores = standardizer.standardize(observation)
    return z_scores if weights.projection is None else dot(z_scores, weights.projection)
