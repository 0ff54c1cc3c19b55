"""The independent random streams that are derived from the key of a run."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxchaos.backend import threefry
from jaxchaos.backend.leaves import is_key

BUILD_STREAM, AGENT_STREAM, RESET_STREAM, STEP_STREAM = range(4)
EVALUATION_STREAM = 1000  # Gives evaluation initial states that are independent of training's.


def make_key(seed: Any) -> Array:
    """Return a Threefry key. With other generators, a run's samples would depend on its batch."""
    return jax.random.key(seed, impl=threefry.PRNG_IMPL)


def check_key(key: Any) -> Array:
    """Return `key` as a typed key. Raise `TypeError` unless it is a single typed or raw key."""
    if getattr(key, "shape", None) != (() if is_key(key) else (2,)):
        raise TypeError(f"key must be a single PRNG key, such as jax.random.key(0), not {key!r}")
    return key if is_key(key) else jax.random.wrap_key_data(key, impl=threefry.PRNG_IMPL)


def sample_rows(key: Array, stream: int, start: Array, row_count: int, row_size: int) -> Array:
    """Return uniform samples of shape `(row_count, row_size)`, from row `start` of `stream`.

    Each row depends only on `key`, `stream` and its index, however the rows are split over calls.
    """
    if not row_size:
        return jnp.zeros((row_count, 0))
    indices = start + jnp.arange(row_count, dtype=jnp.int32)
    row_keys = threefry.fold_in(threefry.fold_in(key, stream), indices)
    return jax.vmap(lambda row_key: threefry.sample_uniform(row_key, row_size))(row_keys)
