"""Predicates and conversions for the leaves of a pytree: arrays, PRNG keys and tracers."""

from typing import Any

import jax
import numpy as np


def is_concrete(tree: Any) -> bool:
    """Return whether no leaf of `tree` is a tracer."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def to_numpy(array: Any) -> np.ndarray:
    """Return `np.asarray(array)` or, for a typed PRNG key, its key data."""
    return np.asarray(jax.random.key_data(array) if is_key(array) else array)


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key)


def count_bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
