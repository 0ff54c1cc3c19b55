"""A pseudorandom number generator made from the recurrent matrix of a reservoir."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxchaos.backend.numerics import dot
from jaxchaos.reservoirs.reservoir import ReservoirWeights

MULTIPLIER = 29.3  # Large enough that successive states are uncorrelated.
INCREMENT = 0.618  # Prevents a fixed point at zero.


def generate_uniforms(weights: ReservoirWeights, state: Array, *shape: int) -> tuple[Array, Array]:
    """Return the next generator `state` (units,), and samples of `shape` uniform on [0, 1).

    The network runs without input at a high gain, with `x mod 1` as its activation function. Unlike
    a tanh network, it is therefore chaotic for any topology and size.
    """
    matrix, count = weights.recurrent.matrix, math.prod(shape)

    def step(state: Array, _: None) -> tuple[Array, Array]:
        drive = MULTIPLIER * (state + dot(state - 0.5, matrix) / 2) + INCREMENT
        return (jnp.minimum(drive - jnp.floor(drive), 1 - 2**-24),) * 2

    state, rows = lax.scan(step, state, length=-(-count // len(state)))
    return state, rows.ravel()[:count].reshape(shape)
