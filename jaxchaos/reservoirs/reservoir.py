"""The reservoir: a fixed recurrent network that maps an observation history to features."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.backend import threefry
from jaxchaos.backend.kernels import prevent_fusion
from jaxchaos.backend.numerics import dot, project, sample_uniform_weights
from jaxchaos.core.components import component, field
from jaxchaos.reservoirs.recurrent import RecurrentMatrix
from jaxchaos.reservoirs.wirings import MAX_UNITS, Random, Wiring


@component
class MixedTimeScales:
    """Leaky-integrator units, with time constants spaced logarithmically from 1 to `slowest`.

        activity += (tanh(drive) - activity) / time_constant

    The leak is not applied at an episode's first step, so slow units retain its first observation.

    Args:
        share: Fraction of the units that are leaky. Default: 0.5.
        slowest: Largest time constant, in steps. Default: 70.0.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.ChaoticQ(leak=jc.MixedTimeScales(slowest=200))
        ChaoticQ(leak=MixedTimeScales(slowest=200.0))
    """

    share: float = field(0.5, above=0, at_most=1)
    slowest: float = field(70.0, at_least=1)

    def __call__(self, activity: Array, target: Array, is_first: Array | bool) -> Array:
        units = len(activity)
        exponent = jnp.maximum(1 - (jnp.arange(units) + 0.5) / units / self.share, 0)
        leak_rate = jnp.exp(-exponent * jnp.log(self.slowest))
        return _interpolate(activity, target, jnp.maximum(leak_rate, is_first))


@prevent_fusion  # If XLA fuses this with the preceding tanh, it vectorises neither.
def _interpolate(start: Array, end: Array, fraction: Array) -> Array:
    return start + fraction * (end - start)


class ReservoirWeights(NamedTuple):
    """Each matrix is indexed by (source, target unit)."""

    recurrent: RecurrentMatrix  # (units, units), of spectral radius 1 unless given unscaled.
    input: Array  # (inputs, units), in [-1, 1].
    feedback: Array  # (outputs, units), in [-1, 1].


@component
class Reservoir:
    """An echo state network without a readout, for use as a field of any agent.

        activity = tanh(gain * W_rec activity + W_in observation + W_fb outputs)

    The agent keeps the result of `build` in its weights, and `activity`, the reservoir state, in
    its state.

    Args:
        units: Number of units, up to 10,000. Default: 200.
        gain: Spectral radius of `gain * W_rec`. Default: 1.4.
        wiring: Topology of `W_rec`; `Random()` by default.
        density: Connection probability of a `Random` wiring. Default: 0.1.
        input_scale: `W_in` is uniform within this of zero. Default: 1.0.
        input_density: Fraction of non-zero entries in `W_in`. Default: 0.5.
        feedback_scale: `W_fb` is uniform within this of zero. Default: 1.0.
        feedback_density: Fraction of non-zero entries in `W_fb`. Default: 0.5.
        layers: Number of stacked sub-reservoirs that the units are divided into. The input reaches
            the first, and each drives the next. Needs a `Random` wiring. Default: 1.
        leak: Leak rates of the units. None makes no unit leaky.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import jaxchaos as jc
        >>> reservoir = jc.Reservoir(units=50, wiring=jc.Ring())
        >>> weights = jax.jit(lambda key: reservoir.build(key, inputs=3))(jax.random.key(0))
        >>> jax.jit(reservoir.step)(weights, np.zeros(50), np.ones(3)).shape
        (50,)
    """

    units: int = field(200, at_least=1, at_most=MAX_UNITS)
    gain: float = field(1.4, at_least=0)
    wiring: Wiring = Random()
    density: float = field(0.1, above=0, at_most=1)
    input_scale: float = field(1.0, at_least=0)
    input_density: float = field(0.5, at_least=0, at_most=1)
    feedback_scale: float = field(1.0, at_least=0)
    feedback_density: float = field(0.5, at_least=0, at_most=1)
    layers: int = field(1, at_least=1)
    leak: MixedTimeScales | None = None

    @classmethod
    def from_agent(cls, agent: Any, **overrides: Any) -> "Reservoir":
        """Create a reservoir from the fields of an agent that have the same names.

        Args:
            agent: The object to read. A field that is missing or None keeps its default.
            **overrides: Fields that take precedence over the agent's.

        Returns:
            The reservoir.
        """
        values = {x.name: getattr(agent, x.name, None) for x in dataclasses.fields(cls)}
        return cls(**{name: x for name, x in values.items() if x is not None} | overrides)

    def validate(self) -> None:
        """Raise `ValueError` if `units`, `layers` and `wiring` are incompatible."""
        if self.layers > self.units:
            raise ValueError(
                f"units={self.units} cannot fill layers={self.layers}: each layer needs a unit"
            )
        if self.layers > 1 and not isinstance(self.wiring, Random):
            raise ValueError(f"layers={self.layers} needs the wiring Random, not {self.wiring!r}")
        self.wiring.check(self.units)

    def build(self, key: Array, inputs: int, outputs: int = 0) -> ReservoirWeights:
        """Sample the fixed weights.

        Args:
            key: PRNG key.
            inputs: Length of a vector observation, or the number of states: `spec.inputs`.
            outputs: Number of values that are fed back. Default: 0.

        Returns:
            The weights `recurrent`, `input` of shape (inputs, units), and `feedback` of shape
            (outputs, units). `recurrent.matrix` is indexed by (source unit, target unit).
        """
        keys = threefry.split(key, 3)
        layer = np.arange(self.units) * self.layers // self.units
        layer_offset = jnp.subtract(layer[:, None], layer[None])  # Target's minus source's.
        density: Any = self.density
        if self.layers > 1:
            density = density * ((layer_offset == 0) | (layer_offset == 1))
        return ReservoirWeights(
            self.wiring.build(keys[0], self.units, density),
            sample_uniform_weights(keys[1], inputs, self.units, self.input_density * (layer == 0)),
            sample_uniform_weights(keys[2], outputs, self.units, self.feedback_density),
        )

    def step(
        self,
        weights: ReservoirWeights,
        activity: Array,
        observation: Array,
        outputs: Array | None = None,
        first: Array | bool = False,
    ) -> Array:
        """Advance the reservoir state by one step.

        Args:
            weights: The result of `build`.
            activity: The previous state, of shape (units,).
            observation: A vector of shape (inputs,), or a state index.
            outputs: Values to feed back, of shape (outputs,). None disables feedback.
            first: Whether an episode starts here, so that `activity` and `outputs` are treated as
                zero. Default: False.

        Returns:
            The next state, of shape (units,).
        """
        drive = self.compute_drive(weights, activity, observation, outputs, first)
        return self.apply_leak(activity, jnp.tanh(drive), first)

    def compute_drive(
        self,
        weights: ReservoirWeights,
        activity: Array,
        observation: Array,
        outputs: Array | None,
        first: Array | bool,
    ) -> Array:
        """Compute the pre-activation of each unit: the argument of tanh in `step`.

        Args:
            weights: The result of `build`.
            activity: The previous state, of shape (units,).
            observation: A vector of shape (inputs,), or a state index.
            outputs: Values to feed back, of shape (outputs,), or None.
            first: Whether an episode starts here.

        Returns:
            The pre-activations, of shape (units,).
        """
        drive = self.gain * jnp.where(first, 0, weights.recurrent.matvec(activity, first == 0))
        drive += self.input_scale * project(observation, weights.input)
        if outputs is not None:
            drive += self.feedback_scale * dot(jnp.where(first, 0, outputs), weights.feedback)
        # If XLA fuses this sum with the following tanh, the kernel spills registers.
        return prevent_fusion(jnp.asarray)(drive)

    def apply_leak(self, activity: Array, target: Array, first: Array | bool) -> Array:
        """Move each unit towards `target` at its leak rate.

        Args:
            activity: The previous state, of shape (units,).
            target: The output of the activation function, of shape (units,).
            first: Whether an episode starts here.

        Returns:
            The next state, which is `target` if `leak` is None.
        """
        return self.leak(jnp.where(first, 0, activity), target, first) if self.leak else target
