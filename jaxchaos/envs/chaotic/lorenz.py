"""Two tasks on the Lorenz system, with a control input on dy/dt."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxchaos.core.components import component, derived, field
from jaxchaos.core.components.serialization import register_function
from jaxchaos.core.interfaces import Box
from jaxchaos.envs.chaotic.flow_control import DEFAULT_CONTROL_COST, MAX_DELAY, FlowControl
from jaxchaos.envs.wrappers.base import Wrapper
from jaxchaos.envs.wrappers.levels import Levels


@register_function
def lorenz(state: Array, force: Array, sigma: Any, rho: Any, beta: Any) -> Array:
    """Return the Lorenz vector field, with `force[0]` added to dy/dt."""
    x, y, z = state
    return jnp.array([sigma * (y - x), x * (rho - z) - y + force[0], x * y - beta * z])


@component
class _Lorenz(Wrapper):
    sigma: float = field(10.0, above=0)
    rho: float = field(28.0, above=1)
    beta: float = field(8 / 3, above=0)

    def _make_flow_task(
        self, task_type: type[FlowControl], x_sign: int, force: Any, **fields: Any
    ) -> FlowControl:
        """Return a task whose target is the fixed point at which x has the sign `x_sign`."""
        target_x = x_sign * (self.beta * (self.rho - 1)) ** 0.5
        return task_type(
            lorenz,
            Box(-force, force),
            dt=0.05,
            start=((9.5, 10.5),) * 3,
            near=[target_x, target_x, self.rho - 1],
            parameters={"sigma": self.sigma, "rho": self.rho, "beta": self.beta},
            **fields,
        )


@component
class LorenzControl(_Lorenz):
    """Stabilise a fixed point of the Lorenz system from partial, noisy observations.

    This is a `FlowControl`, with its reward, of

        dx/dt = sigma (y - x)
        dy/dt = x (rho - z) - y + u
        dz/dt = x y - beta z

    in steps of 0.05. The target is the fixed point at the centre of the wing (lobe) where x > 0.
    Episodes start on the attractor.

    Args:
        sigma: The Prandtl number. Default: 10.0.
        rho: The Rayleigh number, above 1. Default: 28.0.
        beta: The geometric factor. Default: 8 / 3.
        force: The bound on the magnitude of the control input `u`. Default: 5.0.
        sensors: The indices of the observed coordinates. By default only y is observed.
        noise: The standard deviation of the Gaussian measurement noise. Default: 0.3.
        window: The tolerance: the Euclidean distance from the target below which a state is on
            target. Default: 2.0.
        max_steps: The length of an episode. Default: 400.
        control_cost: The weight of the squared control input in the reward. Default: 0.1.
        delay: The number of steps before an action takes effect. Default: 0.
        process_noise: The standard deviation per square root of time of the white noise on each
            coordinate. None omits it.

    Examples:
        >>> import jaxchaos as jc
        >>> spec = jc.LorenzControl(sensors=(0, 1)).spec
        >>> spec.features, spec.actions
        (2, Box(low=[-5.0], high=[5.0]))
    """

    force: float = field(5.0, at_least=0)
    sensors: tuple[int, ...] = (1,)
    noise: float = field(0.3, at_least=0)
    window: float = field(2.0, above=0)
    max_steps: int = field(400, at_least=1, at_most=10**9)
    control_cost: float = field(DEFAULT_CONTROL_COST, at_least=0, kw_only=True)
    delay: int = field(0, at_least=0, at_most=MAX_DELAY, kw_only=True)
    process_noise: float | None = field(None, at_least=0, kw_only=True)

    def validate(self) -> None:
        """Raise `ValueError` if the `FlowControl` with these fields is invalid."""
        self.inner.validate()

    @derived
    def inner(self) -> FlowControl:
        return self._make_flow_task(
            FlowControl,
            x_sign=1,
            force=self.force,
            sensors=self.sensors,
            noise=self.noise,
            window=self.window,
            max_steps=self.max_steps,
            settle=600,
            control_cost=self.control_cost,
            delay=self.delay,
            process_noise=self.process_noise,
        )

    def target(self) -> Array:
        """Compute the fixed point that the task rewards.

        Returns:
            Its coordinates, with shape (1, 3).
        """
        return self.inner.target()


@component
class _LeftWing(FlowControl):
    def reward(self, x: Array, force: Array) -> Array:
        return (x[0] < 0).astype(float)


@component
class LorenzWing(_Lorenz):
    """Keep the Lorenz system on the wing (lobe) where x < 0, after Viquerat's beacon suite.

    The three actions add `-force`, 0 and `force` to dy/dt for a time of 0.05. The reward of a step
    is 1 if it ends with x < 0, and otherwise 0. The observation is (x, y, z), each of which starts
    within 0.5 of 10. `LorenzControl` gives the equations.

    Args:
        sigma: The Prandtl number. Default: 10.0.
        rho: The Rayleigh number, above 1. Default: 28.0.
        beta: The geometric factor. Default: 8 / 3.
        force: The magnitude of the control input. Default: 1.0.
        max_steps: The length of an episode. Default: 500.

    Examples:
        >>> import jaxchaos as jc
        >>> spec = jc.LorenzWing().spec
        >>> spec.features, spec.actions
        (3, 3)
    """

    force: float = field(1.0, at_least=0)
    max_steps: int = field(500, at_least=1, at_most=10**9)

    @derived
    def inner(self) -> Levels:
        task = self._make_flow_task(_LeftWing, -1, self.force, window=1.0, max_steps=self.max_steps)
        return Levels(task, 3)
