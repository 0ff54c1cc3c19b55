"""The choice between a linear ARX model of selected order and a reservoir model."""

from concurrent.futures import Executor
from typing import Any

import numpy as np

from jaxchaos.core.components.decorator import replace_unchecked
from jaxchaos.dynamics.identification.dataset import Dataset, compute_range
from jaxchaos.dynamics.identification.predictor import ReservoirPredictor, UnitSettings
from jaxchaos.dynamics.identification.regression import Regression
from jaxchaos.dynamics.identification.scoring import (
    MAX_VALIDATION_STEPS,
    compute_losses,
    compute_validation_error,
    is_significantly_better,
    select_horizon,
)
from jaxchaos.dynamics.identification.search import ReservoirSearch
from jaxchaos.dynamics.identification.trials import (
    MIN_GRAM_PENALTY,
    Selection,
    build_predictor,
    run_trial,
    select_penalty,
)
from jaxchaos.learning.normalization import FENCE_WIDTHS

_LINEAR_ORDERS = (1, 2, 4, 8, 16, 32)
_LINEAR_PENALTY = 1e-12
_MAX_LINEAR_FEATURES = 128
_MAX_OUTPUT_LAG_FEATURES = 16  # Beside a reservoir, which has a memory of its own.
_ROWS_PER_LINEAR_FEATURE = 8
_MAX_NOISE_FREE_ERROR = 1e-4  # Of one step.
_MAX_EXACT_ERROR = 1e-5  # A linear model with a lower error is limited only by rounding.


def select_model(
    dataset: Dataset, executor: Executor, weights: np.ndarray, fixed: dict[str, Any]
) -> tuple[Selection, np.ndarray]:
    """Return the selected model, and the errors of the linear model."""
    order, linear_errors = _select_linear_order(dataset, executor, fixed.get("memory"))
    predictor, groups = _build_linear_predictor(dataset, order), list[UnitSettings]()
    is_exact = compute_validation_error(linear_errors) < _MAX_EXACT_ERROR
    if weights.size and (not is_exact or fixed.keys() & {"units", "penalty"}):
        lags = fixed.get("memory") or _limit_output_lags(dataset, order)
        selection = ReservoirSearch(dataset, executor, weights, (lags, lags), fixed).run()
        selection = _refit_with_predicted_gaps(selection)
        selection = _refit_with_rotation(selection, fixed)
        if "penalty" in fixed or _is_better_than_linear(selection.trial.errors, linear_errors):
            return selection, linear_errors
        if "units" in fixed:  # The units remain, without a drive, so the state has the given size.
            groups = [UnitSettings(0.0, 1.0, 0.0, 1.0, 0.0)]
            predictor = build_predictor(dataset, weights, groups, order, order)
    if dataset.control_delays:  # A linear response is also valid for larger inputs than the data's.
        predictor = replace_unchecked(predictor, bounds=_compute_wide_bounds(dataset))
    regression = Regression(predictor, dataset, executor)
    penalty = fixed.get("penalty", _LINEAR_PENALTY)
    trial = run_trial(regression, penalty, MAX_VALIDATION_STEPS)
    return Selection(regression, trial, groups), trial.errors


def _build_linear_predictor(dataset: Dataset, order: int) -> ReservoirPredictor:
    signal_count = dataset.outputs.shape[1] + dataset.controls.shape[1]
    return build_predictor(dataset, np.zeros((1 + signal_count, 0)), (), order, order)


