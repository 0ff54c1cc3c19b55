"""Linear algebra on small matrices, without the library calls that prevent fusing a loop."""

import jax.numpy as jnp
from jax import Array, lax

from jaxchaos.backend.numerics import dot

_MAX_FUSED_PRODUCT_COUNT = 2048


def matmul(left: Array, right: Array) -> Array:
    """Return the product of two matrices at full precision."""
    if left.size * right.shape[1] > _MAX_FUSED_PRODUCT_COUNT:
        return dot(left, right)
    return (left[:, :, None] * right[None]).sum(1)


def solve_positive_definite(matrix: Array, right_side: Array) -> Array:
    """Return `inverse(matrix) @ right_side` by Gauss-Jordan elimination, without pivoting."""

    def eliminate_column(index: Array, rows: Array) -> Array:
        pivot_row = rows[index] / rows[index, index]
        is_pivot = jnp.arange(len(rows)) == index
        return jnp.where(
            is_pivot[:, None], pivot_row[None], rows - jnp.outer(rows[:, index], pivot_row)
        )

    rows = lax.fori_loop(0, len(matrix), eliminate_column, jnp.hstack([matrix, right_side]))
    return rows[:, len(matrix) :]
