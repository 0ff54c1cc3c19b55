"""Control of the Mackey-Glass delay equation, with one action for each oscillation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxchaos.backend.rows import take_row
from jaxchaos.backend.tracing import compute_constant
from jaxchaos.core.components import component, derived, field
from jaxchaos.core.interfaces import Spec, Task
from jaxchaos.envs.wrappers.base import Wrapper
from jaxchaos.envs.wrappers.binned import Binned, Partition

_BURN_IN_CROSSINGS, _INITIAL_STATE_COUNT = 20, 256
_TIMEOUT_DELAYS = 20  # The maximum time between crossings, in units of `delay`.


class Crossing(NamedTuple):
    """The state of `MackeyGlass`: a downward crossing of its Poincaré section."""

    history: Array  # x over the last delay, up to the first sample below the section.
    delayed_x: Array  # x one delay before the crossing.
    overshoot_time: Array  # The time from the crossing to the end of `history`.
    cycle: Array  # The return time since the previous crossing. Infinite after a timeout.


@component
class MackeyGlass(Task):
    """Control the Mackey-Glass delay differential equation on a Poincaré section.

    The equation, which Heun's method integrates, is

        dx/dt = (beta + control) y / (1 + y^10) - decay x,  where y = x(t - delay)

    A step holds the control until x next decreases through `section`. The observation is y at that
    crossing. The reward is 1 if it is within `window` of y at the previous crossing, and otherwise
    0. Episodes start on the attractor.

    Args:
        beta: The production rate. Default: 0.2.
        decay: The decay rate. Default: 0.1.
        delay: The delay, in units of time. Default: 17.
        resolution: The number of integration steps per unit of time. Default: 10.
        section: The value of x that defines the Poincaré section. Default: 0.9.
        controls: The offset of `beta` that each action applies. By default 0, ±0.001 and ±0.002.
        window: The tolerance on the difference between successive observations. Default: 0.004.
        max_steps: The number of crossings in an episode. Default: 200.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.MackeyGlass().action_names
        ('+0', '-0.001', '+0.001', '-0.002', '+0.002')
    """

    beta: float = field(0.2, above=0)
    decay: float = field(0.1, above=0)
    delay: int = field(17, at_least=1, at_most=1000)
    resolution: int = field(10, at_least=1, at_most=1000)
    section: float = field(0.9, above=0)
    controls: tuple[float, ...] = (0.0, -0.001, 0.001, -0.002, 0.002)
    window: float = field(0.004, above=0)
    max_steps: int = field(200, at_least=1, at_most=10**9)

    def flow(self, history: Array, control: Any = 0.0) -> Array:
        """Integrate the equation over one delay (the method of steps).

        Args:
            history: x over one delay with both ends included, (delay * resolution + 1,).
            control: The offset of `beta`. Default: 0.0.

        Returns:
            x over the next delay, with the shape of `history`.
        """
        production = (self.beta + control) * history / (1 + history**10)
        dt = 1 / self.resolution

        def take_heun_step(x: Array, productions: tuple[Array, Array]) -> tuple[Array, Array]:
            slope = productions[0] - self.decay * x
            x = x + dt / 2 * (slope + productions[1] - self.decay * (x + dt * slope))
            return x, x

        _, next_values = lax.scan(take_heun_step, history[-1], (production[:-1], production[1:]))
        return jnp.append(history[-1], next_values)

    def _find_next_crossing(self, previous: Crossing, control: Any) -> Crossing:
        def find_crossings(x: Array) -> Array:
            return (x[:-1] >= self.section) & (x[1:] < self.section)

        delay_count, old_history, new_history = lax.while_loop(
            lambda carry: ~find_crossings(carry[2]).any() & (carry[0] < _TIMEOUT_DELAYS),
            lambda carry: (carry[0] + 1, carry[2], self.flow(carry[2], control)),
            (0, previous.history, self.flow(previous.history, control)),
        )
        index = jnp.argmax(find_crossings(new_history)) + 1  # The first sample below the section.
        fraction = (self.section - new_history[index]) / (
            new_history[index - 1] - new_history[index]
        )
        overshoot_time = fraction / self.resolution
        integrated_time = delay_count * self.delay + index / self.resolution
        return_time = integrated_time + previous.overshoot_time - overshoot_time
        samples = jnp.append(old_history[:-1], new_history)
        return Crossing(
            history=lax.dynamic_slice_in_dim(samples, index, len(new_history)),
            delayed_x=old_history[index] + fraction * (old_history[index - 1] - old_history[index]),
            overshoot_time=overshoot_time,
            cycle=jnp.where(find_crossings(new_history).any(), return_time, jnp.inf),
        )

    @derived
    def starts(self) -> Crossing:
        """The initial states of episodes: 256 successive crossings of the uncontrolled system."""
        return compute_constant(_sample_crossings, self)

    @property
    def action_names(self) -> tuple[str, ...]:
        return tuple(f"{x:+g}" for x in self.controls)

    @property
    def spec(self) -> Spec:
        return Spec(len(self.controls), features=1, max_steps=self.max_steps, reset_draws=1)

    def reset(self, draws: Array) -> Crossing:
        index = (draws[0] * _INITIAL_STATE_COUNT).astype(jnp.int32)
        return jax.tree.map(lambda x: take_row(x, index), self.starts)

    def observe(self, state: Crossing) -> Array:
        return state.delayed_x[None]

    def step(self, state: Crossing, action: Array, draws: Array) -> tuple[Crossing, Array, Array]:
        control = take_row(jnp.array(self.controls, float), action)
        next_state = self._find_next_crossing(state, control)
        is_periodic = jnp.abs(next_state.delayed_x - state.delayed_x) < self.window
        return next_state, is_periodic.astype(float), jnp.bool(False)

    def signals(self, state: Crossing) -> dict[str, Array]:
        return {"x": state.delayed_x[None], "cycle": state.cycle}

    def faults(self, state: Crossing) -> dict[str, Array]:
        message = "the Mackey-Glass system stopped crossing its section: check beta, decay, delay"
        return {message: ~jnp.isfinite(state.cycle)}


def _sample_crossings(env: MackeyGlass) -> Crossing:
    zero = jnp.zeros(())
    _, crossings = lax.scan(
        lambda previous, _: (env._find_next_crossing(previous, 0.0),) * 2,
        Crossing(jnp.full(env.delay * env.resolution + 1, 1.2, float), zero, zero, zero),
        length=_BURN_IN_CROSSINGS + _INITIAL_STATE_COUNT,
    )
    return jax.tree.map(lambda x: x[_BURN_IN_CROSSINGS:], crossings)


@component
class MackeyGlassControl(Wrapper):
    """Stabilise the period-1 orbit of the Mackey-Glass equation from a discrete observation.

    The observation is the index of the bin that contains the observation of `system`.

    Args:
        system: The equation, its controls and its reward. By default `MackeyGlass()`.
        bins: The number of equal bins of `span`. Default: 50.
        span: The range (low, high) that the bins cover. By default (1.08, 1.21).

    Examples:
        >>> import jaxchaos as jc
        >>> spec = jc.MackeyGlassControl(jc.MackeyGlass(max_steps=100)).spec
        >>> spec.states, spec.max_steps
        (50, 100)
    """

    system: MackeyGlass = MackeyGlass()
    bins: int = field(50, at_least=1, at_most=100_000)
    span: tuple[float, ...] = (1.08, 1.21)

    @property
    def inner(self) -> Binned:
        low, high = self.span
        return Binned(self.system, Partition.even(low, high, self.bins))
