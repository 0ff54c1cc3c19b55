"""Conditionals that remain branches under `vmap`, where `lax.cond` would evaluate both sides."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

SIMD_WIDTH = 8  # The number of float32 values in an AVX2 register.


@custom_vmap
def reduce_max_over_batch(value: Array) -> Array:
    """Return the maximum of the scalar `value` over all enclosing `vmap` axes.

    The result is unbatched. For a boolean, it is whether any batch element is true.
    """
    return value


@reduce_max_over_batch.def_vmap
def _reduce_batch_axis(batch_size: int, in_batched: list[bool], values: Array) -> Any:
    return reduce_max_over_batch(values.max()), False


def broadcast_unbatched(tree: Any, in_batched: Any, batch_size: int) -> Any:
    """Give a batch axis to each leaf of `tree` that lacks one, inside a `custom_vmap` rule."""
    return jax.tree.map(
        lambda x, is_batched: x if is_batched else jnp.broadcast_to(x, (batch_size, *x.shape)),
        tree,
        in_batched,
    )


def get_in_axes(in_batched: list[Any]) -> tuple[Any, ...]:
    """Convert the `in_batched` argument of a `custom_vmap` rule to `in_axes` for `jax.vmap`."""
    return tuple(jax.tree.map(lambda is_batched: 0 if is_batched else None, in_batched))


def tree_where(condition: Array, on_true: Any, on_false: Any) -> Any:
    """Apply `jnp.where` to each pair of leaves of two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), on_true, on_false)


def update_where(mask: Array, compute_new: Callable[[], Any], old: Any) -> Any:
    """Return `compute_new()` for the batch elements where `mask` is true, and `old` elsewhere.

    `compute_new` is not executed if `mask` is false for the entire batch.
    """
    return lax.cond(
        reduce_max_over_batch(mask), lambda: tree_where(mask, compute_new(), old), lambda: old
    )


def apply_if_any(update_fn: Callable[[Any], Any], state: Any, condition: Array) -> Any:
    """Return `update_fn(state)` if `condition` is true for any batch element, otherwise `state`.

    This is a loop of zero or one iterations, because XLA copies the operands of a `lax.cond`.
    """
    return lax.while_loop(
        lambda carry: carry[0],
        lambda carry: (jnp.bool(False), update_fn(carry[1])),
        (reduce_max_over_batch(condition), state),
    )[1]
