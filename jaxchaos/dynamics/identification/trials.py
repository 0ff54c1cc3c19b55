"""Building a candidate predictor, and validating its readout at one or more penalties."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxchaos.dynamics.identification.dataset import Dataset
from jaxchaos.dynamics.identification.predictor import ReservoirPredictor, UnitSettings
from jaxchaos.dynamics.identification.regression import Regression
from jaxchaos.dynamics.identification.scoring import compute_losses

MIN_GRAM_PENALTY = 1e-15  # Below this, the rounding errors of a Gram matrix exceed the penalty.

_MIN_ROTATED_PENALTY, _MAX_PENALTY = 1e-23, 1.0
_MIN_LOSS_DECREASE = 0.002  # Relative. The line search for the penalty stops on a plateau.
_PENALTY_FACTOR = 10**1.5
_MAX_SHORT_ROWS = 4096


class Trial(NamedTuple):
    """A readout's validation at one penalty."""

    penalty: float
    readouts: list[np.ndarray]  # For each fold.
    errors: np.ndarray
    loss: float


class Selection(NamedTuple):
    """A validated structure. `groups` has the settings of each equal part of the reservoir."""

    regression: Regression
    trial: Trial
    groups: Sequence[UnitSettings]


def build_predictor(
    dataset: Dataset,
    weights: np.ndarray,
    groups: Sequence[UnitSettings],
    output_lags: int,
    input_lags: int,
) -> ReservoirPredictor:
    """Create a predictor whose units are divided equally between the settings in `groups`."""
    units, delays = weights.shape[1], dataset.control_delays
    table = np.array(groups, float).reshape(-1, len(UnitSettings._fields))
    settings = UnitSettings(*table[np.arange(units) * len(table) // max(units, 1)].T)
    control_lags = input_lags + max(delays) if delays else 1
    return ReservoirPredictor.build(
        weights, settings, dataset.bounds, output_lags, control_lags, delays
    )


def run_trial(
    regression: Regression, penalty: float, step_count: int, columns: np.ndarray | None = None
) -> Trial:
    readouts = regression.solve_folds(penalty, columns)
    errors = regression.compute_errors(readouts, step_count)
    return Trial(penalty, readouts, errors, compute_losses(errors).mean())


def select_penalty(regression: Regression, initial_penalty: float, step_count: int) -> Trial:
    """Return the best trial of a line search in both directions from `initial_penalty`."""
    min_penalty = MIN_GRAM_PENALTY if regression.rotation is None else _MIN_ROTATED_PENALTY
    best = run_trial(regression, initial_penalty, step_count)
    # On short data the loss has a narrow minimum between overfitting and too much shrinkage.
    is_short = len(regression.dataset.ages) < _MAX_SHORT_ROWS
    step = _PENALTY_FACTOR**0.5 if is_short else _PENALTY_FACTOR
    for factor in (1 / step, step):
        while min_penalty <= (penalty := float(f"{best.penalty * factor:.0e}")) <= _MAX_PENALTY:
            trial = run_trial(regression, penalty, step_count)
            if not trial.loss < (1 - _MIN_LOSS_DECREASE) * best.loss:
                break
            best = trial
        if best.penalty != initial_penalty:
            break
    return best
