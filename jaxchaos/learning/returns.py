"""Discounted returns."""

import jax.numpy as jnp
from jax import Array, lax

MAX_HORIZON = 1e6  # Replaces 1 / (1 - discount) where the discount is 1.


def compute_lambda_returns(
    rewards: Array, next_values: Array, discounts: Array, trace_decays: Array
) -> Array:
    """Compute Peng's λ-returns.

        G[t] = reward[t] + discount[t] * (V[t] + trace_decay[t] * (G[t + 1] - V[t]))

    All arguments and the result broadcast to shape (steps, ...).

    Args:
        rewards: The reward of each transition.
        next_values: `V`, the value of the state after each transition.
        discounts: The discount of each transition, which is 0 at a termination.
        trace_decays: λ for each transition. The last must be 0.

    Examples:
        >>> ones = jnp.ones(2)
        >>> compute_lambda_returns(ones, 10 * ones, ones / 2, jnp.array([0.5, 0])).tolist()
        [5.0, 6.0]
    """

    def step_backward(next_return: Array, terms: tuple[Array, Array]) -> tuple[Array, Array]:
        return (terms[0] + terms[1] * next_return,) * 2

    bootstrap_terms = rewards + discounts * (1 - trace_decays) * next_values
    terms = bootstrap_terms, discounts * trace_decays
    return lax.scan(step_backward, jnp.zeros_like(bootstrap_terms[0]), terms, reverse=True)[1]


def compute_constant_return(reward: Array, discount: Array | float) -> Array:
    """Compute the discounted return of receiving `reward` at every step of an infinite horizon."""
    return reward / jnp.maximum(1 - discount, 1 / MAX_HORIZON)
