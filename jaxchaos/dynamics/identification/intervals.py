"""Prediction intervals, calibrated on the quantiles of held-out multi-step errors."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxchaos.dynamics.identification.dataset import select_spaced_rows
from jaxchaos.dynamics.identification.regression import MAX_BATCHES, Regression

_LEVELS = (0.5, 0.8, 0.9, 0.95, 0.98)
_STEPS = np.array([1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 64, 90, 128, 180, 256])
_MAX_LIMIT_ROWS = 4096
_SHORT_STEP_COUNT = 32  # Every batch of starts runs this far, and one runs to the last step.
_POOLING_FRACTION = 0.15  # A quantile pools the steps within this fraction of its own.
_MIN_FORECAST_FRACTION = 0.25  # Of a batch, that must reach a step for its quantile to count.


def compute_error_quantiles(
    regression: Regression, readouts: Sequence[np.ndarray], first_errors: np.ndarray
) -> np.ndarray:
    """Return quantiles of the absolute error, with shape (1 + steps, levels, outputs).

    Row 0 is the limit for long horizons: the quantiles of the distance between unrelated rows.
    `first_errors` is the result of `regression.compute_errors` for batch 0.
    """
    batches = [np.abs(first_errors)]
    for index in range(1, MAX_BATCHES):
        step_count = int(_STEPS[-1]) if index == 1 else _SHORT_STEP_COUNT
        batches.append(np.abs(regression.compute_errors(readouts, step_count, index)))
    quantiles: list[np.ndarray] = []
    for step in _STEPS:
        width = int(_POOLING_FRACTION * step)
        windows = [x[:, step - 1 - width : step + width] for x in batches if step <= x.shape[1]]
        counts = sum(np.sum(~np.isnan(x).all(1), 0) for x in windows)
        if quantiles and np.min(counts) < _MIN_FORECAST_FRACTION * len(batches[0]):
            break
        errors = np.concatenate([x.reshape(-1, x.shape[2]) for x in windows])
        quantiles.append(np.nanquantile(errors, _LEVELS, 0))
    # Errors do not shrink with the horizon. This mean of two monotonic envelopes says so too.
    table = np.array(quantiles)
    table = (np.maximum.accumulate(table) + np.minimum.accumulate(table[::-1])[::-1]) / 2
    dataset = regression.dataset
    outputs = dataset.outputs[
        select_spaced_rows(np.flatnonzero(dataset.is_usable), _MAX_LIMIT_ROWS)
    ]
    distances = np.abs(outputs - np.random.default_rng(0).permutation(outputs))
    return np.concatenate([np.maximum(np.quantile(distances, _LEVELS, 0), table[-1])[None], table])


def compute_half_widths(quantiles: Any, step_count: int, level: float) -> Any:
    """Return the half-widths (step_count, outputs) from the result of `compute_error_quantiles`.

    Levels are interpolated on the scale of a normal distribution. Beyond the last calibrated step,
    the widths follow the power law of the last doubling of the horizon, up to their limit.
    """
    xp = quantiles.__array_namespace__()
    z_score, *z_scores = (-statistics.NormalDist().inv_cdf((1 - x) / 2) for x in (level, *_LEVELS))
    weights = np.array([np.interp(z_score, z_scores, x) for x in np.eye(len(_LEVELS))])
    weights *= z_score / np.clip(z_score, z_scores[0], z_scores[-1])
    limit, *rows = (quantiles * weights[None, :, None]).sum(1)
    table, knots = xp.stack(rows), _STEPS[: len(rows)]
    steps = np.arange(1, step_count + 1)
    widths = xp.stack([xp.interp(steps, knots, column) for column in table.T], 1)
    previous = max(len(knots) - 3, 0)
    growth = xp.log((table[-1] + 1e-30) / (table[previous] + 1e-30))
    doublings = np.log(np.maximum(steps / knots[-1], 1)) / np.log(
        max(knots[-1] / knots[previous], 2)
    )
    return xp.minimum(
        widths * xp.exp(xp.minimum(doublings[:, None] * growth[None], 60)), limit[None]
    )
