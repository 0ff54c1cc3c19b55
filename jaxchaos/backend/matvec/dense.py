"""Dense vector-matrix products, as loops that the CPU backend can fuse into a training step.

XLA's library product is no faster at these sizes, and would split the training loop into dozens of
tasks for which its threads contend.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxchaos.backend.rows import take_row

_BLOCK_SIZE = 4  # The number of matrix rows that one loop iteration accumulates.
_HIGH_BITS_MASK = np.uint32(0xFFFF0000)


def round_to_bfloat16(matrix: Array) -> Array:
    """Round `matrix` to values that `PackedBfloat16` holds exactly. Float64 is left unchanged."""
    return matrix if matrix.dtype == jnp.float64 else lax.reduce_precision(matrix, 8, 7)


class PackedBfloat16(NamedTuple):
    """A matrix with two bfloat16 entries in each 32-bit word.

    The product is limited by memory bandwidth when a run does not share its matrix.

    Attributes:
        first_pairs: Rows 0 and 1 of each block of four, of shape (rows / 4, columns).
        second_pairs: Rows 2 and 3 of each block, of the same shape.
        is_exact: Whether the packed values equal those of the original matrix.
    """

    first_pairs: Array
    second_pairs: Array
    is_exact: Array

    @classmethod
    def from_dense(cls, matrix: Array) -> "PackedBfloat16":
        rounded = lax.reduce_precision(matrix, 8, 7)
        bits = lax.bitcast_convert_type(rounded.astype(jnp.float32), jnp.uint32)
        first, second = (bits[k::_BLOCK_SIZE] | bits[k + 1 :: _BLOCK_SIZE] >> 16 for k in (0, 2))
        return cls(first, second, (rounded == matrix).all())

    def add_product(self, sums: Array, vector: Array, is_enabled: Any) -> Array:
        """Return `sums + vector @ matrix` if `is_enabled`, otherwise `sums`."""

        def unpack_block(index: Array) -> list[Array]:
            words = take_row(self.first_pairs, index), take_row(self.second_pairs, index)
            rows = [row for word in words for row in (word & _HIGH_BITS_MASK, word << 16)]
            return [lax.bitcast_convert_type(row, jnp.float32) for row in rows]

        return _accumulate_blocks(sums, vector, unpack_block, is_enabled)


def add_product(sums: Array, vector: Array, matrix: Array, is_enabled: Any) -> Array:
    """Return `sums + vector @ matrix` if `is_enabled`, otherwise `sums` (zero iterations)."""
    blocks = matrix.reshape(-1, _BLOCK_SIZE, matrix.shape[1])
    return _accumulate_blocks(sums, vector, lambda index: list(take_row(blocks, index)), is_enabled)


def _accumulate_blocks(
    sums: Array, vector: Array, get_block: Callable[[Array], list], is_enabled: Any
) -> Array:
    def add_block(index: Array, sums: Array) -> Array:
        factors = lax.dynamic_slice_in_dim(
            vector, index * _BLOCK_SIZE, _BLOCK_SIZE, -1, allow_negative_indices=False
        )
        for k, row in enumerate(get_block(index)):
            sums += factors[..., k, None] * jnp.broadcast_to(row, sums.shape)
        return sums

    return lax.fori_loop(
        0, vector.shape[-1] // _BLOCK_SIZE * jnp.int32(is_enabled), add_block, sums
    )