def _limit_output_lags(dataset: Dataset, order: int) -> int:
    """Return the output lags of a reservoir's readout, given the order of the linear model."""
    return min(order, max(_MAX_OUTPUT_LAG_FEATURES // dataset.outputs.shape[1], 1))


def _select_linear_order(
    dataset: Dataset, executor: Executor, memory: int | None
) -> tuple[int, np.ndarray]:
    """Return the lowest ARX order that no other beats significantly, and its errors."""
    output_count, control_count = dataset.outputs.shape[1], dataset.controls.shape[1]
    max_features = min(_MAX_LINEAR_FEATURES, dataset.is_target.sum() // _ROWS_PER_LINEAR_FEATURE)
    max_order = max(min(max_features // (output_count + control_count), dataset.washout), 1)
    orders = [memory] if memory else [order for order in _LINEAR_ORDERS if order <= max_order]
    predictor = _build_linear_predictor(dataset, orders[-1])
    regression = Regression(predictor, dataset, executor)
    # The smallest order that includes each feature. The lags before a delay belong to all orders.
    control_lags = np.arange(predictor.control_lags) - max(dataset.control_delays, default=0)
    output_lags = np.arange(orders[-1]).repeat(output_count)
    min_orders = np.concatenate([output_lags, control_lags.repeat(control_count), [0]]) + 1
    all_errors = [
        run_trial(
            regression, _LINEAR_PENALTY, MAX_VALIDATION_STEPS, np.flatnonzero(min_orders <= order)
        ).errors
        for order in orders
    ]
    horizon = max(map(select_horizon, all_errors))
    losses = [compute_losses(errors[:, :horizon]) for errors in all_errors]
    best_losses = min(losses, key=np.mean)
    index = [is_significantly_better(best_losses, x) for x in losses].index(False)
    return orders[index], all_errors[index]


def _is_better_than_linear(errors: np.ndarray, linear_errors: np.ndarray) -> bool:
    horizon = select_horizon(errors)
    errors, linear_errors = errors[:, :horizon], linear_errors[:, :horizon]
    error, linear_error = map(compute_validation_error, (errors, linear_errors))
    losses, linear_losses = map(compute_losses, (errors, linear_errors))
    return error < linear_error and is_significantly_better(losses, linear_losses)


def _compute_wide_bounds(dataset: Dataset) -> np.ndarray:
    """Return bounds with `FENCE_WIDTHS` times the margin, which is 0 for a saturated sensor."""
    limits = compute_range(dataset.outputs)
    return limits + FENCE_WIDTHS * (dataset.bounds - limits)


def _refit_with_predicted_gaps(selection: Selection) -> Selection:
    """Fill the gaps with the model's predictions instead of interpolation, if that is better."""
    regression, trial, groups = selection
    if regression.dataset.outputs is regression.dataset.filled_outputs:
        return selection
    predictor = regression.fit_predictor(trial.penalty)
    refitted = Regression(predictor, regression.dataset, regression.executor, regression.prefilter)
    new_trial = run_trial(refitted, trial.penalty, MAX_VALIDATION_STEPS)
    horizon = select_horizon(trial.errors)
    loss, new_loss = (compute_losses(x.errors[:, :horizon]).mean() for x in (trial, new_trial))
    return Selection(refitted, new_trial, groups) if new_loss < loss else selection


def _refit_with_rotation(selection: Selection, fixed: dict[str, Any]) -> Selection:
    """With float64 states and nearly noise-free data, use penalties that a Gram matrix loses."""
    regression, trial, groups = selection
    is_noise_free = compute_validation_error(trial.errors[:, :1]) < _MAX_NOISE_FREE_ERROR
    is_needed = trial.penalty < MIN_GRAM_PENALTY if "penalty" in fixed else is_noise_free
    if not is_needed or regression.predictor.bias.dtype != np.float64:
        return selection
    rotated = Regression(
        regression.predictor,
        regression.dataset,
        regression.executor,
        regression.prefilter,
        regression.compute_rotation(),
    )
    if "penalty" in fixed:
        return Selection(rotated, run_trial(rotated, trial.penalty, trial.errors.shape[1]), groups)
    horizon = select_horizon(trial.errors)
    penalty = select_penalty(rotated, min(trial.penalty, MIN_GRAM_PENALTY), horizon).penalty
    return Selection(rotated, run_trial(rotated, penalty, trial.errors.shape[1]), groups)
