"""The rows of a fit: standardised, with their gaps filled, and divided into folds."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxchaos.dynamics.identification.outliers import is_saturated_at_maximum

FOLD_COUNT = 4
MIN_ROWS = 100
MIN_USABLE_ROWS = 48
MAX_SELECTION_ROWS = 12_288  # Of longer data, this many rows select the settings.
WARM_UP_ROWS = 256  # After these, a reservoir no longer depends on its initial state.

_SEGMENTS_PER_FOLD = 3  # Of longer data.
_MAX_WASHOUT_ROWS = 128
_MAX_DELAY = 64
_MAX_CENSORED_FRACTION = 0.15
_BOUND_MARGIN = 0.5  # A prediction may leave the range of the data by this fraction of it.
_MIN_DELAY_F_STATISTIC = 25


class Dataset(NamedTuple):
    """Concatenated trajectories in standardised units."""

    outputs: np.ndarray  # (rows, outputs), with NaN in gaps.
    filled_outputs: np.ndarray  # With gaps interpolated.
    controls: np.ndarray  # (rows, inputs), interpolated. Each acts before its row of `outputs`.
    ages: np.ndarray  # (rows,), the index of each row in its trajectory.
    is_usable: np.ndarray  # (rows,), true where the state is reliable enough to start a forecast.
    is_target: np.ndarray  # (rows,), true for the rows of the regression.
    bounds: np.ndarray  # (2, outputs), for predictions.
    typical_length: int  # Of the trajectory that holds the median row.
    washout: int  # The rows to discard at the start of a trajectory, excluding the input delay.
    control_delays: tuple[int, ...]
    folds: list[list[range]]  # The segments of each cross-validation fold.
    first_validated_fold: int = 0  # The earlier ones are only fitted to.

    def select_single_fold(self) -> "Dataset":
        return self._replace(first_validated_fold=len(self.folds) - 1)

    def select_subset(self) -> "Dataset":
        """Return a dataset whose folds have at most `MAX_SELECTION_ROWS` usable rows in total."""
        rows = np.flatnonzero(self.is_usable)
        if len(rows) <= MAX_SELECTION_ROWS:
            return self
        count = FOLD_COUNT * _SEGMENTS_PER_FOLD
        parts = (part[: MAX_SELECTION_ROWS // count] for part in np.array_split(rows, count))
        segments = [range(part[0], part[-1] + 1) for part in parts]
        return self._replace(folds=[segments[index::FOLD_COUNT] for index in range(FOLD_COUNT)])


def compute_range(values: np.ndarray) -> np.ndarray:
    """Return the minimum and maximum of each column, with shape (2, columns)."""
    return np.stack([np.nanmin(values, 0), np.nanmax(values, 0)])


def interpolate_gaps(values: np.ndarray) -> np.ndarray:
    """Return `values` (rows, columns) with each NaN replaced by linear interpolation."""
    is_missing = np.isnan(values)
    filled = values.copy() if is_missing.any() else values
    for index in np.flatnonzero(is_missing.any(0)):
        gaps, known = np.flatnonzero(is_missing[:, index]), np.flatnonzero(~is_missing[:, index])
        filled[gaps, index] = np.interp(gaps, known, values[known, index])
    return filled


def compute_aligned_controls(inputs: np.ndarray, ages: np.ndarray, feedthrough: bool) -> np.ndarray:
    """Return, for each row, the latest inputs that may affect its outputs."""
    return inputs if feedthrough else inputs[np.arange(len(ages)) - (ages > 0)]


def make_dataset(
    outputs: np.ndarray, controls: np.ndarray, ages: np.ndarray, memory: int | None
) -> Dataset:
    """Create the dataset of standardised `outputs` and aligned `controls`, which may have NaN."""
    lengths = np.diff(np.flatnonzero(ages == 0), append=len(ages))
    typical_length = int(np.median(np.repeat(lengths, lengths)))
    washout = int(np.clip(typical_length // 16, 4, _MAX_WASHOUT_ROWS))
    washout = max(washout, memory or 0)
    is_gap = np.isnan(outputs).any(1) | np.isnan(controls).any(1)
    is_usable = (ages >= washout) & ~_extend_gaps(is_gap, washout)
    _require_usable_rows(is_usable, washout, is_gap)
    filled_outputs, controls = interpolate_gaps(outputs), interpolate_gaps(controls)

    max_delay = min(_MAX_DELAY, typical_length // 4, is_usable.sum() // 10)
    rows = np.flatnonzero(is_usable & (ages >= max_delay))
    delays = _estimate_delays(filled_outputs, controls, rows, max_delay)
    is_usable &= ages >= washout + max(delays, default=0)
    _require_usable_rows(is_usable, washout + max(delays, default=0), is_gap)

    bounds, is_censored = _compute_bounds(outputs)
    is_target = is_usable & ~is_censored
    if is_target.sum() < (1 - _MAX_CENSORED_FRACTION) * is_usable.sum():
        is_target = is_usable  # The model has to learn when the outputs stay at their limit.
    parts = np.array_split(np.flatnonzero(is_usable), FOLD_COUNT)
    folds = [[range(part[0], part[-1] + 1)] for part in parts]
    return Dataset(
        outputs,
        filled_outputs,
        controls,
        ages,
        is_usable,
        is_target,
        bounds,
        typical_length,
        washout,
        delays,
        folds,
    )


def _require_usable_rows(is_usable: np.ndarray, washout: int, is_gap: np.ndarray) -> None:
    if is_usable.sum() < MIN_USABLE_ROWS:
        raise ValueError(
            f"outputs has too few usable rows: {is_usable.sum()} of {len(is_usable):,}, and a fit "
            f"needs {MIN_USABLE_ROWS}. The first {washout} rows of each trajectory only fill the "
            f"model's memory, as do the rows that follow the {is_gap.sum():,} rows with a gap"
        )


def _extend_gaps(is_gap: np.ndarray, washout: int) -> np.ndarray:
    """Return a mask of the gaps, and of the next `2 * length - 1` rows, up to `washout`."""
    starts, ends = np.flatnonzero(np.diff(is_gap, prepend=False, append=False)).reshape(-1, 2).T
    ends = np.minimum(ends + np.minimum(2 * (ends - starts) - 1, washout), len(is_gap))
    edges = np.zeros(len(is_gap) + 1, np.int32)
    np.add.at(edges, starts, 1)
    np.add.at(edges, ends, -1)
    return edges.cumsum()[:-1] > 0


def _compute_bounds(outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounds of predictions, and a mask of the rows at which a sensor is saturated."""
    bounds, is_censored = np.zeros((2, outputs.shape[1])), np.zeros(len(outputs), bool)
    for index, column in enumerate(outputs.T):
        margin = _BOUND_MARGIN * (np.nanmax(column) - np.nanmin(column))
        for side, sign in enumerate((-1, 1)):
            limit = sign * np.nanmax(sign * column)
            is_saturated = is_saturated_at_maximum(sign * column)
            bounds[side, index] = limit if is_saturated else limit + sign * margin
            is_censored |= is_saturated & (column == limit)
    return bounds, is_censored


