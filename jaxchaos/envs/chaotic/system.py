"""The base class of the tasks that stabilise a map, a flow or a field on a target orbit."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxchaos.backend.leaves import is_concrete
from jaxchaos.backend.tracing import InterfaceError, check_static_indices, translate_tracer_errors
from jaxchaos.core.interfaces import PyTree, Task
from jaxchaos.dynamics.orbits import Orbit, find_nearest_point
from jaxchaos.dynamics.state_space import Dynamics
from jaxchaos.envs.chaotic.timing import Timing
from jaxchaos.envs.wrappers.base import unwrap_task


class System(Task):
    """A task whose state is a vector `x`, to be held near a fixed point or a periodic orbit.

    Subclasses also have `window`, the radius around the target that counts as on target, and `dt`,
    the duration of a step. `dynamics`, `distance`, `on_target` and `find_offset` apply at the time
    that `bind_time` sets.
    """

    # If True, a periodic target is the closed polyline through its points.
    is_continuous_time: ClassVar[bool] = True

    @property
    @abstractmethod
    def orbit(self) -> Orbit:
        """The target, and whether the search for it succeeded."""

    @property
    @abstractmethod
    def dynamics(self) -> Dynamics:
        """The equations of the state `x` and of the sensors, without noise."""

    @abstractmethod
    def distance(self, x: Array) -> Array:
        """Return the distance of a state from the target. A subclass may override this.

        Args:
            x: The state, (coordinates,).

        Returns:
            A scalar, in the norm and the units of `window`.
        """

    def on_target(self, x: Array) -> Array:
        """Return whether a state is within `window` of the target. A subclass may override this.

        Args:
            x: The state, (coordinates,).

        Returns:
            A boolean scalar.
        """
        return self.distance(x) < self.window  # type: ignore[attr-defined]

    @property
    def has_natural_target(self) -> bool:
        """Whether the target is a solution of the unforced system."""
        return True

    @property
    def has_fixed_linearization(self) -> bool:
        """Whether the system on target has a linear model that is constant or periodic."""
        return True

    @property
    def trim_force(self) -> Array:
        """The constant control input that holds the target, (controls,)."""
        return self.spec.make_zero_action()

    def find_offset(self, points: Array, x: Array) -> tuple[Array, Array]:
        """Return which of the target's `points` is nearest `x`, and the offset of `x` from it."""
        return find_nearest_point(points, x, self.is_continuous_time)

    def bind_time(self, time: Any) -> Self:
        """Return the system at a time within an episode.

        Args:
            time: The time since the start of the episode, in the units of `dt`.

        Returns:
            A copy whose `distance`, `on_target` and `reward` apply at that time.
        """
        return self

    def bind_state_time(self, state: PyTree) -> Self:
        """Return the system at the time of the task's `state`."""
        return self

    def is_state_on_target(self, state: PyTree) -> Array:
        return self.bind_state_time(state).on_target(self.get_coordinates(state))

    def compute_state_distance(self, state: PyTree) -> Array:
        return self.bind_state_time(state).distance(self.get_coordinates(state))

    def init_timing(self) -> Timing:
        """Return the clock and the delay line at the start of an episode."""
        return Timing()

    def advance_timing(self, timing: Timing, force: Array) -> tuple[Timing, Array]:
        """Return `timing` one step after `force` is commanded, and the force that acts in it."""
        return timing, force

    def encode_measurement(self, measurement: Array) -> Array:
        """Return the observation for the sensors' values `measurement`."""
        return measurement

    def decode_observation(self, observation: Array, expected: Array | float = 0.0) -> Array:
        """Return the sensors' values in `observation`, with each angle within pi of `expected`."""
        return observation

    @property
    def observed_indices(self) -> tuple[int, ...]:
        """The indices of the coordinates of `x` that the observation contains."""
        return tuple(range(self.spec.inputs))

    @property
    def timeout_steps(self) -> int:
        """The steps after which a trial of `control_time` or `share_held` times out."""
        return self.spec.max_steps

    def get_force(self, action: Array) -> Array:
        """Return the control input that `action` applies."""
        return action

    @property
    def force_bound(self) -> Array:
        """The largest magnitude of each control input, (controls,)."""
        box: Any = self.spec.box
        return jnp.maximum(jnp.abs(box.low), jnp.abs(box.high))

    def get_force_fraction(self, force: Array) -> Array:
        """Return each control input in `force` as a signed fraction of its bound."""
        return force / jnp.where(self.force_bound > 0, self.force_bound, 1)

    def get_integration_faults(self) -> dict[str, Array]:
        """Return those of `faults` that mean that the integrator is inaccurate."""
        return {}

    def get_coordinates(self, state: PyTree) -> Array:
        """Return the vector `x` of the task's `state`."""
        return jnp.asarray(state)

    def observe(self, state: PyTree) -> Array:
        return self.dynamics.observe(self.get_coordinates(state))

    def target(self) -> Array:
        """Compute the fixed point, periodic orbit or setpoint that the task rewards.

        Returns:
            Its points, (points, coordinates): one for a fixed point, `period` for a map's orbit,
            and `256 * period` for a flow's. A moving setpoint has a point for each time step of an
            episode, and an `error` function has none. Under `jit` and `vmap` they are NaN if the
            task has a fault.

        Raises:
            ValueError: If the target does not exist, or the task has another fault at its start.
        """
        env: Any = self.prepare()
        points, state = env.orbit.points, env.reset(jnp.full(env.spec.reset_draws, 0.5))
        for message, has_fault in env.faults(state).items():
            if is_concrete(has_fault) and has_fault:
                raise ValueError(env.describe_fault(message))
            points = jnp.where(has_fault, jnp.nan, points)
        return points

    def signals(self, state: PyTree) -> dict[str, Array]:
        return {"x": self.get_coordinates(state), "on_target": self.is_state_on_target(state)}


def get_system(env: Task, system_type: type[System] = System) -> Any:
    """Return the instance of `system_type` that `env` is or wraps, or raise `TypeError`."""
    inner = unwrap_task(env)
    if not isinstance(inner, system_type):
        expected = "a map, a flow or a field" if system_type is System else "a map"
        raise TypeError(
            f"env must be a task that controls {expected}, such as LogisticControl, not {env!r}"
        )
    return inner


def check_ranges(name: str, ranges: tuple[Any, ...], coordinate_count: int) -> None:
    """Raise `ValueError` unless the field `name` holds `coordinate_count` pairs (low, high)."""
    is_ordered = all(isinstance(x, tuple) and len(x) == 2 and x[0] <= x[1] for x in ranges)
    if not (is_ordered and ranges and len(ranges) == coordinate_count):
        raise ValueError(f"{name} must give (lowest, highest) for each coordinate, not {ranges}")


def check_output_shape(
    name: str, function: Callable[[], Array], size: int | None, inputs: str
) -> None:
    """Raise `ValueError` unless a call of the user's function `name`, whose arguments `inputs`
    describes, can be traced, keeps its indices in bounds and returns a vector of length `size`,
    which None leaves open."""
    try:
        with translate_tracer_errors(name), check_static_indices():
            shape = jax.eval_shape(function).shape
    except IndexError as error:
        raise ValueError(
            f"{name} indexes an array out of bounds, given {inputs}: {error}"
        ) from error
    except InterfaceError:
        raise
    except (TypeError, ValueError) as error:
        raise InterfaceError(f"{name} cannot be called with {inputs}: {error}") from error
    if len(shape) != 1 or not shape[0] or size not in (None, shape[0]):
        raise ValueError(
            f"{name} must return a vector of {size or 'one or more'} numbers, not shape {shape}"
        )
