"""The part of a controlled system's state that its clock and its actuator delay add."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array


class Timing(NamedTuple):
    """A clock and a delay line. A model-based controller keeps its own copy.

    Attributes:
        elapsed_steps: The time in steps, or None if nothing depends on it. Counting steps avoids
            the rounding errors of summing their durations.
        pending_forces: The control inputs that have yet to act, oldest first, (delay, controls),
            or None without a delay.
    """

    elapsed_steps: Any = None
    pending_forces: Any = None

    def get_time(self, dt: Any) -> Any:
        return 0.0 if self.elapsed_steps is None else self.elapsed_steps * dt

    def advance(self, force: Array, period_steps: Any) -> tuple["Timing", Array]:
        """Return the timing one step after `force` is commanded, and the force that acts in that
        step. The clock wraps at `period_steps`, unless that is None."""
        elapsed_steps, pending_forces = self
        if elapsed_steps is not None:
            elapsed_steps += 1
        if period_steps is not None:
            elapsed_steps %= period_steps
        if pending_forces is not None:
            force, pending_forces = pending_forces[0], jnp.vstack([pending_forces[1:], force])
        return Timing(elapsed_steps, pending_forces), force
