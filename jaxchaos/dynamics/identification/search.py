"""The search for a reservoir's settings, by multi-step error on held-out rows."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from jaxchaos.dynamics.identification.dataset import WARM_UP_ROWS, Dataset
from jaxchaos.dynamics.identification.predictor import UnitSettings
from jaxchaos.dynamics.identification.regression import Regression
from jaxchaos.dynamics.identification.scoring import (
    ERROR_FRACTION,
    MAX_VALIDATION_STEPS,
    compute_losses,
    is_significantly_better,
    is_tied,
    select_horizon,
)
from jaxchaos.dynamics.identification.trials import (
    Selection,
    build_predictor,
    run_trial,
    select_penalty,
)

SEARCH_UNITS = 256

# A step of the search is additive for `gain`, and multiplicative for the other settings.
_LOWER_LIMITS = UnitSettings(0.0, 0.04, 0.015, 1 / 8, 0.3)
_UPPER_LIMITS = UnitSettings(1.2, 1.0, 3.0, 4.0, 3.0)
_STEP_SIZE = 0.14  # The standard deviation of a step, as a fraction of the range.
_ROUND_COUNT = 4
_PARENT_RANKS = (0, 1, 0, 2, 0)  # Each round perturbs the candidates that have these ranks.
_PREFILTERS = (4, 12)
_GROUP_COUNT = 4
_DRIVEN_ERROR_FRACTION = 0.4
_MIN_TIME_CONSTANTS = 16  # Of the reservoir, in a short trajectory.
_MIN_INPUT_SCALE = 0.01
# The first candidates. They cover maps, and flows from tens to hundreds of samples per period.
_INITIAL_CANDIDATES = (
    UnitSettings(0.7, 0.3, 0.5, 1.0, 1.5),
    UnitSettings(0.0, 1.0, 1.0, 1.0, 1.5),
    UnitSettings(0.3, 0.7, 0.2, 0.3, 0.7),
    UnitSettings(0.7, 1.0, 0.03, 0.4, 1.0),
    UnitSettings(0.9, 0.15, 0.2, 1.0, 1.0),
    UnitSettings(0.6, 0.08, 1.0, 0.3, 2.0),
    UnitSettings(0.7, 0.2, 2.0, 1.0, 2.5),
    UnitSettings(0.9, 0.6, 0.5, 2.0, 1.0),
)


class Candidate(NamedTuple):
    settings: UnitSettings
    prefilter: int
    penalty: float
    losses: np.ndarray  # Of each forecast.


class ReservoirSearch(NamedTuple):
    """A local random search on small reservoirs, whose best settings then form a large one.

    Attributes:
        dataset: The data.
        executor: Runs the linear algebra.
        weights: The result of `sample_weights`, with the units of the final reservoir.
        lags: The output lags and the input lags of the readout.
        fixed: The settings that the user gave. Those of `UnitSettings` are tuples.
    """

    dataset: Dataset
    executor: Executor
    weights: np.ndarray
    lags: tuple[int, int]
    fixed: dict[str, Any]

    def run(self) -> Selection:
        """Return the selected reservoir, with errors over `MAX_VALIDATION_STEPS` on all rows."""
        if not self.fixed.keys() >= set(UnitSettings._fields):
            selection, horizon = self._replace(
                dataset=self.dataset.select_subset()
            )._select_groups()
            if selection.regression.dataset is not self.dataset:
                prefilter, penalty = selection.regression.prefilter, selection.trial.penalty
                selection = self._validate(selection.groups, prefilter, penalty, horizon)
            regression, trial, groups = selection
        else:
            groups = self._apply_fixed(_INITIAL_CANDIDATES[:1])
            regression = self._make_regression(self.weights, groups, self.fixed.get("prefilter", 1))
            if "penalty" in self.fixed:
                trial = run_trial(regression, self.fixed["penalty"], MAX_VALIDATION_STEPS)
            else:
                trial = select_penalty(regression, *self._scan_penalties(regression))
        if trial.errors.shape[1] < MAX_VALIDATION_STEPS:
            errors = regression.compute_errors(trial.readouts, MAX_VALIDATION_STEPS)
            trial = trial._replace(errors=errors)
        return Selection(regression, trial, groups)

    def _select_groups(self) -> tuple[Selection, int]:
        """Return the better of the best candidate and a mixture of the best, and the horizon."""
        ranking, horizon = self._rank_candidates()
        best, smoothest = ranking[0], self._reduce_input_scale(ranking[0], horizon)
        factor = smoothest.settings.input_scale / best.settings.input_scale
        top = [
            x.settings._replace(input_scale=factor * x.settings.input_scale)
            for x in ranking
            if x.prefilter == best.prefilter
        ]
        selections = [
            self._validate(self._apply_fixed(groups), best.prefilter, smoothest.penalty, horizon)
            for groups in (top[:_GROUP_COUNT], top[:1])
        ]
        return min(selections, key=lambda x: x.trial.loss), horizon

    def _validate(
        self, groups: Sequence[UnitSettings], prefilter: int, penalty: float, horizon: int
    ) -> Selection:
        """Return the selection for `groups`, after a search that starts at `penalty`."""
        regression = self._make_regression(self.weights, groups, prefilter)
        if "penalty" in self.fixed:
            return Selection(regression, run_trial(regression, penalty, horizon), groups)
        return Selection(regression, select_penalty(regression, penalty, horizon), groups)

    def _apply_fixed(self, groups: Sequence[UnitSettings]) -> list[UnitSettings]:
        """Return `groups` with the user's settings, repeated to their number of values."""
        fixed = {name: self.fixed[name] for name in UnitSettings._fields if name in self.fixed}
        count = max([1, *map(len, fixed.values())])
        return [
            groups[index % len(groups)]._replace(**{k: x[index % len(x)] for k, x in fixed.items()})
            for index in range(count if count > 1 else len(groups))
        ]

    def _make_regression(
        self, weights: np.ndarray, groups: Sequence[UnitSettings], prefilter: int
    ) -> Regression:
        predictor = build_predictor(self.dataset, weights, groups, *self.lags)
        return Regression(predictor, self.dataset, self.executor, prefilter)

    def _scan_penalties(self, regression: Regression) -> tuple[float, int]:
        """Return the best of a coarse grid of penalties, and the horizon that it can predict."""
        penalties = [self.fixed["penalty"]] if "penalty" in self.fixed else [1e-12, 1e-8, 1e-4]
        trials = [run_trial(regression, x, MAX_VALIDATION_STEPS) for x in penalties]
        # With inputs, a large error is more often a poor first candidate than a sign of chaos.
        fraction = _DRIVEN_ERROR_FRACTION if self.dataset.control_delays else ERROR_FRACTION
        horizon = max(select_horizon(trial.errors, fraction) for trial in trials)
        best = min(trials, key=lambda x: compute_losses(x.errors[:, :horizon]).mean())
        return best.penalty, horizon

    def _evaluate(
        self, settings: UnitSettings, prefilter: int, penalty: float, horizon: int
    ) -> Candidate:
        settings = _limit_memory(settings, self.dataset.typical_length)
        small_search = self._replace(weights=self.weights[:, :SEARCH_UNITS])
        groups = self._apply_fixed([settings])
        trial = small_search._validate(groups, prefilter, penalty, horizon).trial
        return Candidate(settings, prefilter, trial.penalty, compute_losses(trial.errors))

    def _reduce_input_scale(self, best: Candidate, horizon: int) -> Candidate:
        """Halve `input_scale` while the loss ties with the best: a smooth model extrapolates."""
        current = best
        while "input_scale" not in self.fixed and current.settings.input_scale > _MIN_INPUT_SCALE:
            settings = current.settings._replace(input_scale=current.settings.input_scale / 2)
            candidate = self._evaluate(settings, best.prefilter, current.penalty, horizon)
            if not is_tied(candidate.losses, best.losses):
                break
            current = candidate
        return current

    def _rank_candidates(self) -> tuple[list[Candidate], int]:
        """Return all evaluated candidates, best first, and the horizon of their losses."""
        prefilter = self.fixed.get("prefilter", 1)
        weights = self.weights[:, :SEARCH_UNITS]
        pilots = [
            self._scan_penalties(self._make_regression(weights, self._apply_fixed([x]), prefilter))
            for x in _INITIAL_CANDIDATES[:2]
        ]
        penalty, horizon = max(pilots, key=lambda x: x[1])
        ranking = _sort_by_loss(
            self._evaluate(settings, prefilter, penalty, horizon)
            for settings in _INITIAL_CANDIDATES
        )
        if "prefilter" not in self.fixed:
            filtered = [
                self._evaluate(x.settings, length, x.penalty, horizon)
                for x in ranking[:2]
                for length in _PREFILTERS
            ]
            filtered = [x for x in filtered if is_significantly_better(x.losses, ranking[0].losses)]
            ranking = _sort_by_loss(ranking + filtered)
        generator = np.random.default_rng(0)
        for _ in range(_ROUND_COUNT):
            parents = [ranking[rank] for rank in _PARENT_RANKS]
            children = [
                self._evaluate(
                    _sample_neighbor(x.settings, generator), x.prefilter, x.penalty, horizon
                )
                for x in parents
            ]
            ranking = _sort_by_loss(ranking + children)
        return ranking, horizon


def _limit_memory(settings: UnitSettings, trajectory_length: int) -> UnitSettings:
    """Return `settings` with a memory that is short relative to short trajectories.

    Otherwise the readout is fitted only to the reservoir's initial transient, and fails after it.
    """
    if trajectory_length >= WARM_UP_ROWS:
        return settings
    decay_rate = min(_MIN_TIME_CONSTANTS / trajectory_length, 1)
    leak_rate = max(settings.leak_rate, decay_rate)
    gain = min(settings.gain, 1 - decay_rate / leak_rate)
    return settings._replace(leak_rate=leak_rate, gain=gain)


def _sort_by_loss(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda x: x.losses.mean())


def _sample_neighbor(settings: UnitSettings, generator: np.random.Generator) -> UnitSettings:
    """Return `settings` after a normal step, in coordinates in which the search is uniform."""
    low, high, values = (np.array(x) for x in (_LOWER_LIMITS, _UPPER_LIMITS, settings))
    steps = _STEP_SIZE * generator.normal(size=len(values))
    values[0] += steps[0] * (high[0] - low[0])
    values[1:] *= (high[1:] / low[1:]) ** steps[1:]
    return UnitSettings(*(float(f"{x:.3g}") for x in np.clip(values, low, high)))
