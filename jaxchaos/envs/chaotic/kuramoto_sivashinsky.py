"""Suppressing spatiotemporal chaos with a few sensors and actuators."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxchaos.backend.rows import take_row
from jaxchaos.backend.tracing import compute_constant
from jaxchaos.core.components import component, derived, field
from jaxchaos.core.interfaces import Box, Spec
from jaxchaos.dynamics.kuramoto_sivashinsky import (
    KuramotoSivashinskyDynamics,
    make_kuramoto_sivashinsky,
)
from jaxchaos.dynamics.orbits import Orbit
from jaxchaos.envs.chaotic.system import System

_TRAJECTORY_COUNT, _SAMPLE_COUNT, _BURN_IN_SAMPLES, _STEPS_PER_SAMPLE = 16, 16, 16, 100


@component
class KuramotoSivashinsky(System):
    """Stabilise the zero solution of the Kuramoto-Sivashinsky equation.

    The task follows Ozan, Nóvoa and Magri. The equation, on a periodic domain, is

        u_t = -u u_x - u_xx - u_xxxx + f

    The forcing `f` is a sum of evenly spaced Gaussians whose amplitudes are the action. The reward
    of a step is `-rms(u) - cost * norm(action)`. Episodes start on the attractor. The solver is
    pseudospectral, with the exponential Runge-Kutta steps of Cox and Matthews (ETDRK4).

    Args:
        sensors: The number of point sensors. Sensor `i` reads the grid point
            `round(points * i / sensors)`. Default: 8.
        actuators: The number of Gaussians in `f`. Default: 8.
        force: The bound on the magnitude of each actuator's amplitude. Default: 1.0.
        cost: The weight of the action's Euclidean norm in the reward. Default: 0.2.
        width: The standard deviation of each Gaussian, in units in which the domain has length
            2 pi. Default: 0.1.
        length: The length of the domain, about 22.2. Default: `2 * pi / 0.08**0.5`.
        points: The number of grid points, at least `length` and `sensors`. Default: 64.
        dt: The duration of a step. Default: 0.05.
        window: The tolerance: the value of `rms(u)` below which a state is on target. Default: 0.1.
        max_steps: The length of an episode. Default: 1000.

    Examples:
        >>> import jaxchaos as jc
        >>> spec = jc.KuramotoSivashinsky(sensors=5).spec
        >>> spec.features, len(spec.actions)
        (5, 8)
    """

    sensors: int = field(8, at_least=1)
    actuators: int = field(8, at_least=1, at_most=512)
    force: float = field(1.0, at_least=0)
    cost: float = field(0.2, at_least=0)
    width: float = field(0.1, above=0, static=True)
    length: float = field(2 * math.pi / 0.08**0.5, above=0, static=True)
    points: int = field(64, at_least=8, at_most=512)
    dt: float = field(0.05, above=0, at_most=0.5, static=True)
    window: float = field(0.1, above=0)
    max_steps: int = field(1000, at_least=1, at_most=10**9)

    def validate(self) -> None:
        """Raise `ValueError` if `points` is less than `sensors` or `length`."""
        if self.points < max(self.sensors, self.length):
            raise ValueError(
                f"points must be at least sensors={self.sensors} and length={self.length:g}, "
                f"not {self.points}"
            )

    @property
    def dynamics(self) -> KuramotoSivashinskyDynamics:
        return make_kuramoto_sivashinsky(
            self.points, self.length, self.dt, self.actuators, self.width, self.observed_indices
        )

    @derived
    def starts(self) -> Array:
        """The initial states of episodes, before a random shift: (256, points) on the attractor."""
        return compute_constant(_sample_attractor, self)

    @property
    def orbit(self) -> Orbit:
        return Orbit(jnp.zeros((1, self.points)), jnp.bool(True))

    def distance(self, x: Array) -> Array:
        return jnp.sqrt(jnp.mean(x**2))

    @property
    def observed_indices(self) -> tuple[int, ...]:
        return tuple(round(self.points * i / self.sensors) for i in range(self.sensors))

    @property
    def spec(self) -> Spec:
        box = Box([-self.force] * self.actuators, self.force)
        return Spec(box, features=self.sensors, max_steps=self.max_steps, reset_draws=2)

    def reset(self, draws: Array) -> Array:
        x = take_row(self.starts, (draws[0] * _TRAJECTORY_COUNT * _SAMPLE_COUNT).astype(jnp.int32))
        shift = (draws[1] * self.points).astype(jnp.int32)
        return lax.dynamic_slice_in_dim(jnp.concatenate([x, x]), shift, self.points)

    def step(self, state: Array, action: Array, draws: Array) -> tuple[Array, Array, Array]:
        x = self.dynamics.step(state, action)
        return x, -self.distance(x) - self.cost * jnp.linalg.norm(action), jnp.bool(False)

    def faults(self, state: Array) -> dict[str, Array]:
        message = "the field diverged: shorten dt, raise points or lower force"
        return {message: ~jnp.isfinite(state.sum())}


def _sample_attractor(env: KuramotoSivashinsky) -> Array:
    step_batch = jax.vmap(lambda x: env.dynamics.step(x, jnp.zeros(env.actuators)))

    def advance_to_next_sample(x: Array, _: None) -> tuple[Array, Array]:
        zero_mean_x = x - x.mean(1, keepdims=True)
        x = lax.fori_loop(0, _STEPS_PER_SAMPLE, lambda _, x: step_batch(x), zero_mean_x)
        return x, x

    noise = jnp.asarray(np.random.default_rng(0).normal(size=(_TRAJECTORY_COUNT, env.points)))
    samples = lax.scan(advance_to_next_sample, noise, length=_BURN_IN_SAMPLES + _SAMPLE_COUNT)[1]
    return samples[_BURN_IN_SAMPLES:].reshape(-1, env.points)
