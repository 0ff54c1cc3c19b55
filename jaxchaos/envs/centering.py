"""The chain task of Der and Herrmann, "Self-adjusting reinforcement learning"."""

import jax.numpy as jnp
from jax import Array

from jaxchaos.core.components import component, field
from jaxchaos.core.interfaces import Spec
from jaxchaos.envs.finite import FiniteTask


@component
class Centering(FiniteTask):
    """A chain of `2 * radius + 1` states, with a reward for each arrival at its centre.

    The actions are left and right; a move beyond an end leaves the state unchanged. An episode
    starts in a uniformly random state, and ends only at the time limit.

    Args:
        radius: Number of states on each side of the centre. Default: 5.
        max_steps: Time limit of an episode. Default: 50.
        reward: Reward for arriving in the rewarded state. Default: 1.0.
        offset: Shift of the rewarded state to the right: an integer of magnitude up to `radius`.
            It is a float field so that `Changing` and sweeps can vary it. Default: 0.0.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.Centering(radius=3).spec.states
        7
    """

    radius: int = field(5, at_least=1, at_most=10**6)
    max_steps: int = field(50, at_least=1, at_most=10**9)
    reward: float = 1.0
    offset: float = 0.0

    def validate(self) -> None:
        """Raise `ValueError` unless `offset` selects a state of the chain."""
        if self.offset % 1 or abs(self.offset) > self.radius:
            raise ValueError(
                f"Centering.offset must be an integer from {-self.radius} to {self.radius}, "
                f"not {self.offset}"
            )

    action_names = ("left", "right")

    @property
    def spec(self) -> Spec:
        return Spec(2, 2 * self.radius + 1, max_steps=self.max_steps, reset_draws=1)

    def reset(self, draws: Array) -> Array:
        return (draws[0] * self.spec.inputs).astype(jnp.int32)

    def outcome(self, state: Array, action: Array, which: Array) -> tuple[Array, Array, Array]:
        state = jnp.clip(state + 2 * action - 1, 0, 2 * self.radius)
        return state, jnp.where(state == self.radius + self.offset, self.reward, 0), jnp.bool(False)
