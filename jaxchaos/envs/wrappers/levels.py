"""Discretisation of continuous actions."""

import dataclasses
import itertools
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.core.components import component, field
from jaxchaos.core.interfaces import Box, Spec, Task
from jaxchaos.envs.wrappers.base import Wrapper

MAX_ACTIONS = 10_000


@component
class Levels(Wrapper):
    """A wrapper that discretises a `Box` of actions to an evenly spaced grid.

    Each grid point is one action, numbered in row-major order. There may be up to 10,000.

    Args:
        env: A task whose actions are a bounded `Box`.
        levels: Number of values in each dimension, including both bounds. Default: 3.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.Levels(jc.LorenzControl(), levels=5).action_names
        ('-1', '-0.5', '+0', '+0.5', '+1')
    """

    env: Task
    levels: int = field(3, at_least=2, at_most=MAX_ACTIONS)

    def validate(self) -> None:
        """Raise `ValueError` if the actions of `env` are discrete, unbounded or too many."""
        if (box := self.env.spec.box) is None:
            raise ValueError(
                f"Levels needs continuous actions, but {self.env!r} has "
                f"{self.env.spec.actions} discrete actions"
            )
        if not np.isfinite([box.low, box.high]).all():
            raise ValueError(f"Levels needs finite action bounds, not {box}")
        if self.levels ** len(box) > MAX_ACTIONS:
            raise ValueError(
                f"levels={self.levels} in {len(box)} dimensions gives over {MAX_ACTIONS:,} actions"
            )

    @property
    def action_names(self) -> tuple[str, ...]:
        """Each action's coordinates, scaled from -1 at the lower bound to +1 at the upper bound."""
        labels = [f"{x:+.3g}" for x in np.linspace(-1, 1, self.levels)]
        size = len(cast(Box, self.env.spec.actions))
        return tuple(map(", ".join, itertools.product(labels, repeat=size)))

    @property
    def spec(self) -> Spec:
        box = cast(Box, self.env.spec.actions)
        return dataclasses.replace(self.env.spec, actions=self.levels ** len(box))

    def inner_action(self, action: Array) -> Array:
        box = cast(Box, self.env.spec.actions)
        indices = jnp.stack(jnp.unravel_index(action, (self.levels,) * len(box)))
        fraction = indices / (self.levels - 1)
        return (1 - fraction) * box.low + fraction * box.high
