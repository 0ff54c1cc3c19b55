"""The TD error, greedy action masks, and the checks on a task that value-based agents make."""

import jax.numpy as jnp
from jax import Array

from jaxchaos.backend.rows import reduce_max
from jaxchaos.core.interfaces import CONTINUOUS_ACTIONS_HINT, Agent, Spec, TimeStep


def compute_td_error(now: TimeStep, discount: float, next_value: Array, value: Array) -> Array:
    """Return `reward + discount * next_value - value`, or 0 if `now.learn` is False."""
    target = now.reward + jnp.where(now.terminal, 0, discount * next_value)
    return jnp.where(now.learn, target - value, 0)


def get_greedy_mask(values: Array) -> Array:
    """Return 1.0 at each maximum of `values`, and 0.0 elsewhere."""
    return (values == reduce_max(values)).astype(float)


def require_discrete_actions(agent: Agent, spec: Spec) -> None:
    """Raise `ValueError` if the actions of `spec` are continuous."""
    if spec.box:
        raise ValueError(
            f"{type(agent).__name__} needs discrete actions, but {CONTINUOUS_ACTIONS_HINT}"
        )


def require_discrete_states(agent: Agent, spec: Spec) -> None:
    """Raise `ValueError` unless both the observations and the actions of `spec` are discrete."""
    require_discrete_actions(agent, spec)
    if spec.states is None:
        raise ValueError(
            f"{type(agent).__name__} is tabular and needs integer observations, but the task's "
            f"observation is a vector of length {spec.features}: wrap the task in Binned, "
            "or use a network agent such as ChaoticQ"
        )
