"""Change detection for vector observations, from the errors of a one-step dynamics model.

TD errors are unsuitable for this, since they also jump whenever the policy changes.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxchaos.agents.least_squares.action_ridge import compute_xty, predict_outputs
from jaxchaos.learning.replay_buffer import Transition, shift_to_next_step

MAX_DIMENSIONS = 8  # Only this many leading z-scores are predicted, which bounds the cost.
EMA_TIME_SCALE = 16  # Of the mean squares, in segments.
MAX_TESTED_LEVERAGE = 0.15  # A step with more leverage is an extrapolation, and is not tested.
# These three are squared errors, relative to the mean square of their target.
MAX_RELIABLE_ERROR = 0.02  # The mean error below which the prediction of a target is reliable.
MIN_FAILURE_ERROR = 0.5  # The error above which one prediction has failed.
MIN_SEGMENT_ERROR = 1  # The mean error of a segment with a change: worse than predicting zero.
MIN_FAILURE_COUNT = 8  # A change needs this many failures in a segment, and half of those tested.


class DynamicsChangeDetector(NamedTuple):
    """A ridge regression of the reward and of the first differences of the z-scores."""

    xty: Array  # (actions, targets, features)
    weights: Array  # (actions, targets, features)
    mean_squares: Array  # (2, targets): moving averages for the errors and for the targets.
    is_reliable: Array  # (targets,): delayed by one segment, which may already contain a change.

    @classmethod
    def create_empty(
        cls, action_count: int, feature_count: int, observation_size: int
    ) -> "DynamicsChangeDetector":
        target_count = 1 + min(observation_size, MAX_DIMENSIONS)
        zeros = jnp.zeros((action_count, target_count, feature_count))
        return cls(zeros, zeros, jnp.zeros((2, target_count)), jnp.zeros(target_count, bool))

    def add_segments(self, segments: Transition) -> "DynamicsChangeDetector":
        action_mask = segments.get_action_mask(len(self.xty))
        xty = compute_xty(segments.float_features, action_mask, self._get_targets(segments))
        return self._replace(xty=self.xty + xty)

    def detect_change(
        self, segment: Transition, leverage: Array
    ) -> tuple["DynamicsChangeDetector", Array]:
        """Return the updated detector, and whether a reliable prediction failed on `segment`.

        `leverage` has shape (actions, steps).
        """
        mask = segment.get_action_mask(len(self.xty)) * (leverage < MAX_TESTED_LEVERAGE)
        targets = self._get_targets(segment)
        predictions = predict_outputs(self.weights, segment.float_features)
        errors = jnp.sum(mask[:, None] * (targets[None] - predictions) ** 2, 0)
        mean_squares = jnp.stack([errors, mask.sum(0, keepdims=True) * targets**2]).mean(-1)
        mean_error, mean_square_target = self.mean_squares
        failure_count = jnp.sum(errors > MIN_FAILURE_ERROR * mean_square_target[:, None], -1)
        has_failed = failure_count >= jnp.maximum(MIN_FAILURE_COUNT, mask.sum() / 2)
        has_failed &= mean_squares[0] > MIN_SEGMENT_ERROR * mean_squares[1]
        detector = self._replace(
            mean_squares=self.mean_squares + (mean_squares - self.mean_squares) / EMA_TIME_SCALE,
            is_reliable=mean_error < MAX_RELIABLE_ERROR * mean_square_target,
        )
        return detector, jnp.any(self.is_reliable & has_failed)

    def _get_targets(self, segments: Transition) -> Array:
        """Return the targets, with shape (targets, ..., steps). Features start with z-scores."""
        z_scores = jnp.moveaxis(segments.features[..., : self.xty.shape[1] - 1], -1, 0)
        deltas = shift_to_next_step(z_scores.astype(float)) - z_scores.astype(float)
        return jnp.concatenate([shift_to_next_step(segments.reward)[None], deltas])
