"""The cart-pole balancing task."""

import math

import jax.numpy as jnp
from jax import Array

from jaxchaos.core.components import component, field
from jaxchaos.core.interfaces import Spec, Task
from jaxchaos.envs.wrappers.binned import Binned, Partition


@component
class CartPole(Task):
    """Cart-pole with the dynamics of Gymnasium's CartPole-v1, and a reward only on failure.

    The observation is (position, velocity, angle, angular velocity), in metres, radians and
    seconds. Action 0 pushes left and action 1 right. The episode terminates when the position or
    the angle exceeds its limit.

    Args:
        gravity: Gravitational acceleration, in m/s^2. Default: 9.8.
        cart_mass: Mass of the cart, in kg. Default: 1.0.
        pole_mass: Mass of the pole, in kg. Default: 0.1.
        half_length: Half the length of the pole, in m. Default: 0.5.
        force: Magnitude of the force on the cart, in N. Default: 10.0.
        time_step: Step size of the Euler integration, in s. Default: 0.02.
        max_position: Limit on the absolute position, in m. Default: 2.4.
        max_angle: Limit on the absolute angle, in radians (12 degrees). Default: 0.2094.
        failure_reward: Reward of the terminating step; all others are 0. Default: -1.0.
        max_steps: Time limit of an episode. Default: 500.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.CartPole().spec.features, jc.CartPole().boxed().spec.states
        (4, 162)
    """

    gravity: float = field(9.8, at_least=0)
    cart_mass: float = field(1.0, above=0)
    pole_mass: float = field(0.1, above=0)
    half_length: float = field(0.5, above=0)
    force: float = field(10.0, above=0)
    time_step: float = field(0.02, above=0)
    max_position: float = field(2.4, above=0)
    max_angle: float = field(math.radians(12), above=0)
    failure_reward: float = -1.0
    max_steps: int = field(500, at_least=1, at_most=10**9)

    def boxed(self) -> Binned:
        """Return this task with the 162-state discretisation of Barto, Sutton and Anderson."""
        edges = (
            (-0.8, 0.8),
            (-0.5, 0.5),
            tuple(map(math.radians, (-6, -1, 0, 1, 6))),
            tuple(map(math.radians, (-50, 50))),
        )
        return Binned(self, Partition(edges))

    action_names = ("left", "right")

    @property
    def spec(self) -> Spec:
        return Spec(2, features=4, max_steps=self.max_steps, reset_draws=4)

    def reset(self, draws: Array) -> tuple[Array, ...]:
        return tuple(0.1 * draws - 0.05)

    def observe(self, state: tuple[Array, ...]) -> Array:
        return jnp.stack(state)

    def step(
        self, state: tuple[Array, ...], action: Array, draws: Array
    ) -> tuple[tuple[Array, ...], Array, Array]:
        _, velocity, angle, angular_velocity = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        total_mass = self.cart_mass + self.pole_mass
        pole_moment = self.pole_mass * self.half_length

        force = jnp.where(action == 1, self.force, -self.force)
        force_per_mass = (force + pole_moment * angular_velocity**2 * sin) / total_mass
        effective_length = self.half_length * (4 / 3 - self.pole_mass * cos**2 / total_mass)
        angular_acceleration = (self.gravity * sin - cos * force_per_mass) / effective_length
        acceleration = force_per_mass - pole_moment * angular_acceleration * cos / total_mass
        derivatives = (velocity, acceleration, angular_velocity, angular_acceleration)

        state = tuple(x + self.time_step * dx for x, dx in zip(state, derivatives, strict=True))
        has_failed = (abs(state[0]) > self.max_position) | (abs(state[2]) > self.max_angle)
        return state, jnp.where(has_failed, self.failure_reward, 0), has_failed
