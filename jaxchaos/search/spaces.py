"""The search space of `tune`, and the calls to Optuna other than `Study.ask`."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from jaxchaos.core.interfaces import Task
from jaxchaos.core.optional_imports import import_optional
from jaxchaos.sweeps.arguments import read_table, register_label
from jaxchaos.sweeps.tables import ABSENT


class SearchSpace:
    """The validated `space` argument of `tune`.

    Attributes:
        choices: For each categorical field, its values by label. Optuna receives only the labels.
        distributions_by_agent: For each agent's name, or None for a single agent, the
            distributions of the fields that the agent can have.
    """

    def __init__(self, space: Mapping[str, Any], agent: Any, env: Task) -> None:
        types = _import_optuna().distributions
        if not isinstance(space, Mapping) or not space:
            raise TypeError(f"space must be a dict from fields to distributions, not {space!r}")
        self.choices: dict[str, dict[Any, Any]] = {}
        distributions, grid = {}, dict[str, Any]()
        for name, domain in space.items():
            if isinstance(domain, types.FloatDistribution | types.IntDistribution):
                distributions[name], grid[name] = domain, [domain.low]
                continue
            if isinstance(domain, types.CategoricalDistribution):
                domain = list(domain.choices)
            if not isinstance(domain, list | Mapping) or not domain:
                raise TypeError(
                    f"space[{name!r}] must be a list of choices, or a distribution such as "
                    f"optuna.distributions.FloatDistribution(0.5, 2), not {domain!r}"
                )
            self.choices[name] = grid[name] = _assign_labels(domain)
            distributions[name] = types.CategoricalDistribution(list(grid[name]))

        # A table of representative configurations shows which fields exist. Only a choice that
        # encloses other fields affects that, so one value of each other choice is enough.
        for name in self.choices:
            if not any(other.startswith(f"{name}.") for other in space):
                grid[name] = dict([next(iter(grid[name].items()))])
        self._table = table = read_table(agent, env, grid)[0]
        names = table.get_column(table.axes[0]) if table.agent is None else [None] * len(table)
        self.distributions_by_agent: dict[Any, dict[str, Any]] = {name: {} for name in names}
        for axis in (axis for axis in table.axes if axis.name in space):
            for agent_name, base_value in zip(names, table.get_base_values(axis.path), strict=True):
                if base_value is not ABSENT:
                    self.distributions_by_agent[agent_name][axis.name] = distributions[axis.name]

    def get_labels(self, agent_name: Any, params: dict[str, Any]) -> dict[str, Any]:
        """Return a trial's `params` without the fields that do not exist in that configuration."""
        labels = params if agent_name is None else {"agent": agent_name, **params}
        return self._table.filter_applicable_labels(labels)

    def to_point(self, labels: dict[str, Any]) -> dict[str, Any]:
        """Replace the labels of categorical fields with their values."""
        return {
            name: self.choices[name][label] if name in self.choices else label
            for name, label in labels.items()
        }


def create_study(sampler: Any, minimize: bool) -> Any:
    """Create a study with a copy of `sampler`, or with a seeded TPE sampler.

    Given the same scores, a seeded sampler proposes the same points, which is how a search resumes.
    """
    optuna = _import_optuna()
    if not isinstance(sampler, optuna.samplers.BaseSampler | None):
        raise TypeError(f"sampler must be an instance of an Optuna sampler, not {sampler!r}")
    # The constant liar strategy keeps the points of one batch from clustering.
    default_sampler = optuna.samplers.TPESampler(seed=0, multivariate=True, constant_liar=True)
    return optuna.create_study(
        sampler=copy.deepcopy(sampler) or default_sampler,
        direction="minimize" if minimize else "maximize",
    )


@contextlib.contextmanager
def filter_optuna_output() -> Iterator[None]:
    """Suppress Optuna's INFO log messages and its warnings about experimental features."""
    optuna = _import_optuna()
    original_verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(original_verbosity, optuna.logging.WARNING))
    try:
        with warnings.catch_warnings(
            action="ignore", category=optuna.exceptions.ExperimentalWarning
        ):
            yield
    finally:
        optuna.logging.set_verbosity(original_verbosity)


def report_trial(study: Any, trial: Any, value: float) -> bool:
    """Report a trial's value, and return whether the sampler has exhausted its search space.

    Exhaustive samplers signal that by calling `Study.stop`, which raises outside `Study.optimize`,
    so the call is intercepted.
    """
    stop_requests: list[bool] = []
    study.stop = lambda: stop_requests.append(True)
    try:
        study.tell(trial, value)
    finally:
        del study.stop
    return bool(stop_requests)


def _assign_labels(choices: Any) -> dict[Any, Any]:
    if isinstance(choices, Mapping):
        return dict(choices)
    if all(type(choice) in (int, float, bool) for choice in choices):
        return {choice: choice for choice in choices}
    registry: dict[Any, Any] = {}
    return {register_label(choice, registry): choice for choice in choices}


def _import_optuna() -> Any:
    return import_optional("optuna", extra="optuna")
