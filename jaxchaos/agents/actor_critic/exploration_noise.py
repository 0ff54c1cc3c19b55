"""Exploration noise for continuous actions, with zero mean and a standard deviation near 1."""

from abc import ABC, abstractmethod

import jax.numpy as jnp
from jax import Array

from jaxchaos.backend import threefry
from jaxchaos.backend.numerics import (
    compute_safe_sqrt,
    dot,
    normal,
    sample_normal,
    sample_orthogonal,
)
from jaxchaos.core.components import component, field
from jaxchaos.core.interfaces import PyTree
from jaxchaos.reservoirs.reservoir import Reservoir
from jaxchaos.reservoirs.wirings import Orthogonal

INPUT_SCALE = 0.01  # Large enough to decorrelate episodes, and too small to bias the noise.
ACTIVITY_STD = 0.9  # The approximate standard deviation of a chaotic tanh unit.


class ExplorationNoise(ABC):
    """A noise process with one output for each dimension of the action."""

    def count_samples(self, action_size: int) -> int:
        """Return the number of uniform samples that `step` consumes."""
        return 0

    @abstractmethod
    def build(self, key: Array, input_size: int, action_size: int) -> tuple[PyTree, Array]:
        """Return the weights and the initial state."""

    @abstractmethod
    def step(
        self, weights: PyTree, state: Array, inputs: Array, slow_weight: Array, samples: Array
    ) -> tuple[Array, Array]:
        """Return the next state and the noise, with shape (action_size,).

        `inputs` are the z-scores of the observation, and `samples` are uniform on [0, 1).
        `slow_weight`, in [0, 1], scales the power of an optional low-frequency component.
        """


@component
class Chaos(ExplorationNoise):
    """Deterministic exploration noise for `ChaoticActorCritic`, from a chaotic reservoir.

    Each dimension of the action mixes two projections of the reservoir state, of which one is
    low-pass filtered:

        noise = sqrt(1 - p) * fast + sqrt(p) * slow

    Low-frequency noise explores further, but biases the regression. Its fraction of the power, `p`,
    therefore falls from `slow_share` as the agent's uncertainty falls, and where the effect of an
    action is small against the residuals. No random numbers are consumed.

    Args:
        units: The number of reservoir units. At least two per dimension of the action are used.
            Default: 64.
        gain: The spectral radius, which must be well above 1 for chaos. Default: 4.0.
        time_scale: The time constant of the low-pass filter, in steps. Default: 30.0.
        slow_share: The largest fraction of the power in the filtered component. Default: 0.8.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.ChaoticActorCritic(exploration=jc.Chaos(time_scale=100))
        ChaoticActorCritic(exploration=Chaos(time_scale=100.0))
    """

    units: int = field(64, at_least=32, at_most=2000)
    gain: float = field(4.0, at_least=0)
    time_scale: float = field(30.0, at_least=1)
    slow_share: float = field(0.8, at_least=0, at_most=1)

    def build(self, key: Array, input_size: int, action_size: int) -> tuple[PyTree, Array]:
        keys, reservoir = threefry.split(key, 3), self._make_reservoir(action_size)
        projection = sample_orthogonal(keys[0], reservoir.units, 2 * action_size) / ACTIVITY_STD
        state = sample_normal(keys[1], action_size + reservoir.units)
        return (reservoir.build(keys[2], input_size), projection), state

    def step(
        self, weights: PyTree, state: Array, inputs: Array, slow_weight: Array, samples: Array
    ) -> tuple[Array, Array]:
        reservoir_weights, projection = weights
        slow, activity = jnp.split(state, [projection.shape[1] // 2])
        activity = self._make_reservoir(len(slow)).step(reservoir_weights, activity, inputs)
        fast, innovation = dot(activity, projection).reshape(2, -1)
        slow = _filter_noise(slow, innovation, self.time_scale)
        slow_power = self.slow_share * slow_weight
        noise = compute_safe_sqrt(1 - slow_power) * fast + compute_safe_sqrt(slow_power) * slow
        return jnp.append(slow, activity), noise

    def _make_reservoir(self, action_size: int) -> Reservoir:
        units = max(self.units, 2 * action_size)
        return Reservoir(units, self.gain, Orthogonal(), input_scale=INPUT_SCALE)


@component
class Noise(ExplorationNoise):
    """Gaussian exploration noise for `ChaoticActorCritic`: white, or Ornstein-Uhlenbeck.

        noise[t] = r * noise[t - 1] + sqrt(1 - r^2) * normal,    r = 1 - 1 / time_scale

    Args:
        time_scale: The correlation time, in steps. At 1 the noise is white. Default: 1.0.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.ChaoticActorCritic(exploration=jc.Noise(time_scale=10))
        ChaoticActorCritic(exploration=Noise(time_scale=10.0))
    """

    time_scale: float = field(1.0, at_least=1)

    def count_samples(self, action_size: int) -> int:
        return action_size

    def build(self, key: Array, input_size: int, action_size: int) -> tuple[PyTree, Array]:
        return None, sample_normal(key, action_size)

    def step(
        self, weights: PyTree, state: Array, inputs: Array, slow_weight: Array, samples: Array
    ) -> tuple[Array, Array]:
        return (_filter_noise(state, normal(samples), self.time_scale),) * 2


def _filter_noise(state: Array, innovation: Array, time_scale: float) -> Array:
    """Step a first-order autoregressive filter that preserves the variance of white noise."""
    correlation = 1 - 1 / time_scale
    return correlation * state + jnp.sqrt(1 - correlation**2) * innovation
