"""Online normalisation of vector observations."""

import jax.numpy as jnp

from jaxchaos.core.components import component, field
from jaxchaos.core.interfaces import TimeStep
from jaxchaos.learning.normalization import RunningScale

InputScalingState = RunningScale


@component
class InputScaling:
    """Online normalisation of a vector observation by its running root mean square.

        input = (clip(observation / rms, -10, 10) / sqrt(observation size), bias)

    The input has a norm of about 1 in any units. `rms` is estimated for each dimension, and
    recovers from outliers. Integer observations are not affected.

    Args:
        boost: The gain of this input into a reservoir, relative to that of a one-hot input.
            Default: 12.0.
        bias: The constant that is appended. Without it, a tanh network is an odd function.
            Default: 0.25.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.ChaoticQ(scaling=jc.InputScaling(boost=6)).scaling
        InputScaling(boost=6.0)
    """

    boost: float = field(12.0, at_least=0)
    bias: float = 0.25

    def init(self, features: int) -> InputScalingState:
        """Create the statistics of an empty stream.

        Args:
            features: The size of the observation.

        Returns:
            The initial state.
        """
        return RunningScale.create_empty(features)

    def step(
        self, state: InputScalingState, timestep: TimeStep
    ) -> tuple[InputScalingState, TimeStep]:
        """Update the statistics if `timestep.learn` is true, and normalise the observation.

        Args:
            state: The statistics so far.
            timestep: A step whose observation has shape (features,).

        Returns:
            The next state, and `timestep` with an observation of shape (features + 1,).
        """
        state = state.add_sample(timestep.observation, timestep.learn)
        z_scores = state.standardize(timestep.observation)
        observation = jnp.append(z_scores / len(z_scores) ** 0.5, self.bias)
        return state, timestep._replace(observation=observation)
