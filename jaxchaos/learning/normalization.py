"""Outlier-resistant normalisation of observations and rewards.

`Standardizer` is the clipped z-score. Its statistics come from a batch, by `Standardizer.fit`, or
from a stream, by `RunningScale`. `RewardStatistics` tracks the range and offset of rewards.

One rule decides what an outlier is. It is a gap test, like Dixon's: set the most extreme samples
aside, and reject those that lie more than `FENCE_WIDTHS` times the range of the rest outside that
range. A quantile or a median absolute deviation is unsuitable for rewards, since it also rejects
the rare rewards that define a task.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.backend.batching import tree_where
from jaxchaos.backend.numerics import compute_safe_sqrt

MAX_Z_SCORE = 5  # With statistics from a batch, whose scale covers every inlier.
MAX_STREAMING_Z_SCORE = 10  # With statistics from a stream, whose scale lags behind the data.
MAX_SQUARE = 1e36  # Keeps a mean square finite in float32.
FENCE_WIDTHS = 10
SEGMENTS_PER_OUTLIER = 32  # One segment in this many, and one more, may contain outliers.
EMPTY_BOUND = 1e37  # An empty range has this lower bound, and its negative as the upper bound.


def compute_fences(low: Array, high: Array) -> tuple[Array, Array]:
    """Return the limits beyond which a sample is an outlier to data in `[low, high]`.

    Constant data use their magnitude in place of their range. Empty or all-zero data have no scale,
    so their fences are infinite.

    >>> [float(fence) for fence in compute_fences(jnp.array(1.0), jnp.array(3.0))]
    [-19.0, 23.0]
    """
    scale = jnp.where(high == low, jnp.abs(low), high - low)
    has_scale = scale > 0
    return (
        jnp.where(has_scale, low - FENCE_WIDTHS * scale, -jnp.inf),
        jnp.where(has_scale, high + FENCE_WIDTHS * scale, jnp.inf),
    )


def find_inliers(observations: Array, is_valid: Array) -> Array:
    """Return a mask that is false for each outlying element of `observations`.

    The fences of a dimension come from the minima and maxima of the segments, without the most
    extreme of them. So a burst of bad samples within a segment counts as one outlier.

    Args:
        observations: (segments, steps, dimensions).
        is_valid: (segments, steps), true for the steps from which the fences are estimated.
    """
    mask = is_valid[..., None]
    minima = jnp.sort(observations.min(1, where=mask, initial=EMPTY_BOUND), 0)
    maxima = -jnp.sort(-observations.max(1, where=mask, initial=-EMPTY_BOUND), 0)
    rank = 1 + is_valid.any(1).sum() // SEGMENTS_PER_OUTLIER
    low, high = compute_fences(minima[rank], maxima[rank])
    return (observations >= low[None, None]) & (observations <= high[None, None])


class Standardizer(NamedTuple):
    """The clipped z-score `clip((x - mean) / scale, -limit, limit)`, for each dimension.

    A dimension whose scale is 0 gives 0 at its mean, and the limit anywhere else.

    >>> Standardizer(jnp.zeros(3), jnp.array([2.0, 0, 0])).standardize(jnp.array([1, 0, 1]))
    Array([0.5, 0. , 5. ], dtype=float32)
    """

    mean: Any  # (dimensions,)
    scale: Any  # (dimensions,)

    @classmethod
    def from_host_rows(cls, rows: np.ndarray) -> "Standardizer":
        """Return the float64 statistics of `rows` (rows, dimensions), ignoring NaN.

        The scale follows the rule of `fit`, but the caller removes the outliers. No dimension may
        be constant. Unlike float32, this resolves a small signal on a large offset.
        """
        mean, scale = np.zeros((2, rows.shape[1]))
        for index, column in enumerate(rows.T):
            mean[index] = np.nanmean(column)
            deviations = column - mean[index]
            extent = np.nanmax(np.abs(deviations))
            scale[index] = extent * max(np.nanstd(deviations / extent), 1 / MAX_Z_SCORE)
        return cls(mean, scale)

    def standardize_rows(self, rows: Any) -> Any:
        """Return the unclipped z-scores of `rows` (rows, dimensions), in NumPy or JAX."""
        return (rows - self.mean[None]) / self.scale[None]

    def restore_rows(self, z_scores: Any) -> Any:
        """Invert `standardize_rows`."""
        return self.mean[None] + self.scale[None] * z_scores

    def standardize(self, observation: Array, limit: float = MAX_Z_SCORE) -> Array:
        deviation = observation - self.mean
        is_clipped = jnp.abs(deviation) >= limit * self.scale
        return jnp.where(is_clipped, limit * jnp.sign(deviation), deviation / self.scale)

    def fit(self, observations: Array, is_valid: Array) -> "Standardizer":
        """Estimate the statistics from the inliers of a batch, or keep them if it has none.

        The scale is the standard deviation, increased if necessary so that no inlier is clipped.

        Args:
            observations: (segments, steps, dimensions).
            is_valid: (segments, steps), true for the steps to use.
        """
        rows = observations.reshape(-1, len(self.mean))
        mask = is_valid.reshape(-1, 1) & find_inliers(observations, is_valid).reshape(rows.shape)
        low = rows.min(0, where=mask, initial=jnp.inf)
        high = rows.max(0, where=mask, initial=-jnp.inf)
        mean = jnp.clip(rows.mean(0, where=mask), low, high)  # Exact for constant data.
        std = compute_safe_sqrt(jnp.mean((rows - mean[None]) ** 2, 0, where=mask))
        scale = jnp.maximum(std, jnp.maximum(high - mean, mean - low) / MAX_Z_SCORE)
        return tree_where(mask.any(), Standardizer(mean, scale), self)


class RobustRange(NamedTuple):
    """The two lowest and two highest samples of a stream, elementwise."""

    lowest: Array
    second_lowest: Array
    second_highest: Array
    highest: Array

    @classmethod
    def create_empty(cls, *shape: int) -> "RobustRange":
        bound = jnp.full(shape, EMPTY_BOUND, float)
        return cls(bound, bound, -bound, -bound)

    def add_sample(self, sample: Array, is_valid: Array) -> "RobustRange":
        low, high = (
            jnp.where(is_valid, sample, EMPTY_BOUND),
            jnp.where(is_valid, sample, -EMPTY_BOUND),
        )
        return RobustRange(
            jnp.minimum(self.lowest, low),
            jnp.minimum(self.second_lowest, jnp.maximum(self.lowest, low)),
            jnp.maximum(self.second_highest, jnp.minimum(self.highest, high)),
            jnp.maximum(self.highest, high),
        )

    def get_bounds(self) -> tuple[Array, Array]:
        """Return the lowest and highest samples that are not outliers.

        An outlier enters the bounds when a second sample of similar size confirms it. An extreme
        that was accepted for lack of a scale leaves them when later samples provide one.
        """
        low_fence, high_fence = compute_fences(self.second_lowest, self.second_highest)
        return (
            jnp.where(self.lowest < low_fence, self.second_lowest, self.lowest),
            jnp.where(self.highest > high_fence, self.second_highest, self.highest),
        )


class RunningScale(NamedTuple):
    """A streaming estimate of the root mean square of each dimension.

    A sample is clipped to `MAX_STREAMING_Z_SCORE` before it enters the mean square. An outlier that
    came too early for that is removed later, as the estimate is limited to the robust maximum.
    """

    sample_count: Array
    mean_square: Array  # (dimensions,)
    magnitudes: RobustRange

    @classmethod
    def create_empty(cls, size: int) -> "RunningScale":
        return cls(jnp.zeros(()), jnp.zeros(size), RobustRange.create_empty(size))

    def add_sample(self, sample: Array, is_valid: Array) -> "RunningScale":
        sample_count = self.sample_count + is_valid
        magnitudes = self.magnitudes.add_sample(jnp.abs(sample), is_valid)
        max_square = MAX_STREAMING_Z_SCORE**2 * self.mean_square
        square = jnp.minimum(sample**2, jnp.where(self.mean_square > 0, max_square, MAX_SQUARE))
        increment = jnp.where(is_valid, square - self.mean_square, 0) / jnp.maximum(sample_count, 1)
        max_magnitude = jnp.maximum(magnitudes.get_bounds()[1], 0)
        mean_square = jnp.minimum(self.mean_square + increment, max_magnitude**2)
        return RunningScale(sample_count, mean_square, magnitudes)

    def standardize(self, observation: Array) -> Array:
        """Return the clipped z-scores about zero. A dimension without an estimate gives 0."""
        scale = jnp.where(self.mean_square > 0, jnp.sqrt(self.mean_square), jnp.inf)
        return Standardizer(jnp.zeros_like(scale), scale).standardize(
            observation, MAX_STREAMING_Z_SCORE
        )


class RewardStatistics(NamedTuple):
    """The range of a task's rewards without outliers, and the offset that centres them.

    >>> statistics = RewardStatistics.create_empty()
    >>> for reward in [-100.0, -99.0, -9999.0, -100.0, -99.0]:
    ...     statistics = statistics.add_reward(reward, is_terminal=False, is_valid=True)
    >>> [float(bound) for bound in statistics.get_bounds()], float(statistics.get_offset())
    ([-100.0, -99.0], -99.0)
    """

    extremes: RobustRange
    best_terminal_reward: Array  # `-EMPTY_BOUND` until an episode terminates.

    @classmethod
    def create_empty(cls) -> "RewardStatistics":
        return cls(RobustRange.create_empty(), jnp.full((), -EMPTY_BOUND, float))

    def add_reward(self, reward: Array, is_terminal: Array, is_valid: Array) -> "RewardStatistics":
        is_best = is_terminal & is_valid & (reward > self.best_terminal_reward)
        return RewardStatistics(
            self.extremes.add_sample(reward, is_valid),
            jnp.where(is_best, reward, self.best_terminal_reward),
        )

    def get_bounds(self) -> tuple[Array, Array]:
        """Return the lowest and highest rewards that are not outliers, or zeros before the first.

        A penalty that is wrongly rejected recurs, since the agent does not avoid it. A goal that is
        wrongly rejected may never be reached again. So the best terminal reward is exempt from the
        outlier test.
        """
        low, high = self.extremes.get_bounds()
        high = jnp.maximum(high, self.best_terminal_reward)
        return jnp.where(low <= high, low, 0), jnp.where(low <= high, high, 0)

    def clip_rewards(self, rewards: Array) -> Array:
        return jnp.clip(rewards, *self.get_bounds())

    def is_outlier(self, reward: Array) -> Array:
        """Test a reward that has already been added."""
        low, high = self.get_bounds()
        return (reward < low) | (reward > high)

    def get_offset(self) -> Array:
        """Return the point of the reward range that is nearest to zero.

        Subtracting it from every reward does not change the optimal policy of a task that never
        terminates. A terminal state has a constant reward of zero, so after one the offset is zero.
        """
        has_terminated = self.best_terminal_reward > -EMPTY_BOUND / 2
        return jnp.where(has_terminated, 0, self.clip_rewards(jnp.zeros(())))

    def get_centered_bounds(self, offset: Array) -> Array:
        """Return the bounds minus `offset`, extended to include zero, with shape (2,)."""
        low, high = self.get_bounds()
        return jnp.stack([jnp.minimum(low - offset, 0), jnp.maximum(high - offset, 0)])
