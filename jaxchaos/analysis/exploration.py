"""Exploration metrics for any agent. Their cost per step is independent of the state count."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxchaos.backend.rows import Row, reduce_sum, take_row
from jaxchaos.backend.tables import set_row
from jaxchaos.core.components import component
from jaxchaos.core.interfaces import Probe, Step
from jaxchaos.training.probes import Totals


@component
class Visits(Probe):
    """State visit counts: the number of actions taken in each state, per episode or window.

    The task must have discrete states. The record has the additional dimension `state`.

    Examples:
        >>> import jaxchaos as jc
        >>> record = {"visits": jc.Visits()}  # For `train` or `sweep`.
        >>> record["visits"].dims
        ('state',)
    """

    dims = ("state",)

    def init(self, step: Step, slots: int) -> Array:
        return jnp.zeros((slots, _get_state_count(self, step)), jnp.int32)

    def update(self, record: Array, step: Step) -> Array:
        return record.at[step.slot, _get_state(step)].add(step.moved)

    def result(self, record: Array) -> Array:
        return record.astype(float)


@component
class Coverage(Probe):
    """State coverage: the fraction of all states, walls included, in which an action was taken.

    The task must have discrete states.

    Args:
        cumulative: Whether to count from the start of the run, instead of within each episode or
            window. Default: False.

    Examples:
        >>> import jaxchaos as jc
        >>> record = {"coverage": jc.Coverage(cumulative=True)}  # For `train` or `sweep`.
    """

    cumulative: bool = False

    def init(self, step: Step, slots: int) -> Any:
        return jnp.full(_get_state_count(self, step), -1, jnp.int32), jnp.zeros(slots)

    def update(self, record: Any, step: Step) -> Any:
        last_slots, counts = record  # For each state, the slot in which it was last counted.
        last_slot = last_slots[_get_state(step)]
        is_new = step.moved & (last_slot < (0 if self.cumulative else step.slot))
        last_slots = last_slots.at[_get_state(step)].set(jnp.where(is_new, step.slot, last_slot))
        return last_slots, counts.at[step.slot].add(is_new)

    def result(self, record: Any) -> Array:
        last_slots, counts = record
        return (jnp.cumsum(counts) if self.cumulative else counts) / len(last_slots)


@component
class ActionEntropy(Probe):
    """The empirical conditional entropy of the action given the state, in bits.

    It is computed from the counts `n(s, a)` within each episode or window of `N` steps:

        H = -sum_{s, a} n(s, a) / N * log2(n(s, a) / n(s))

    A state that is visited once contributes zero, so use a budget of steps if episodes are short.
    The task must have discrete states and actions.

    Examples:
        >>> import jaxchaos as jc
        >>> record = {"entropy": jc.ActionEntropy()}  # For `train` or `sweep`.
    """

    def init(self, step: Step, slots: int) -> Any:
        # A row holds a state's action counts, followed by the slot in which they were counted.
        shape = (_get_state_count(self, step), step.env.spec.choices + 1)
        return jnp.zeros(shape, jnp.int32), Totals.create_empty(slots)

    def update(self, record: Any, step: Step) -> Any:
        table, totals = record
        row = take_row(table, _get_state(step))
        counts = jnp.where(row[-1] == step.slot, row[:-1], 0)
        # N H is the sum of n log n over states, minus that over (state, action) pairs.
        increment = _compute_xlogx_increment(reduce_sum(counts)) - _compute_xlogx_increment(
            Row.from_values(counts)[step.action]
        )
        counts += step.moved & (jnp.arange(len(counts)) == step.action)
        table = set_row(table, _get_state(step), Row.from_values(counts, step.slot))
        return table, totals.add(step.slot, step.moved, increment)

    def result(self, record: Any) -> Array:
        return record[1].get_means()[:, 0] / jnp.log(2)


@component
class ExcessSteps(Probe):
    """The number of steps taken beyond the shortest path from each episode's start state.

    It is summed over each episode or window. The task must have `shortest_paths`, as `GridWorld`
    and `FiniteMDP` do.

    Examples:
        >>> import jaxchaos as jc
        >>> record = {"excess_steps": jc.ExcessSteps()}  # For `train` or `sweep`.
    """

    def init(self, step: Step, slots: int) -> Any:
        if not hasattr(step.env, "shortest_paths"):
            raise ValueError(f"ExcessSteps needs a task with shortest paths, not {step.env!r}")
        return jnp.zeros(()), Totals.create_empty(slots)

    def update(self, record: Any, step: Step) -> Any:
        min_length, totals = record
        distances = step.env.shortest_paths  # type: ignore[attr-defined]
        min_length = jnp.where(
            step.now.first, take_row(distances, step.now.observation), min_length
        )
        return min_length, totals.add(step.slot, step.moved, step.length > min_length)

    def result(self, record: Any) -> Array:
        return record[1].get_sums()[:, 0]


def _get_state_count(probe: Probe, step: Step) -> int:
    if (state_count := step.env.spec.states) is None:
        raise ValueError(f"{type(probe).__name__} needs discrete states: wrap the task in Binned")
    return state_count


def _get_state(step: Step) -> Array:
    """Return the index of the state in which the action was taken."""
    return step.env.observe(step.env_state)


def _compute_xlogx_increment(count: Array) -> Array:
    """Return `(n + 1) log(n + 1) - n log n`, without catastrophic cancellation."""
    n = count.astype(float)
    return jnp.log1p(n) + n * jnp.log1p(1 / jnp.maximum(n, 1))
