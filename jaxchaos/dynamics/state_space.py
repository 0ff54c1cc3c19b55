"""Discrete-time state-space models: the `Dynamics` protocol, maps, flows, and linearisation."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxchaos.dynamics.angles import wrap_angles
from jaxchaos.dynamics.integrators import RK4Integrator


class Dynamics(Protocol):
    """A controlled system, as two pure and differentiable functions of vectors.

        next_state = step(state, control)
        observation = observe(state)

    Both are free of noise. A system that varies in time has one `Dynamics` for each step.
    """

    def step(self, state: Array, control: Array) -> Array:
        """Return the state one step after `state`, with `control` held constant over the step."""

    def observe(self, state: Array) -> Array:
        """Return the sensors' values at `state`."""


class MapDynamics(NamedTuple):
    """The fully observed `Dynamics` of `x <- map(x, parameter + control)`, for one control."""

    map: Callable[[Array, Array], Array]
    parameter: Any

    def step(self, state: Array, control: Array) -> Array:
        return jnp.asarray(self.map(state, self.parameter + jnp.reshape(control, ())))

    def observe(self, state: Array) -> Array:
        return state


class FlowDynamics(NamedTuple):
    """The `Dynamics` of `dx/dt = field(x, control, t)`, with a zero-order hold over `dt`.

    Attributes:
        field: The vector field.
        dt: The duration of a step.
        substeps: The number of Runge-Kutta steps in `dt`.
        observed_indices: The coordinates that `observe` returns.
        time: The time at which the step begins, or None if `field` does not depend on it.
        angles: The coordinates that `step` wraps to [-pi, pi].
    """

    field: Callable[[Array, Array, Any], Array]
    dt: Any
    substeps: Any
    observed_indices: tuple[int, ...]
    time: Any = None
    angles: tuple[int, ...] = ()

    def make_integrator(self, control: Array) -> RK4Integrator:
        """Return the flow under a constant `control`. To make a driven flow autonomous, its state
        gets a last coordinate: the time since `time`."""

        def compute_rate(x: Array) -> Array:
            if self.time is None:
                return self.field(x, control, None)
            return jnp.append(self.field(x[:-1], control, self.time + x[-1]), 1)

        return RK4Integrator(compute_rate, self.dt, self.substeps)

    def step(self, state: Array, control: Array, disturbances: Array | None = None) -> Array:
        """Return the next state. `disturbances` is as in `RK4Integrator.step`."""
        state, integrator = (
            jnp.asarray(state, float),
            self.make_integrator(jnp.asarray(control, float)),
        )
        if self.time is None:
            return wrap_angles(integrator.step(state, disturbances), self.angles)
        if disturbances is not None:
            disturbances = jnp.pad(disturbances, ((0, 0), (0, 1)))
        return wrap_angles(integrator.step(jnp.append(state, 0), disturbances)[:-1], self.angles)

    def observe(self, state: Array) -> Array:
        return jnp.stack([state[index] for index in self.observed_indices])


def linearize(function: Callable[..., Array], *args: Array) -> tuple[Array, ...]:
    """Return `function(*args)`, followed by its Jacobian with respect to each of `args`.

    The function is evaluated once, in forward mode, so it may contain a `while_loop`. The matrices
    of a `Dynamics` are

        next_state, A, B = linearize(dynamics.step, state, control)
        observation, C = linearize(dynamics.observe, state)
    """
    argnums = tuple(range(len(args)))
    jacobians, value = jax.jacfwd(lambda *x: (function(*x),) * 2, argnums, has_aux=True)(*args)
    return value, *jacobians
