"""Sparse matrices in the ELLPACK (ELL) and sliced ELL formats, for `vector @ matrix`.

A matrix is sampled inside a compiled program, so its number of non-zeros is unknown when tracing.
Each format therefore has a fixed capacity, and `has_capacity` says whether it was sufficient.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxchaos.backend.batching import SIMD_WIDTH
from jaxchaos.backend.numerics import sum_interleaved
from jaxchaos.backend.rows import take_row

# With shorter segments, LLVM fully unrolls the loop over a batch of 8 instead of vectorising it.
_SEGMENT_LENGTH = 24


class SlicedEllMatrix(NamedTuple):
    """The CPU format: each column's non-zeros, split into zero-padded segments of equal length.

    Attributes:
        row_indices: Shape (capacity, _SEGMENT_LENGTH).
        values: Shape (capacity, _SEGMENT_LENGTH).
        column_indices: The column of each segment, of shape (capacity,).
        segment_count: The number of segments that the matrix requires.
    """

    row_indices: Array
    values: Array
    column_indices: Array
    segment_count: Array

    @classmethod
    def from_dense(cls, matrix: Array, density: float) -> "SlicedEllMatrix":
        """Convert `matrix`, with the capacity for a fraction `density` of non-zeros."""
        size = len(matrix)
        capacity = size + math.ceil(density * size**2 / _SEGMENT_LENGTH)
        counts = ((matrix != 0).sum(0, dtype=jnp.int32) + _SEGMENT_LENGTH - 1) // _SEGMENT_LENGTH
        ends = lax.scan(lambda end, count: (end + count, end + count), jnp.int32(0), counts)[1]
        coo = _to_coo(matrix, (ends - counts) * _SEGMENT_LENGTH, 1, capacity * _SEGMENT_LENGTH)
        row_indices, column_indices, values = (x.reshape(capacity, _SEGMENT_LENGTH) for x in coo)
        return cls(row_indices, values, column_indices[:, 0], ends[-1])

    @property
    def has_capacity(self) -> Array:
        """Whether the capacity holds every non-zero."""
        return self.segment_count <= len(self.column_indices)

    @property
    def entry_count(self) -> Array:
        """The number of entries that a product reads, padding included."""
        return self.segment_count * _SEGMENT_LENGTH

    def matvec(self, vector: Array, is_enabled: Any) -> Array:
        """Return `vector @ matrix` if `is_enabled`, otherwise zeros.

        `vector` may have a leading batch axis. It is transposed to be contiguous, so that each
        non-zero costs one SIMD operation for the entire batch.
        """
        padding = [(0, 0), *((0, -size % SIMD_WIDTH) for size in vector.shape[:-1])]
        transposed = jnp.pad(vector.T, padding)
        # XLA's bounds checks would double the work. It removes them if the index is masked to the
        # operand's length, so that length is padded to a power of two.
        index_mask = 2 ** (len(transposed) - 1).bit_length() - 1
        zeros = jnp.zeros((index_mask + 1, *transposed.shape[1:]), transposed.dtype)
        inputs = lax.dynamic_update_slice_in_dim(zeros, transposed, 0, 0)

        def add_segment(segment: Array, sums: Array) -> Array:
            def get_entry(array: Array, k: int) -> Array:
                return lax.dynamic_slice(
                    array, (segment, k), (1, 1), allow_negative_indices=False
                ).reshape(())

            column = jnp.int32(take_row(self.column_indices, segment))
            terms = [take_row(sums, column)]
            for k in range(_SEGMENT_LENGTH):
                row = jnp.int32(get_entry(self.row_indices, k))
                if index_mask < np.iinfo(self.row_indices.dtype).max:
                    row &= index_mask
                terms.append(take_row(inputs, row) * get_entry(self.values, k))
            return lax.dynamic_update_index_in_dim(
                sums, sum_interleaved(terms), column, 0, allow_negative_indices=False
            )

        # The loop's index takes this dtype, and `dynamic_slice` needs it to match that of `k`.
        trip_count = (self.segment_count * is_enabled).astype(int)
        sums = lax.fori_loop(0, trip_count, add_segment, jnp.zeros_like(transposed))
        return sums.T[tuple(map(slice, vector.shape))]


class EllMatrix(NamedTuple):
    """The GPU format: each column's non-zeros, zero-padded to a common length.

    Attributes:
        row_indices: Shape (length, columns).
        values: Shape (length, columns), in bfloat16.
        has_capacity: Whether no column has more than `length` non-zeros.
    """

    row_indices: Array
    values: Array
    has_capacity: Array

    @classmethod
    def from_dense(cls, matrix: Array, density: float) -> "EllMatrix":
        """Convert `matrix`, with a length that one column in 10^9 exceeds at `density`."""
        size, mean_count = len(matrix), density * len(matrix)
        length = min(math.ceil(mean_count + 6 * math.sqrt(mean_count) + 3), size)
        row_indices, _, values = _to_coo(matrix, jnp.arange(size), size, length * size)
        return cls(
            row_indices.reshape(length, size),
            values.reshape(length, size).astype(jnp.bfloat16),
            (matrix != 0).sum(0).max() <= length,
        )

    def matvec(self, vector: Array) -> Array:
        return sum_interleaved(
            [
                vector.at[indices].get(mode="promise_in_bounds") * values
                for indices, values in zip(self.row_indices, self.values, strict=True)
            ]
        )


def _to_coo(
    matrix: Array, offsets: Array, stride: int, capacity: int
) -> tuple[Array, Array, Array]:
    """Return the row indices, column indices and values of the non-zeros, each of size `capacity`.

    The k-th non-zero of column j has the index `offsets[j] + k * stride`. Unused values are zero.
    """
    size = len(matrix)

    def insert_row(row: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        flat_indices, write_indices = carry
        is_nonzero = take_row(matrix, row) != 0
        row_flat_indices = row * size + jnp.arange(size, dtype=jnp.int32)
        flat_indices = flat_indices.at[jnp.where(is_nonzero, write_indices, capacity)].set(
            row_flat_indices, mode="drop", wrap_negative_indices=False
        )
        return flat_indices, write_indices + stride * is_nonzero

    initial_carry = jnp.full(capacity, size**2, jnp.int32), offsets.astype(jnp.int32)
    flat_indices, _ = lax.fori_loop(jnp.int32(0), jnp.int32(size), insert_row, initial_carry)
    values = matrix.ravel().at[flat_indices].get(mode="fill", fill_value=0)
    row_indices, column_indices = (
        (x % size).astype(np.min_scalar_type(size - 1))
        for x in (flat_indices // size, flat_indices)
    )
    return row_indices, column_indices, values
