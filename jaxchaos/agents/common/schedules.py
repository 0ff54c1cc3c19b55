"""Schedules: time-dependent multipliers of a hyperparameter, which start at 1."""

from abc import ABC, abstractmethod

from jax import Array

from jaxchaos.core.components import component, field
from jaxchaos.core.interfaces import Clock


class Schedule(ABC):
    """Base class of time-dependent multipliers. A subclass implements `__call__(clock)`.

    A schedule multiplies a field, so that the field's initial value can still be swept.

    Examples:
        >>> import jaxchaos as jc
        >>> @jc.component
        ... class Exponential(jc.Schedule):
        ...     rate: float = 0.5
        ...     def __call__(self, clock):
        ...         return self.rate**clock.episode
        >>> Exponential()(jc.Clock(step=70, episode=2, progress=0.1))
        0.25
    """

    @abstractmethod
    def __call__(self, clock: Clock) -> Array | float:
        """Return the scalar multiplier at `clock`."""


@component
class Constant(Schedule):
    """A schedule that is always 1.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.Constant()(jc.Clock(step=70, episode=2, progress=0.5))
        1.0
    """

    def __call__(self, clock: Clock) -> float:
        return 1.0


@component
class Linear(Schedule):
    """Linear interpolation from 1 to `end` over the training budget.

    Args:
        end: The multiplier at the end of the budget. Default: 0.0.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.Linear(end=0.5)(jc.Clock(step=70, episode=2, progress=0.5))
        0.75
    """

    end: float = field(0.0, at_least=0)

    def __call__(self, clock: Clock) -> Array:
        return 1 + (self.end - 1) * clock.progress


@component
class PowerLaw(Schedule):
    """Power-law decay: `(1 + step / time_scale) ** -exponent`.

    Args:
        time_scale: Time scale of the decay, in steps. Default: 1000.0.
        exponent: Decay exponent. Default: 0.5.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.PowerLaw()(jc.Clock(step=3000, episode=2, progress=0.5))
        0.5
    """

    time_scale: float = field(1000.0, above=0)
    exponent: float = field(0.5, at_least=0)

    def __call__(self, clock: Clock) -> Array:
        return (1 + clock.step / self.time_scale) ** -self.exponent
