"""Streaming ridge regression of a predictor's readout, and its multi-step errors on held-out rows.

JAX computes the states in chunks. Gram matrices are accumulated and factorised on the host, since
useful penalties are far below the resolution of float32.
"""

import collections
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple

import jax
import numpy as np

from jaxchaos.core.components.decorator import replace_unchecked
from jaxchaos.dynamics.identification.dataset import FOLD_COUNT, WARM_UP_ROWS, Dataset
from jaxchaos.dynamics.identification.predictor import (
    ReservoirPredictor,
    filter_in_chunks,
    simulate_batch,
)
from jaxchaos.learning.ridge import solve_ridge_in_float64

BATCH_SIZE = 128  # The forecasts of one batch, which are divided between the folds.
MAX_BATCHES = 4  # Batch 0 selects the settings, and the others only calibrate the interval.

_BLOCK_ROWS = 3072  # The rows of one matrix product.
_STEPS_PER_CALL = 16


class Fold(NamedTuple):
    gram: np.ndarray  # Of the regression rows, whose leading columns are the targets.
    start_rows: np.ndarray  # (MAX_BATCHES, starts), from which forecasts start.
    end_rows: np.ndarray  # For each start, the first row that its forecast cannot be scored on.
    start_states: np.ndarray  # (MAX_BATCHES, starts, state_size)


