"""JAX's default PRNG, reproduced bit for bit in a form that compiles quickly.

On the CPU, JAX lowers each Threefry hash to a loop of eight kernels. A training program has a dozen
hashes, which would be half of its kernels. Unrolled, a hash is one or two kernels, and runs faster.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxchaos.backend.leaves import is_key

PRNG_IMPL = "threefry2x32"
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def fold_in(key: Array, data: Any) -> Array:
    """Return `jax.random.fold_in(key, data)` for a scalar, or a key for each item of a vector."""
    if not _uses_default_prng(key):
        fold = jax.vmap(jax.random.fold_in, (None, 0)) if np.ndim(data) else jax.random.fold_in
        return fold(key, data)
    words = _hash_counters(jax.random.key_data(key), jnp.asarray(data, jnp.uint32))
    return jax.random.wrap_key_data(lax.optimization_barrier(jnp.stack(words, -1)), impl=PRNG_IMPL)


def split(key: Array, count: int) -> Array:
    """Return `jax.random.split(key, count)`."""
    return (
        fold_in(key, np.arange(count)) if _uses_default_prng(key) else jax.random.split(key, count)
    )


def sample_uniform(key: Array, *shape: int) -> Array:
    """Return `jax.random.uniform(key, shape)`."""
    if not _uses_default_prng(key) or jax.enable_x64.value:
        return jax.random.uniform(key, shape)
    high, low = _hash_counters(jax.random.key_data(key), lax.iota(jnp.uint32, math.prod(shape)))
    return ((high ^ low) >> 9).astype(jnp.int32).astype(jnp.float32).reshape(shape) * 2.0**-23


def _uses_default_prng(key: Array) -> bool:
    is_threefry = is_key(key) and jax.random.key_impl(key) == PRNG_IMPL
    return is_threefry and jax.threefry_partitionable.value


@jax.jit
def _hash_counters(key: Array, counters: Array) -> tuple[Array, Array]:
    """Apply the 20 rounds of Threefry-2x32 (Salmon et al., 2011) to the words (0, counter)."""
    keys = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    high, low = jnp.broadcast_to(keys[0], counters.shape), counters + keys[1]
    for block in range(1, 6):
        for rotation in _ROTATIONS[1 - block % 2]:
            high = lax.add(high, low)
            shifted_left = lax.shift_left(low, np.uint32(rotation))
            shifted_right = lax.shift_right_logical(low, np.uint32(32 - rotation))
            low = lax.bitwise_xor(lax.bitwise_or(shifted_left, shifted_right), high)
        high, low = high + keys[block % 3], low + (keys[(block + 1) % 3] + np.uint32(block))
    return high, low
