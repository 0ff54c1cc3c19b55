"""Recovering an even sampling grid from times that are rounded, jittered or have missing rows."""

from typing import NamedTuple

import numpy as np

MAX_GAP_ROWS = 1000  # A longer gap is shortened to this, so that a pause costs no memory.

# These limits on the deviation of the times from an even grid are in steps.
_MAX_DEVIATION = 0.45  # From a fitted line. One missing row gives at least 0.5.
_MAX_RMS_JITTER = 0.15
_WINDOW_STEPS = 20
_MAX_GAP_FRACTION = 0.25  # Of the intervals.
_DT_DIGITS = 6
_UNEVEN_SAMPLING_HINT = (
    "resample the log at a constant rate or, if only its times are inexact, pass --dt instead of "
    "--time"
)


class SamplingGrid(NamedTuple):
    dt: float
    row_indices: np.ndarray  # The grid index of each row of the file.
    rms_interval_error: float  # In steps, of the intervals that are not gaps.

    def count_gaps(self) -> int:
        return int(np.sum(np.abs(np.diff(self.row_indices)) > 1))


def find_sampling_grid(times: np.ndarray, line_numbers: np.ndarray) -> SamplingGrid:
    """Return the grid of at least two `times`, which may ascend or descend.

    Raises:
        ValueError: If the times repeat, change direction or are unevenly spaced.
    """
    intervals = np.diff(times)
    is_descending = np.sum(intervals < 0) > np.sum(intervals > 0)
    if is_descending:
        times, intervals = -times, -intervals
    _check_increasing(intervals, line_numbers)
    indices = np.arange(len(times))
    elapsed_times = times - times[0]
    dt, intercept = np.polyfit(indices, elapsed_times, 1)
    deviations = (elapsed_times - intercept) / dt - indices
    is_rounded = len(np.unique(np.round(intervals / dt, 2))) <= 2
    is_precise = is_rounded or deviations.std() <= _MAX_RMS_JITTER
    if np.abs(deviations).max() > _MAX_DEVIATION or not is_precise:
        dt, step_counts = _count_steps(intervals, line_numbers)
        indices = np.append(0, np.cumsum(np.minimum(step_counts, MAX_GAP_ROWS + 1).astype(int)))
    return SamplingGrid(
        dt=float(f"{dt:.{_DT_DIGITS}g}"),
        row_indices=indices[-1] - indices if is_descending else indices,
        rms_interval_error=float(np.std(intervals[np.diff(indices) == 1]) / dt),
    )


def _check_increasing(intervals: np.ndarray, line_numbers: np.ndarray) -> None:
    for index in np.flatnonzero(intervals < 0)[:1]:
        raise ValueError(
            f"the time is out of order on line {line_numbers[index + 1]}, where it steps back by "
            f"{-intervals[index]:.6g}: sort the rows or, if the clock was reset or changed, fit "
            "the part before or after that line"
        )
    for index in np.flatnonzero(intervals == 0)[:1]:
        raise ValueError(
            f"line {line_numbers[index + 1]} repeats the time of line {line_numbers[index]} with "
            f"other values ({np.sum(intervals == 0):,} of {len(line_numbers):,} rows repeat a "
            "time): keep one row per time or, if the times are rounded, pass --dt instead of "
            f"--time (the mean interval is {intervals.mean():.4g})"
        )


def _count_steps(intervals: np.ndarray, line_numbers: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the sampling interval, and the number of steps in each of `intervals`."""
    median = np.quantile(intervals, 0.5, method="lower")
    dt = intervals[np.abs(intervals / median - 1) < 0.6].mean()
    step_counts = np.rint(intervals / dt)
    is_gap = step_counts > 1
    dt = intervals[~is_gap].mean()

    # Jitter of the times cancels over a window, while a varying sampling rate accumulates.
    errors = np.where(is_gap, 0, intervals / dt - 1)
    window = np.ones(min(_WINDOW_STEPS, len(intervals)))
    drifts = np.convolve(errors, window, "valid")
    has_slower_part = np.convolve(is_gap, window, "valid").max() == len(window)
    if (
        step_counts.min() < 1
        or np.mean(drifts**2) > 2 * _MAX_RMS_JITTER**2  # A duration has the jitter of two times.
        or is_gap.mean() > _MAX_GAP_FRACTION
        or has_slower_part
    ):
        shortest, longest = intervals.argmin(), intervals.argmax()
        raise ValueError(
            f"the sampling is uneven: the interval ranges from {intervals[shortest]:.4g} (line "
            f"{line_numbers[shortest + 1]}) to {intervals[longest]:.4g} (line "
            f"{line_numbers[longest + 1]}), with median {median:.4g}: {_UNEVEN_SAMPLING_HINT}"
        )
    return dt, step_counts
