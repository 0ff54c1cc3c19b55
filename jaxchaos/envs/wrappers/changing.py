"""A non-stationary task, which switches between versions on a schedule."""

import dataclasses
import itertools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxchaos.backend.rows import compute_quotient, compute_remainder
from jaxchaos.core.components import component, field, suggest_name
from jaxchaos.core.interfaces import Clock, Task
from jaxchaos.envs.wrappers.base import Wrapper


@component
class Changing(Wrapper):
    """A non-stationary task that switches between versions of one task on a schedule.

    Give exactly one of `every` and `after`.

    Args:
        tasks: The versions, in order. They may differ only in float fields and in the values of
            arrays, not in class, static fields or shapes.
        every: Switch to the next version at this interval, cyclically. None if `after` is given.
        after: Strictly increasing times of the switches, one per version after the first. Empty if
            `every` is given.
        unit: Unit of `every` and `after`, "episodes" or "steps". Default: "episodes".

    Examples:
        >>> import jaxchaos as jc
        >>> jc.Changing([jc.Centering(), jc.Centering(offset=3)], after=[500], unit="steps")
        Changing(tasks=(Centering(), Centering(offset=3.0)), after=(500,), unit='steps')
        >>> jc.Changing.of(jc.CartPole(), "pole_mass", [0.1, 0.5], every=200)
        Changing(tasks=(CartPole(), CartPole(pole_mass=0.5)), every=200)
    """

    tasks: tuple[Task, ...]
    every: int | None = field(None, at_least=1, at_most=10**9)
    after: tuple[int, ...] = ()
    unit: Literal["episodes", "steps"] = "episodes"

    @classmethod
    def of(cls, env: Any, name: str, values: Any, **schedule: Any) -> "Changing":
        """Create a task in which one field takes a sequence of values.

        Args:
            env: The task to vary.
            name: Name of the field.
            values: The field's value in each version.
            **schedule: `every` or `after`, and optionally `unit`.

        Returns:
            The non-stationary task.
        """
        if name not in (names := [f.name for f in dataclasses.fields(env)]):
            raise ValueError(f"{env!r} has no field {name!r}: {suggest_name(name, names)}")
        return cls(tuple(dataclasses.replace(env, **{name: value}) for value in values), **schedule)

    def validate(self) -> None:
        """Raise `TypeError` or `ValueError` if `tasks` or the schedule is invalid."""
        if not self.tasks or not all(isinstance(task, Task) for task in self.tasks):
            raise TypeError(f"Changing.tasks must be a list of tasks, not {self.tasks!r}")
        if (self.every is None) == (not self.after):
            raise ValueError("Changing needs either every or after, and not both")
        is_increasing = all(a < b for a, b in itertools.pairwise((0, *self.after)))
        if self.after and not (is_increasing and len(self.after) == len(self.tasks) - 1):
            raise ValueError(
                f"Changing.after must contain {len(self.tasks) - 1} strictly increasing positive "
                f"counts, one for each task after the first, not {self.after}"
            )
        signatures = {
            (jax.tree.structure(task), *map(jnp.shape, jax.tree.leaves(task)))
            for task in self.tasks
        }
        if len(signatures) > 1:
            raise ValueError(
                "Changing.tasks may differ only in float fields and array values, not in class, "
                f"static fields or array shapes (such as the number of start cells): {self.tasks}"
            )

    @property
    def inner(self) -> Task:
        return self.tasks[0]

    def prepare(self) -> Task:
        first, *others = (task.prepare() for task in self.tasks)
        overrides = [jax.tree.map(lambda a, b: None if a is b else b, first, x) for x in others]
        return _PreparedChanging(first, overrides, self.every, self.after, self.unit)

    def _repr_png_(self) -> bytes | None:
        return getattr(self.inner, "_repr_png_", lambda: None)()


@component
class _PreparedChanging(Wrapper):
    """A prepared `Changing`, which stores and selects only the leaves that differ by version."""

    env: Task  # The first version.
    overrides: list[Any]  # The other versions, with None for each leaf that is `env`'s.
    every: int | None
    after: tuple[int, ...]
    unit: str

    def prepare(self) -> Task:
        return self

    def at(self, clock: Clock) -> Task:
        time = clock.episode if self.unit == "episodes" else clock.step
        if self.every:
            version_index = compute_remainder(
                compute_quotient(time, self.every), 1 + len(self.overrides)
            )
        else:
            version_index = sum((time >= count for count in self.after), jnp.int32(0))
        others = (
            jax.tree.map(lambda a, b: a if b is None else b, self.env, x) for x in self.overrides
        )

        def select_leaf(*leaves: Array) -> Array:
            selected = leaves[0]
            for index, leaf in enumerate(leaves):
                if leaf is not leaves[0]:
                    selected = jnp.where(version_index == index, leaf, selected)
            return selected

        return jax.tree.map(select_leaf, *(task.at(clock) for task in (self.env, *others)))

    def changes(self, unit: str, until: int) -> set[int]:
        times = range(self.every, until, self.every) if self.every else self.after
        switch_times = {time for time in times if time < until} if unit == self.unit else set()
        return switch_times | self.env.changes(unit, until)
