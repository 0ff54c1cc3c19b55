"""Detection of outliers and of sensor saturation in measured outputs."""

from typing import Any

import numpy as np

from jaxchaos.learning.normalization import FENCE_WIDTHS

_TAIL_FRACTION = 0.02  # The central range of a column excludes this fraction at each end.
_MIN_SPIKE_Z_SCORE = 6
_MIN_SPIKE_HEIGHT = 0.01  # In standard deviations. A lower spike may be a step of quantisation.
_MAX_PASSES = 3
_MAX_RESPONSE_ROWS = 64
_NEIGHBOR_OFFSETS = np.array([-8, -7, -6, -5, -4, -3, 3, 4, 5, 6, 7, 8])
_MEDIAN_TO_STD = 1.4826  # For the absolute values of normal samples.
_MIN_SATURATED_ROWS = 6


def remove_extreme_values(outputs: np.ndarray, inputs: np.ndarray) -> None:
    """Replace extreme values with NaN in place, except for impulses and the responses to them.

    An extreme input is an impulse if the outputs leave their central range soon after it.
    """
    is_extreme_output, is_extreme_input = (np.zeros(x.shape, bool) for x in (outputs, inputs))
    for mask, values in ((is_extreme_output, outputs), (is_extreme_input, inputs)):
        for index, column in enumerate(values.T):
            mask[:, index] = find_extreme_values(column)
    if len(rows := np.flatnonzero(is_extreme_input.any(1))):
        low, high = np.nanquantile(outputs, [_TAIL_FRACTION, 1 - _TAIL_FRACTION], 0)
        margin = (high - low) / 2
        is_response = ((outputs < (low - margin)[None]) | (outputs > (high + margin)[None])).any(1)
        is_response[rows] = False
        following = np.minimum(rows[:, None] + np.arange(_MAX_RESPONSE_ROWS), len(outputs) - 1)
        is_impulse = is_response[following].any(1)
        if is_impulse.mean() > 0.5:
            is_extreme_input[:] = is_extreme_output[following] = False
    outputs[is_extreme_output] = inputs[is_extreme_input] = np.nan


def find_extreme_values(column: np.ndarray) -> np.ndarray:
    """Return a mask of the values that are separated from all others, as codes such as -9999 are.

    They lie `FENCE_WIDTHS` times further from the median than both the next value and the width of
    the central range. A burst of a signal passes through intermediate values, so it is kept.
    """
    low, median, high = np.nanquantile(column, [_TAIL_FRACTION, 0.5, 1 - _TAIL_FRACTION])
    distances = np.abs(column - median)
    tail = np.sort(distances[distances > high - low])
    is_gap = tail > FENCE_WIDTHS * np.append(high - low, tail[:-1])
    if high == low or not is_gap.any():
        return np.zeros(len(column), bool)
    return distances >= tail[is_gap.argmax()]


def compute_spike_heights(values: Any) -> Any:
    """Return how far each row of `values` lies outside the interval between its two neighbours.

    The first and last rows give 0. `values` is a NumPy or a JAX array.
    """
    xp = values.__array_namespace__()
    previous = xp.concatenate([values[:1], values[:-1]])
    following = xp.concatenate([values[1:], values[-1:]])
    low, high = xp.minimum(previous, following), xp.maximum(previous, following)
    return xp.abs(values - xp.clip(values, low, high))


def find_spikes(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and heights of the isolated spikes in a standardised `column` without NaN.

    A spike can hide a smaller one nearby, so the search is repeated after those found are repaired.
    """
    repaired = column.copy()
    for _ in range(_MAX_PASSES):
        rows, replacements = _find_sharp_spikes(repaired)
        repaired[rows] = replacements
        if not len(rows):
            break
    rows, replacements = _find_distant_values(repaired)
    repaired[rows] = replacements
    rows = np.flatnonzero(repaired != column)
    return rows, np.abs(column - repaired)[rows]


def _find_sharp_spikes(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that depart from the cubic through four neighbours, and its values there.

    The departure must be much larger than that of nearby rows.
    """
    padded = np.pad(column, 2, mode="reflect")
    cubic = (4 * (padded[1:-3] + padded[3:-1]) - padded[:-4] - padded[4:]) / 6
    residuals = column - cubic
    sizes = np.abs(residuals)
    threshold = _MIN_SPIKE_Z_SCORE * _MEDIAN_TO_STD
    rows = np.flatnonzero(sizes > max(threshold * np.median(sizes), _MIN_SPIKE_HEIGHT))
    nearby_sizes = _take_nearby(sizes, rows, _NEIGHBOR_OFFSETS)
    is_spike = sizes[rows] > threshold * np.quantile(nearby_sizes, 0.4, 1)
    # A spike adds -2/3 of its residual to both adjacent rows. A step or a kink does not.
    adjacent = _take_nearby(residuals, rows, np.array([-1, 1])) / residuals[rows, None]
    rows = rows[is_spike & ((adjacent < -1 / 3) & (adjacent > -1)).all(1)]
    return rows, cubic[rows]


def _find_distant_values(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that lie far from the median of five rows, and those medians.

    This finds two adjacent outliers, and outliers of a signal that is not smooth, such as the orbit
    of a map. Far means much more than the nearby changes, or far outside the central range.
    """
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(column, 2, mode="reflect"), 5)
    changes = np.abs(np.diff(column, append=column[-1]))
    low, high = np.quantile(column, [_TAIL_FRACTION, 1 - _TAIL_FRACTION])
    is_outside = np.abs(column - np.clip(column, low, high)) > (high - low) / 2
    threshold = _MIN_SPIKE_Z_SCORE * _MEDIAN_TO_STD
    jumps = np.maximum(changes, np.roll(changes, 1))
    rows = np.flatnonzero(is_outside | (jumps > threshold * np.median(changes)))
    medians = np.median(windows[rows], 1)
    sizes = np.abs(column[rows] - medians)
    nearby_changes = np.quantile(_take_nearby(changes, rows, _NEIGHBOR_OFFSETS), 0.75, 1)
    is_distant = sizes > threshold * np.maximum(nearby_changes, np.median(changes))
    is_distant |= is_outside[rows] & (sizes > (high - low) / 2)
    is_distant &= sizes > _MIN_SPIKE_HEIGHT
    return rows[is_distant], medians[is_distant]


def _take_nearby(values: np.ndarray, rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return values[np.clip(rows[:, None] + offsets[None], 0, len(values) - 1)]


def is_saturated_at_maximum(column: np.ndarray) -> bool:
    """Return whether a standardised `column` reaches its maximum abruptly, and holds it there.

    A signal that starts at rest or settles is not saturated, and neither is a quantised one, which
    holds the next lower value about as often.
    """
    is_at_maximum = column == np.nanmax(column)
    next_count = np.sum(column == np.nanmax(column[~is_at_maximum]))
    held_count = np.sum(is_at_maximum[1:] & is_at_maximum[:-1])
    is_abrupt = (np.diff(column)[is_at_maximum[1:]] > _MIN_SPIKE_HEIGHT).any()
    return bool(is_abrupt and held_count >= _MIN_SATURATED_ROWS * next_count)
