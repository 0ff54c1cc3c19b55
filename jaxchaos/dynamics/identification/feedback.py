"""Detection of a closed-loop log without excitation, whose inputs only repeat the outputs."""

import numpy as np

from jaxchaos.dynamics.identification.dataset import select_spaced_rows, stack_lags

_MAX_LAG = 32
_MAX_REGRESSORS = 128
_MAX_RESIDUAL = 0.01  # Of a feedback law, relative to the deviation of the input.
_MIN_ADVANTAGE = 3  # Of the outputs over the input's own past, in explaining the input.
_MAX_SORTED_LAG = 8
_INDEX_ITERATIONS = 20
_MIN_CHANGE_COUNT = 20
_ROUNDING_ERROR = 1e-9


def is_function_of_outputs(
    signal: np.ndarray, outputs: np.ndarray, ages: np.ndarray, feedthrough: bool
) -> bool:
    """Return whether past outputs determine the input `signal`. All are standardised.

    The laws that it detects are linear with delays, integral action and saturation, or any static
    function of one such combination or of one output, such as a relay. A smooth open-loop input is
    also predictable from the outputs, but no better than from its own past.
    """
    first_lag = int(feedthrough)  # With feedthrough, the input may explain its own row of outputs.
    max_lag = min(_MAX_LAG, _MAX_REGRESSORS // outputs.shape[1], ages.max() // 4)
    max_lag = max(min(max_lag, len(ages) // (20 * outputs.shape[1])), 1)
    rows = select_spaced_rows(np.flatnonzero(ages > max_lag), 4096)
    if not len(rows):
        return False
    past_outputs = stack_lags(outputs, rows, range(first_lag, max_lag + 1))
    past_inputs = stack_lags(signal, rows, range(1, max_lag + 1))
    is_complete = ~np.isnan(past_outputs.sum(1) + past_inputs.sum(1) + signal[rows])
    target, past_outputs, past_inputs = (
        x[is_complete] for x in (signal[rows], past_outputs, past_inputs)
    )
    min_rows = 4 * (past_outputs.shape[1] + 1)
    if len(target) < min_rows or np.ptp(target) == 0:
        return False

    is_inside = (target > target.min()) & (target < target.max())
    selected = is_inside if is_inside.sum() >= min_rows else np.ones(len(target), bool)
    linear_residual = _compute_linear_residual(past_outputs, target, selected)
    is_free = selected & (past_inputs[:, 0] > target.min()) & (past_inputs[:, 0] < target.max())
    # In velocity form, a law with integral action gives the change of the input.
    velocity_residual = _compute_linear_residual(past_outputs, target - past_inputs[:, 0], is_free)
    own_residual = _compute_linear_residual(past_inputs, target, selected)
    residual = min(linear_residual, velocity_residual if is_free.sum() >= min_rows else np.inf)
    if residual < _MAX_RESIDUAL and _MIN_ADVANTAGE * residual + _ROUNDING_ERROR < own_residual:
        return True

    # The response to a few steps or to a square wave also separates the levels of that input.
    changes = np.abs(target - past_inputs[:, 0])
    if np.count_nonzero(changes) < _MIN_CHANGE_COUNT:
        return False
    indices = list(past_outputs.T[: _MAX_SORTED_LAG * outputs.shape[1]])
    if selected is is_inside:
        indices.append(_fit_single_index(past_outputs, target, selected))
    residual = min(_compute_sorted_residual(index, target) for index in indices)
    own_residual = min(own_residual, changes.mean())
    return bool(
        residual < _MAX_RESIDUAL and _MIN_ADVANTAGE * residual + _ROUNDING_ERROR < own_residual
    )


def _compute_linear_residual(
    regressors: np.ndarray, target: np.ndarray, selected: np.ndarray
) -> float:
    """Return the standard deviation of the least-squares residuals of the `selected` rows."""
    matrix = np.hstack([regressors, np.ones((len(target), 1))])[selected]
    residuals = matrix @ np.linalg.lstsq(matrix, target[selected])[0] - target[selected]
    return np.sqrt(np.sum(residuals**2) / max(len(matrix) - matrix.shape[1], 1))


def _fit_single_index(
    regressors: np.ndarray, target: np.ndarray, selected: np.ndarray
) -> np.ndarray:
    """Return the linear combination of `regressors` of which `target` is most nearly monotonic.

    It alternates a regression with sorting the predictions into the order of the target.
    """
    matrix = np.hstack([regressors, np.ones((len(target), 1))])
    pseudoinverse, values = np.linalg.pinv(matrix[selected]), target[selected]
    ranks = values.argsort().argsort()
    for _ in range(_INDEX_ITERATIONS):
        index = matrix @ (pseudoinverse @ values)
        values = np.sort(index[selected])[ranks]
    return index


def _compute_sorted_residual(index: np.ndarray, target: np.ndarray) -> float:
    """Return the mean error of interpolating `target` between its neighbours in `index`."""
    order = np.argsort(index)
    x, y = index[order], target[order]
    spans = x[2:] - x[:-2]
    fractions = np.divide(x[1:-1] - x[:-2], spans, out=np.zeros_like(spans), where=spans > 0)
    return np.abs(y[1:-1] - y[:-2] - fractions * (y[2:] - y[:-2])).mean()
