"""Chaos control in discrete time: stabilise an unstable periodic orbit of a map."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.backend.rows import reduce_max, take_row, unpack_scalars
from jaxchaos.backend.tracing import compute_constant
from jaxchaos.core.components import component, derived, field
from jaxchaos.core.interfaces import Box, Spec
from jaxchaos.dynamics.orbits import Orbit, find_map_orbit
from jaxchaos.dynamics.state_space import MapDynamics
from jaxchaos.envs.chaotic.system import System, check_output_shape, check_ranges
from jaxchaos.envs.wrappers.binned import Binned, Partition


@component
class MapControl(System):
    """Stabilise an unstable periodic orbit of a map by small perturbations of its parameter.

    Each step applies

        x <- map(x, parameter + control)

    and its reward is 1 if the new `x` is within `window` of a point of the target, and otherwise 0.
    The observation is `x`; `binned` discretises it for a tabular agent. Newton's method finds the
    target, which `target()` returns. A target that is missing or stable is a fault (runtime error).

    Args:
        map: A JAX function `map(x, parameter)` that returns the next state, (coordinates,).
        parameter: The nominal value of the map's parameter.
        controls: The offset of `parameter` that each discrete action applies, or a one-dimensional
            `Box` of offsets for continuous actions.
        bounds: The range (low, high) of each coordinate. A state outside it is a fault.
        start: The range (low, high) of each coordinate in which episodes start uniformly.
        period: The minimal period of the target, from 1 to 16. Default: 1.
        near: Of several orbits, the target is the one closest to this point, (coordinates,). With
            None, it is the one that lies within the attractor, or else closest to it.
        window: The tolerance: the distance from the target, in the maximum norm, below which a
            state is on target. Default: 0.005.
        max_steps: The length of an episode. Default: 50.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxchaos as jc
        >>> def tent(x, slope):
        ...     return slope * jnp.minimum(x, 1 - x)
        >>> env = jc.MapControl(tent, 1.8, [0, -0.1, 0.1], bounds=[[0, 1]], start=[[0.1, 0.9]])
        >>> round(float(env.target()[0, 0]), 4)  # 1.8 / 2.8
        0.6429
    """

    map: Callable[[Array, Array], Array]
    parameter: float
    controls: tuple[float, ...] | Box = field(static=True)
    bounds: tuple[tuple[float, ...], ...] = field()
    start: tuple[tuple[float, ...], ...] = field()
    period: int = field(1, at_least=1, at_most=16)
    near: tuple[float, ...] | None = None
    window: float = field(0.005, above=0)
    max_steps: int = field(50, at_least=1, at_most=10**9)

    is_continuous_time: ClassVar[bool] = False
    dt: ClassVar[float] = 1.0
    timeout_steps: ClassVar[int] = 200

    def validate(self) -> None:
        """Raise `ValueError` if the fields are inconsistent, or `map` returns the wrong shape."""
        size = len(self.bounds)
        check_ranges("bounds", self.bounds, size)
        check_ranges("start", self.start, size)
        if isinstance(self.controls, Box) and len(self.controls) > 1:
            raise ValueError(f"controls offsets one parameter, so it cannot be {self.controls}")
        if not self.controls:
            raise ValueError("controls must hold at least one offset of the parameter")
        if self.near is not None and len(self.near) != size:
            raise ValueError(f"near must have {size} coordinates, as bounds has, not {self.near}")
        check_output_shape(
            "MapControl.map",
            lambda: self.dynamics.step(jnp.zeros(size), jnp.zeros(1)),
            size,
            f"x of {size} coordinates, as in bounds",
        )

    def binned(self, bins: Any) -> Binned:
        """Discretise the observation on a uniform grid over `bounds`.

        Args:
            bins: The number of bins: one number, or one for each coordinate.

        Returns:
            A task whose observation is the index of the grid cell that contains `x`.
        """
        low, high = zip(*self.bounds, strict=True)
        return Binned(self, Partition.even(low, high, bins))

    @property
    def dynamics(self) -> MapDynamics:
        return MapDynamics(self.map, self.parameter)

    @property
    def control_values(self) -> tuple[float, ...]:
        """The offsets in `controls` or, if that is a `Box`, 41 evenly spaced ones."""
        if isinstance(self.controls, Box):
            return tuple(np.linspace(self.controls.low[0], self.controls.high[0], 41).tolist())
        return self.controls

    @property
    def control_range(self) -> Box:
        """The interval that `controls` spans."""
        return Box(min(self.control_values), max(self.control_values))

    @property
    def action_names(self) -> tuple[str, ...]:
        return () if isinstance(self.controls, Box) else tuple(f"{x:+g}" for x in self.controls)

    @derived
    def orbit(self) -> Orbit:
        return compute_constant(_find_target, self)

    def distance(self, x: Array) -> Array:
        negated_distances = [-reduce_max(jnp.abs(x - point)) for point in self.orbit.points]
        return -reduce_max(jnp.stack(negated_distances))

    def get_force(self, action: Array) -> Array:
        return action if self.spec.box else take_row(jnp.array(self.controls, float), action)

    @property
    def force_bound(self) -> Array:
        return jnp.array([max(map(abs, self.control_values))])

    @property
    def spec(self) -> Spec:
        size = len(self.bounds)
        actions = self.controls if isinstance(self.controls, Box) else len(self.controls)
        return Spec(actions, features=size, max_steps=self.max_steps, reset_draws=size)

    def reset(self, draws: Array) -> Any:
        low, high = jnp.array(self.start, float).T
        return unpack_scalars(low + draws * (high - low))

    def step(self, state: Any, action: Array, draws: Array) -> tuple[Any, Array, Array]:
        x = self.dynamics.step(jnp.asarray(state), self.get_force(action))
        return unpack_scalars(x), self.on_target(x).astype(float), jnp.bool(False)

    def faults(self, state: Any) -> dict[str, Array]:
        orbit: Any = self.orbit
        low, high = jnp.array(self.bounds, float).T
        x, name = jnp.asarray(state), f"orbit of period {self.period}"
        return {
            f"the map has no {name} within its bounds {self.bounds}": ~orbit.is_found,
            f"the map's {name} is stable, so there is no chaos to control": ~orbit.is_unstable,
            f"a control moved the state out of the range {self.bounds}: use smaller controls, "
            "another parameter or wider bounds": reduce_max(~((x >= low) & (x <= high))),
        }


def _find_target(env: MapControl) -> Orbit:
    near = None if env.near is None else jnp.array(env.near, float)
    return find_map_orbit(env.dynamics, jnp.zeros(1), env.period, env.bounds, env.start, near)
