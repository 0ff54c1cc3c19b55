"""Probes (metric accumulators) that sum or average a quantity over each episode or window."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxchaos.backend.numerics import add_compensated
from jaxchaos.backend.rows import Row
from jaxchaos.backend.tables import add_to_row
from jaxchaos.core.components import component, require_component
from jaxchaos.core.interfaces import Probe, Step
from jaxchaos.training.budget import Budget

EPISODES = "episode"  # The record name of the `EpisodeStatistics` that every run has.


class Totals(NamedTuple):
    """Compensated sums for each record index. The last column counts the terms.

    The current record accumulates in `running_sums`, and is added to `table` when it is complete.
    """

    table: Array
    running_sums: Row
    compensation: Row  # Kahan compensation of `running_sums`.
    record_index: Array

    @classmethod
    def create_empty(cls, record_count: int, size: int = 1) -> "Totals":
        zeros = Row.from_values(jnp.zeros(size + 1))
        return cls(jnp.zeros((record_count, size + 1)), zeros, zeros, jnp.int32(0))

    def add(self, record_index: Array, is_included: Array, *values: Any) -> "Totals":
        """Return the totals with `values` added to the record `record_index`, if `is_included`."""
        is_same = record_index == self.record_index
        terms = Row.from_values(*values, 1).where(is_included, 0)
        rows = self.running_sums.where(is_same, 0), self.compensation.where(is_same, 0), terms
        running_sums, compensation = jax.tree.transpose(
            jax.tree.structure(terms), None, jax.tree.map(add_compensated, *rows)
        )
        return Totals(
            table=add_to_row(self.table, self.record_index, self.running_sums, ~is_same),
            running_sums=running_sums,
            compensation=compensation,
            record_index=record_index,
        )

    def get_sums(self) -> Array:
        """Return the sums and their count, of shape `(record_count, size + 1)`."""
        return add_to_row(self.table, self.record_index, self.running_sums)

    def get_means(self) -> Array:
        """Return the means, of shape `(record_count, size)`. A record without terms is NaN."""
        sums = self.get_sums()
        return sums[:, :-1] / sums[:, -1:]


class Average(Probe):
    """Base class of probes that compute a masked mean over each episode or window.

    Subclass it, decorate with `component`, and implement `value`. Override `counts` to change the
    mask. The result is NaN for a record in which no step is included:

        sum(counts(step) * value(step)) / sum(counts(step))

    Examples:
        >>> import jaxchaos as jc
        >>> @jc.component
        ... class SuccessRate(jc.Average):
        ...     def value(self, step):
        ...         return step.now.terminal
        ...
        ...     def counts(self, step):
        ...         return step.ended
        >>> record = {"success": SuccessRate()}  # For `train`, `evaluate` or `sweep`.
    """

    @abstractmethod
    def value(self, step: Step) -> Any:
        """Return the quantity to average.

        Args:
            step: The current iteration of the loop.

        Returns:
            A scalar, or an array of fixed shape.
        """

    def counts(self, step: Step) -> Array:
        """Return whether the mean includes this step. By default it includes every transition.

        Args:
            step: The current iteration of the loop, which may be a reset or padding.

        Returns:
            A scalar boolean, which should be False where `step.moved` is False.
        """
        return step.moved

    def init(self, step: Step, slots: int) -> Any:
        """Return empty totals, and a template array with the shape of one value."""
        template = jnp.zeros(jnp.shape(self.value(step)))
        return Totals.create_empty(slots, template.size), template

    def update(self, record: Any, step: Step) -> Any:
        totals, template = record
        values = jnp.ravel(jnp.asarray(self.value(step), float))
        return totals.add(step.slot, self.counts(step), values), template

    def result(self, record: Any) -> Array:
        totals, template = record
        return totals.get_means().reshape(len(totals.table), *template.shape)


@component
class Mean(Average):
    """A probe of the mean of `function(step)` over the transitions of each episode or window.

    A plain function in the `record` argument is wrapped in this class.

    Args:
        function: A traceable function from a `Step` to a scalar or an array of fixed shape.

    Examples:
        >>> import jaxchaos as jc
        >>> record = {"penalty_rate": jc.Mean(lambda step: step.now.reward < 0)}
    """

    function: Callable[[Step], Any]

    def value(self, step: Step) -> Any:
        return self.function(step)


@component
class EpisodeStatistics(Probe):
    """The mean length and return of the episodes that end in each record.

    If `has_windows`, two more columns hold the length and return of the first of those episodes.
    """

    has_windows: bool

    def init(self, step: Step, slots: int) -> Totals:
        return Totals.create_empty(slots, 4 if self.has_windows else 2)

    def update(self, record: Totals, step: Step) -> Totals:
        episode = Row.from_values(step.length.astype(float), step.episode_return)
        is_first = (step.slot != record.record_index) | (record.running_sums[-1] == 0)
        first_episode = [episode.where(is_first, 0)] if self.has_windows else []
        return record.add(step.slot, step.ended, episode, *first_episode)

    def result(self, record: Totals) -> Array:
        return jnp.hstack([record.get_means()[:, :2], record.get_sums()[:, 2:-1]])


def compute_episode_curves(statistics: Array) -> Array:
    """Return lengths and returns, of shape `(2, records)`, from the `EpisodeStatistics` result.

    A window in which no episode ends takes the values of the episode that spans it, which is the
    first to end in a later window.
    """
    record_count, column_count = statistics.shape
    if column_count == 2:
        return statistics.T
    is_empty = jnp.isnan(statistics[:, 0])
    end_index = lax.cummin(
        jnp.where(is_empty, record_count, jnp.arange(record_count)), reverse=True
    )
    return jnp.where(
        is_empty[None], statistics[:, 2:].at[end_index].get(mode="fill").T, statistics[:, :2].T
    )


def as_probes(record: Mapping[str, Any] | None, budget: Budget) -> dict[str, Probe]:
    """Validate the `record` argument, and return its probes together with `EpisodeStatistics`."""
    if not isinstance(record, Mapping | None):
        raise TypeError(f"record must be a dict from names to probes, not {record!r}")
    probes: dict[str, Probe] = {EPISODES: EpisodeStatistics(has_windows=not budget.episodes)}
    for name, probe in (record or {}).items():
        if not isinstance(name, str) or name in probes:
            raise ValueError(f"a key of record must be a str other than {EPISODES!r}, not {name!r}")
        if isinstance(probe, type) or not (isinstance(probe, Probe) or callable(probe)):
            raise TypeError(
                f"record[{name!r}] must be a probe or a function of a Step, not {probe!r}"
            )
        probes[name] = probe if isinstance(probe, Probe) else Mean(probe)
        require_component(f"record[{name!r}]", probes[name], Probe)
    return probes
