"""The data that a sweep extracts from a finished run: learning curves, measures and status."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxchaos.backend.primitives import collect_tagged_values
from jaxchaos.core.components import component
from jaxchaos.training.run import FIRST_FAULT, HEALTHY, Run

STANDARD_VARIABLES = ("episode_length", "episode_return", "diverged", "steps")

Measure = Callable[[Run], Any] | None


@component
class Outcome:
    """The result of one run, or of a batch with leading axes (seeds, configurations).

    Attributes:
        values: The standard variables, records and measures, by name.
        status: The status code.
        messages: The error message of each status code from `FIRST_FAULT` on.
    """

    values: dict[str, Any]
    status: Any
    messages: tuple[str, ...]

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return `values`, and as "fault" each run's error message or an empty string."""
        messages = np.array([""] * FIRST_FAULT + [*self.messages], object)
        return self.values | {"fault": messages[self.status].astype(str)}


def compute_outcome(run: Run, measure: Measure) -> Outcome:
    """Apply `measure` to `run` under a trace.

    Traced code cannot raise, so the faults of runs inside `measure`, such as evaluations, are
    merged into the outcome's status.
    """
    measures, tagged_statuses = collect_tagged_values(lambda: apply_measure(run, measure))
    status, messages = run.status, run.messages
    for inner_messages, inner_statuses in tagged_statuses:
        inner_status = jnp.max(inner_statuses)
        is_first_fault = (status == HEALTHY) & (inner_status >= FIRST_FAULT)
        status = jnp.where(is_first_fault, inner_status + len(messages), status)
        messages += tuple(f"in measure, {message}" for message in inner_messages)
    return make_outcome(run, measures, status, messages)


def make_outcome(
    run: Run, measures: dict[str, Any], status: Any, messages: tuple[str, ...]
) -> Outcome:
    """Collect a run's variables. Measures are NaN unless `status` is `HEALTHY`."""
    values = {name: getattr(run, name) for name in STANDARD_VARIABLES}
    measures = {
        name: jnp.where(status == HEALTHY, value, jnp.nan).astype(float)
        for name, value in measures.items()
    }
    for name, value in [*run.records.items(), *measures.items()]:
        if name in values or name == "fault":
            raise ValueError(f"the name {name!r} is already in use: rename the record or measure")
        values[name] = value
    return Outcome(values, status, messages)


def apply_measure(run: Run, measure: Measure) -> dict[str, Any]:
    """Return `measure(run)` as a dict of arrays. A single array is named "measure"."""
    result = {} if measure is None else measure(run)
    measures = dict(result) if isinstance(result, Mapping) else {"measure": result}
    for name, value in measures.items():
        if not isinstance(name, str) or not (hasattr(value, "shape") or jnp.isscalar(value)):
            raise TypeError(f"measure must return a dict of named arrays, not {name!r}: {value!r}")
    return measures
