"""Control of the logistic and Hénon maps, with discrete observations for tabular agents."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxchaos.core.components import component, derived, field
from jaxchaos.core.components.serialization import register_function
from jaxchaos.envs.chaotic.map_control import MapControl
from jaxchaos.envs.wrappers.base import Wrapper
from jaxchaos.envs.wrappers.binned import Binned


@register_function
def logistic(x: Array, r: Any) -> Array:
    """Apply the logistic map."""
    return r * x * (1 - x)


@register_function
def henon(x: Array, a: Any) -> Array:
    """Apply the Hénon map, with b = 0.3."""
    return jnp.array([1 - a * x[0] ** 2 + x[1], 0.3 * x[0]])


@component
class LogisticControl(Wrapper):
    """Stabilise the logistic map on an unstable orbit: the task of the self-adjusting paper.

    This is a `MapControl` of

        x <- (r + control) x (1 - x)

    whose target is by default the fixed point `1 - 1/r`. Episodes start uniformly in [0.05, 0.95].
    The observation is the index of the bin that contains `x`, and the reward is 1 on target.

    Args:
        r: The growth rate. With the largest control added, it must be at most 4. Default: 3.8.
        controls: The offset of `r` that each action applies. By default 0, ±0.05 and ±0.1.
        bins: The number of equal bins of [0, 1]. Default: 200.
        window: The tolerance: the distance from the target below which a state is on target.
            Default: 0.005.
        period: The minimal period of the target, from 1 to 16. Default: 1.
        max_steps: The length of an episode. Default: 50.

    Examples:
        >>> import jaxchaos as jc
        >>> env = jc.LogisticControl()
        >>> env.spec.states, env.action_names
        (200, ('+0', '-0.05', '+0.05', '-0.1', '+0.1'))
    """

    r: float = field(3.8, above=0)
    controls: tuple[float, ...] = (0.0, -0.05, 0.05, -0.1, 0.1)
    bins: int = field(200, at_least=1, at_most=100_000)
    window: float = field(0.005, above=0)
    period: int = field(1, at_least=1, at_most=16)
    max_steps: int = field(50, at_least=1, at_most=10**9)

    def validate(self) -> None:
        """Raise `ValueError` if `r` plus the largest control exceeds 4."""
        if self.r + max(self.controls, default=0) > 4 + 1e-9:
            raise ValueError(
                f"r = {self.r} with the control {max(self.controls)} moves the state out of the "
                "range [0, 1]: r plus the largest control must be at most 4"
            )

    @derived
    def inner(self) -> Binned:
        return MapControl(
            logistic,
            self.r,
            self.controls,
            bounds=((0, 1),),
            start=((0.05, 0.95),),
            period=self.period,
            near=(0.75,),
            window=self.window,
            max_steps=self.max_steps,
        ).binned(self.bins)


@component
class HenonControl(Wrapper):
    """Stabilise the Hénon map on an unstable periodic orbit.

    This is a `MapControl` of

        x, y <- 1 - (a + control) x^2 + y, 0.3 x

    The observation is the index of the grid cell that contains (x, y), within ±1.6 and ±0.48, and
    the reward is 1 on target.

    Args:
        a: The map's parameter. The default is below the classic 1.4, at which controls of 0.02
            already move the state out of the attractor's basin. Default: 1.35.
        controls: The offset of `a` that each action applies. By default 0, ±0.025 and ±0.05.
        bins: The numbers of bins of x and of y. By default 200 and 40.
        window: The tolerance: the distance from the target, in the maximum norm, below which a
            state is on target. Default: 0.02.
        period: The minimal period of the target, from 1 to 16. Default: 1.
        max_steps: The length of an episode. Default: 50.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.HenonControl(bins=(50, 10)).spec.states
        500
    """

    a: float = field(1.35, above=0)
    controls: tuple[float, ...] = (0.0, -0.025, 0.025, -0.05, 0.05)
    bins: tuple[int, ...] = (200, 40)
    window: float = field(0.02, above=0)
    period: int = field(1, at_least=1, at_most=16)
    max_steps: int = field(50, at_least=1, at_most=10**9)

    @derived
    def inner(self) -> Binned:
        return MapControl(
            henon,
            self.a,
            self.controls,
            bounds=((-1.6, 1.6), (-0.48, 0.48)),
            start=((-0.5, 0.5), (-0.1, 0.1)),
            period=self.period,
            window=self.window,
            max_steps=self.max_steps,
        ).binned(self.bins)