def stack_lags(values: np.ndarray, rows: np.ndarray, lags: range) -> np.ndarray:
    """Return `values[rows - lag]` for each lag, side by side."""
    return values[np.maximum(np.subtract.outer(rows, lags), 0)].reshape(len(rows), -1)


def select_spaced_rows(rows: np.ndarray, count: int) -> np.ndarray:
    """Return at most `count` evenly spaced items of `rows`."""
    return rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int)]


def _estimate_delays(
    outputs: np.ndarray, controls: np.ndarray, rows: np.ndarray, max_delay: int
) -> tuple[int, ...]:
    """Return, for each control, the smallest lag at which it explains the outputs, or else 0.

    The outputs are regressed on their own past, and on the lags of the control and of its square.
    The lags enter from the oldest to the newest, so the factor R gives the F statistic of each.
    """
    if not controls.size or len(rows) < 5 * max_delay or not max_delay:
        return (0,) * controls.shape[1]
    rows = select_spaced_rows(rows, 4096)
    output_count = outputs.shape[1]
    order = int(np.clip(min(32, len(rows) // 10) // output_count, 1, min(8, max_delay)))
    past = np.hstack([stack_lags(outputs, rows, range(1, order + 1)), np.ones((len(rows), 1))])
    delays = []
    for control in controls.T:
        lags = stack_lags(control, rows, range(max_delay, -1, -1))
        powers = np.stack([lags, lags**2], 2).reshape(len(rows), -1)
        matrix = np.hstack([past, powers, outputs[rows]])
        gram = matrix.T @ matrix
        factor = scipy.linalg.cholesky(gram + 1e-10 * np.diag(np.diag(gram) + 1))
        squares = factor[past.shape[1] :, -output_count:] ** 2
        variances = squares[-output_count:].sum(0) / max(len(rows) - len(gram), 1)
        explained = squares[:-output_count].reshape(-1, 2, output_count).sum(1)[::-1]
        threshold = np.maximum(_MIN_DELAY_F_STATISTIC * variances, 0.01 * explained.max(0))
        delays.append(int((explained > threshold[None]).any(1).argmax()))
    return tuple(delays)