class Regression:
    """The blocked cross-validation of one predictor's readout.

    Args:
        predictor: The predictor. If its readout is not zero, its predictions fill the gaps.
        dataset: The data.
        executor: Runs matrix products and factorisations in parallel.
        prefilter: The regression is on sums of this many consecutive rows.
        rotation: An orthogonal matrix that is applied to the features before their products are
            summed, which changes only the rounding errors. See `compute_rotation`.
    """

    def __init__(
        self,
        predictor: ReservoirPredictor,
        dataset: Dataset,
        executor: Executor,
        prefilter: int = 1,
        rotation: np.ndarray | None = None,
    ) -> None:
        self.outputs = dataset.outputs if predictor.readout.any() else dataset.filled_outputs
        self.predictor = jax.device_put(predictor)
        self.dataset, self.executor, self.prefilter = dataset, executor, prefilter
        self.rotation = rotation
        first, count = dataset.first_validated_fold, len(dataset.folds)
        starts = [_select_starts(dataset, x, BATCH_SIZE // (count - first)) for x in dataset.folds]
        grams, states = self._accumulate(dataset.folds, [rows for rows, _ in starts])
        self.folds = [Fold(grams[i], *starts[i], states[i]) for i in range(first, count)]
        self.gram = sum(grams[1:], grams[0])

    def iterate_states(self, segment: range) -> Iterator[tuple[int, np.ndarray]]:
        """Yield chunks of the states in `segment`, each with the index of its first row."""
        row = segment.start - min(WARM_UP_ROWS, self.dataset.ages[segment.start])
        rows = slice(row, segment.stop)
        signals = self.outputs[rows], self.dataset.controls[rows], self.dataset.ages[rows] == 0
        for states in filter_in_chunks(self.predictor, *signals):
            skipped = max(segment.start - row, 0)
            if skipped < len(states):
                yield row + skipped, states[skipped:]
            row += len(states)

    def _accumulate(
        self, groups: Sequence[Sequence[range]], recorded_rows: Sequence[np.ndarray]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return each group's Gram matrix, and the states at its `recorded_rows`."""
        size, dtype = self.predictor.state_size, self.predictor.bias.dtype
        grams: dict[int, np.ndarray] = {}
        recorded_states = [np.zeros((*rows.shape, size), dtype) for rows in recorded_rows]
        pending: collections.deque[tuple[int, Future]] = collections.deque()

        def collect_product() -> None:
            index, future = pending.popleft()
            grams[index] = grams[index] + future.result() if index in grams else future.result()

        for index, (segments, rows) in enumerate(zip(groups, recorded_rows, strict=True)):
            for first_row, states in self._iterate_blocks(segments):
                is_inside = (rows >= first_row) & (rows < first_row + len(states))
                recorded_states[index][is_inside] = states[rows[is_inside] - first_row]
                pending.append((index, self.executor.submit(self._multiply, first_row, states)))
                if len(pending) > FOLD_COUNT:
                    collect_product()
        while pending:
            collect_product()
        return list(grams.values()), recorded_states

    def _iterate_blocks(self, segments: Sequence[range]) -> Iterator[tuple[int, np.ndarray]]:
        for segment in segments:
            chunks, first_row = [], segment.start
            for row, states in self.iterate_states(segment):
                chunks.append(states)
                end = row + len(states)
                if end - first_row >= _BLOCK_ROWS or end == segment.stop:
                    yield first_row, np.concatenate(chunks)
                    chunks, first_row = [], end

    def _multiply(self, first_row: int, states: np.ndarray) -> np.ndarray:
        """Return the Gram matrix of a block of consecutive states."""
        rows = self.predictor.compute_regression_rows(states)
        rows[~self.dataset.is_target[first_row : first_row + len(rows)]] = 0
        if self.prefilter > 1:
            sums = rows.cumsum(0)
            rows[: self.prefilter] = sums[: self.prefilter]
            rows[self.prefilter :] = sums[self.prefilter :] - sums[: -self.prefilter]
        if self.rotation is not None:
            count = self.predictor.output_count
            rows[:, count:] = rows[:, count:] @ self.rotation
        return rows.T @ rows

    def compute_rotation(self) -> np.ndarray:
        """Return the principal axes of the features, for a second, more accurate `Regression`.

        A Gram matrix loses the directions whose variance is below 1e-16 of the largest. On these
        axes, each of them has a column of its own.
        """
        count = self.predictor.output_count
        return np.linalg.eigh(self.gram[count:, count:])[1]

    def _solve(self, gram: np.ndarray, penalty: float, columns: np.ndarray | None) -> np.ndarray:
        """Return the readout for a `penalty` per row. It is zero outside the features `columns`."""
        count = self.predictor.output_count
        xtx, xty, row_weight = gram[count:, count:], gram[:count, count:], gram[-1, -1]
        if self.rotation is not None:
            row_weight = self.rotation[-1] @ xtx @ self.rotation[-1]
            return solve_ridge_in_float64(xtx, xty, penalty * row_weight) @ self.rotation.T
        if columns is None:
            return solve_ridge_in_float64(xtx, xty, penalty * row_weight)
        readout = np.zeros_like(xty)
        readout[:, columns] = solve_ridge_in_float64(
            xtx[np.ix_(columns, columns)], xty[:, columns], penalty * row_weight
        )
        return readout

    def solve_folds(self, penalty: float, columns: np.ndarray | None = None) -> list[np.ndarray]:
        """Return, for each fold, the readout that is fitted to the other folds."""
        return list(
            self.executor.map(
                lambda x: self._solve(self.gram - x.gram, penalty, columns), self.folds
            )
        )

    def fit_predictor(self, penalty: float) -> ReservoirPredictor:
        """Return the predictor whose readout is fitted to all folds."""
        readout = self._solve(self.gram, penalty, None).astype(self.predictor.bias.dtype)
        return replace_unchecked(self.predictor, readout=jax.device_put(readout))

    def compute_errors(
        self, readouts: Sequence[np.ndarray], step_count: int, batch: int = 0
    ) -> np.ndarray:
        """Return the errors of the forecasts from one batch of starts in each fold.

        The shape is (starts, step_count, outputs). An error is NaN in a gap, and after the end of
        its trajectory or segment.
        """
        dataset, dtype, errors = self.dataset, self.predictor.bias.dtype, []
        call_count = -(-step_count // _STEPS_PER_CALL)
        offsets = 1 + np.arange(call_count * _STEPS_PER_CALL)
        for fold, readout in zip(self.folds, readouts, strict=True):
            rows = np.add.outer(fold.start_rows[batch], offsets)
            is_beyond = rows >= fold.end_rows[batch][:, None]
            rows = np.minimum(rows, len(dataset.ages) - 1)
            states, readout, forecasts = fold.start_states[batch], readout.astype(dtype), []
            for controls in np.split(dataset.controls[rows].astype(dtype), call_count, 1):
                states, outputs = simulate_batch(self.predictor, readout, states, controls)
                forecasts.append(outputs)
            measured = np.where(is_beyond[..., None], np.nan, dataset.outputs[rows])
            errors.append(np.concatenate(forecasts, 1) - measured)
        return np.concatenate(errors)[:, :step_count]


def _select_starts(
    dataset: Dataset, segments: Sequence[range], start_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `Fold.start_rows`, evenly spaced over `segments`, and `Fold.end_rows`."""
    starts, ends = [], []
    for segment in segments:
        rows = np.arange(segment.start, segment.stop)
        boundaries = np.append(rows[dataset.ages[rows] == 0], segment.stop)
        starts.append(rows[dataset.is_usable[rows]])
        ends.append(boundaries[np.searchsorted(boundaries, starts[-1], "right")])
    start_rows, end_rows = np.concatenate(starts), np.concatenate(ends)
    remaining = end_rows - start_rows
    # A start near the end of its trajectory would be scored only on the first, smallest errors.
    candidates = np.flatnonzero(remaining >= min(64, np.median(remaining) / 2))
    count = MAX_BATCHES * start_count
    indices = candidates[np.arange(count) * len(candidates) // count].reshape(-1, MAX_BATCHES).T
    return start_rows[indices], end_rows[indices]
