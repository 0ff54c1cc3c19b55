"""From the arguments of `fit_model` to a dataset: checks, outlier removal and standardisation."""

from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from jaxchaos.dynamics.identification.dataset import (
    MIN_ROWS,
    MIN_USABLE_ROWS,
    Dataset,
    compute_aligned_controls,
    interpolate_gaps,
    make_dataset,
)
from jaxchaos.dynamics.identification.feedback import is_function_of_outputs
from jaxchaos.dynamics.identification.outliers import find_spikes, remove_extreme_values
from jaxchaos.dynamics.identification.predictor import UnitSettings
from jaxchaos.dynamics.identification.regression import Regression
from jaxchaos.dynamics.identification.search import SEARCH_UNITS
from jaxchaos.dynamics.identification.tables import read_table
from jaxchaos.dynamics.identification.trials import build_predictor
from jaxchaos.learning.normalization import Standardizer

_PILOT_SETTINGS, _PILOT_LAGS, _PILOT_PENALTY = UnitSettings(0.3, 1.0, 1.5, 1.0, 2.0), 4, 1e-6
_MIN_PREDICTED_FRACTION, _MIN_PREDICTED_COUNT, _HEIGHT_MARGIN = 0.25, 2, 1.5


class Log(NamedTuple):
    """Concatenated trajectories in the user's units, with NaN in gaps."""

    outputs: np.ndarray
    inputs: np.ndarray
    ages: np.ndarray  # The index of each row in its trajectory.
    output_names: tuple[str, ...]
    input_names: tuple[str, ...]
    feedthrough: bool

    def standardize(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the standardised outputs and inputs."""
        outputs, inputs = (
            Standardizer.from_host_rows(x).standardize_rows(x) for x in (self.outputs, self.inputs)
        )
        return outputs, inputs

    def make_dataset(self, memory: int | None) -> Dataset:
        outputs, inputs = self.standardize()
        controls = compute_aligned_controls(inputs, self.ages, self.feedthrough)
        return make_dataset(outputs, controls, self.ages, memory)


def read_log(outputs: Any, inputs: Any, feedthrough: bool) -> Log:
    """Convert and check the data of `fit_model`, and replace extreme values with NaN."""
    output_table = read_table("outputs", outputs, "y")
    lengths = [len(x) for x in output_table.trajectories]
    input_values, input_names = np.zeros((sum(lengths), 0)), tuple[str, ...]()
    if inputs is not None:
        trajectories, input_names = read_table("inputs", inputs, "u")
        _check_lengths(lengths, [len(x) for x in trajectories])
        input_values = np.concatenate(trajectories)
    if sum(lengths) < MIN_ROWS:
        raise ValueError(
            f"outputs has too few rows: {sum(lengths)}, and a fit needs at least {MIN_ROWS}"
        )
    ages = np.concatenate([np.arange(length) for length in lengths])
    output_values = np.concatenate(output_table.trajectories)
    log = Log(output_values, input_values, ages, output_table.names, input_names, feedthrough)
    for argument, values, names in (
        ("outputs", log.outputs, log.output_names),
        ("inputs", log.inputs, log.input_names),
    ):
        for name, column in zip(names, values.T, strict=True):
            _check_column(f"column {name!r} of {argument}", column)
    remove_extreme_values(log.outputs, log.inputs)
    if input_names:
        _check_excitation(log)
    return log


def _check_lengths(output_lengths: list[int], input_lengths: list[int]) -> None:
    if len(output_lengths) != len(input_lengths):
        raise ValueError(
            f"outputs has {len(output_lengths)} trajectories, but inputs has {len(input_lengths)}"
        )
    for index, (expected, actual) in enumerate(zip(output_lengths, input_lengths, strict=True)):
        if expected != actual:
            suffix = f"[{index}]" * (len(output_lengths) > 1)
            raise ValueError(
                f"outputs{suffix} has {expected:,} rows, but inputs{suffix} has {actual:,}: they "
                "must have the same length"
            )


def _check_column(label: str, column: np.ndarray) -> None:
    if np.isnan(column).all():
        raise ValueError(f"{label} has no values: all of its rows are NaN")
    low, high = np.nanmin(column), np.nanmax(column)
    if high - low <= 4 * np.spacing(abs(high)):
        raise ValueError(f"{label} is constant at {high:g}, so it cannot be modelled: remove it")
    is_gap = np.isnan(column)
    if np.count_nonzero(~is_gap[1:] & ~is_gap[:-1]) < MIN_USABLE_ROWS:
        raise ValueError(
            f"{label} has gaps in {is_gap.mean():.0%} of its rows, which leaves too few usable "
            "rows: remove it, or resample all columns at its rate"
        )


def _check_excitation(log: Log) -> None:
    outputs, inputs = log.standardize()
    for name, signal in zip(log.input_names, inputs.T, strict=True):
        if is_function_of_outputs(signal, outputs, log.ages, log.feedthrough):
            raise ValueError(
                f"column {name!r} of inputs is only a function of the outputs, as in a closed-loop "
                "log without excitation, so its effect cannot be identified: add an independent "
                "signal to it while logging, or omit it to model the closed loop"
                + ". If it acts on its own row, pass feedthrough=True"
                * (not log.feedthrough)
            )


def remove_spikes(log: Log, dataset: Dataset, weights: np.ndarray, executor: Executor) -> bool:
    """Replace the isolated outliers of `log.outputs` with NaN, and return whether it had any.

    A spike is an outlier unless a pilot model predicts it, as it does the bursts of a map or the
    response to an impulse. If it predicts many spikes of a column, they belong to the dynamics, and
    only much higher ones are outliers.
    """
    spikes = [find_spikes(column) for column in interpolate_gaps(dataset.outputs).T]
    rows, heights = (np.concatenate(x) for x in zip(*spikes, strict=True))
    if not len(rows):
        return False
    columns = np.repeat(np.arange(len(spikes)), [len(x) for x, _ in spikes])
    residuals = _compute_residuals(dataset, weights, executor, rows, columns)
    is_outlier = (np.abs(residuals) > heights / 2) | ~dataset.is_usable[rows]
    is_outlier[1:] |= is_outlier[:-1] & (np.diff(rows) == 1)  # An outlier predicts its repetition.
    for index in range(len(spikes)):
        is_inside = columns == index
        is_predicted = is_inside & ~is_outlier
        if is_predicted.sum() > max(
            _MIN_PREDICTED_FRACTION * is_inside.sum(), _MIN_PREDICTED_COUNT
        ):
            is_outlier &= ~is_inside | (heights > _HEIGHT_MARGIN * heights[is_predicted].max())
    cleaned = log.outputs.copy()
    cleaned[rows[is_outlier], columns[is_outlier]] = np.nan
    for name, column in zip(log.output_names, cleaned.T, strict=True):
        _check_column(f"apart from outliers, column {name!r} of outputs", column)
    log.outputs[:] = cleaned
    return bool(is_outlier.any())


def _compute_residuals(
    dataset: Dataset, weights: np.ndarray, executor: Executor, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return a pilot model's held-out one-step errors at `dataset.outputs[rows, columns]`."""
    lags, subset = (_PILOT_LAGS, _PILOT_LAGS), dataset.select_subset()
    predictor = build_predictor(dataset, weights[:, :SEARCH_UNITS], [_PILOT_SETTINGS], *lags)
    regression = Regression(predictor, subset, executor)
    readouts = np.array(regression.solve_folds(_PILOT_PENALTY))
    fold_indices = np.zeros(len(rows), int)
    for index, segments in enumerate(subset.folds):
        for segment in segments:
            fold_indices[(rows >= segment.start) & (rows < segment.stop)] = index
    residuals, order = np.zeros(len(rows)), np.argsort(rows)
    sorted_rows = rows[order]
    for first_row, states in regression.iterate_states(range(len(dataset.ages))):
        indices = order[slice(*np.searchsorted(sorted_rows, [first_row, first_row + len(states)]))]
        table = predictor.compute_regression_rows(states[rows[indices] - first_row])
        changes, features = np.split(table, [predictor.output_count], 1)
        predictions = (features * readouts[fold_indices[indices], columns[indices]]).sum(1)
        residuals[indices] = changes[np.arange(len(indices)), columns[indices]] - predictions
    return residuals
