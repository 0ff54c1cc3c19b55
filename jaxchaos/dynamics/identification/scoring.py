"""Scores of held-out forecast errors, which have shape (starts, steps, outputs) and may be NaN."""

import numpy as np

MAX_VALIDATION_STEPS = 128
ERROR_FRACTION = 0.15

_BLOCK_COUNT = 16
_MIN_IMPROVEMENT = 0.01


def _compute_rms(errors: np.ndarray, axis: int | tuple[int, ...] | None) -> np.ndarray:
    """Return the root mean square without NaN, or 0 where all errors are NaN."""
    counts = np.sum(~np.isnan(errors), axis)
    return np.sqrt(np.nansum(errors**2, axis) / np.maximum(counts, 1))


def compute_validation_error(errors: np.ndarray) -> float:
    return float(_compute_rms(errors, None))


def compute_losses(errors: np.ndarray) -> np.ndarray:
    """Return the loss of each forecast, the square root of its RMS error.

    On chaotic data a mean square would depend on only the few forecasts that diverge first.
    """
    return np.sqrt(_compute_rms(errors, (1, 2)))


def select_horizon(errors: np.ndarray, error_fraction: float = ERROR_FRACTION) -> int:
    """Return the steps in which the mean error grows by `error_fraction` of its distance to 1.

    Beyond the predictable horizon, the best score goes to a model that decays to the mean.
    """
    counts = np.sum(~np.isnan(errors).all(2), 0)
    means = _compute_rms(errors, 2).sum(0) / np.maximum(counts, 1)
    threshold = means[0] + error_fraction * max(1 - means[0], 0)
    is_beyond = (means > threshold) | (counts < counts[0] / 2)
    return int(is_beyond.argmax()) + 1 if is_beyond.any() else len(means)


def _compare_losses(losses: np.ndarray, baseline_losses: np.ndarray) -> tuple[float, float]:
    """Return the mean gain of `losses`, and its standard error from blocks of adjacent starts."""
    gains = (baseline_losses - losses).reshape(_BLOCK_COUNT, -1).mean(1)
    return gains.mean(), gains.std(ddof=1) / _BLOCK_COUNT**0.5


def is_tied(losses: np.ndarray, best_losses: np.ndarray) -> bool:
    """Return whether the mean of `losses` is within one standard error of that of `best_losses`."""
    gain, standard_error = _compare_losses(best_losses, losses)
    return bool(gain <= standard_error)


def is_significantly_better(losses: np.ndarray, baseline_losses: np.ndarray) -> bool:
    """Return whether `losses` beat `baseline_losses` by two standard errors, and by 1%."""
    gain, standard_error = _compare_losses(losses, baseline_losses)
    return bool(gain > max(2 * standard_error, _MIN_IMPROVEMENT * baseline_losses.mean()))
