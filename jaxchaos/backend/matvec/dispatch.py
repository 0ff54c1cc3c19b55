"""Selecting the implementation of `vector @ matrix` for a reservoir's recurrent matrix.

This product is most of the cost of a step. The fastest implementation depends on the platform, on
which operands are batched, and on the density:

    Operands                        CPU                     CUDA            Other
    unbatched                       sliced ELL or dense     `dot`           `dot`
    batched vectors, one matrix     sliced ELL or dense     `dot`           `dot`
    batched matrices                dense                   ELL or `dot`    `dot`
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from jaxchaos.backend.batching import SIMD_WIDTH, get_in_axes, reduce_max_over_batch
from jaxchaos.backend.kernels import compile_as_single_kernel
from jaxchaos.backend.matvec import dense
from jaxchaos.backend.matvec.ell import EllMatrix, SlicedEllMatrix
from jaxchaos.backend.numerics import dot

# The sizes and densities at which sliced ELL is faster than dense, for batched vectors and for one.
_MIN_SLICED_ELL_SIZE, _MAX_SLICED_ELL_DENSITY = 100, 0.25
_MIN_UNBATCHED_SPARSE_SIZE, _MAX_UNBATCHED_SPARSE_DENSITY = 1000, 0.04
_MAX_ELL_SIZE, _MAX_ELL_DENSITY = 740, 0.1  # A larger ELL product is slow to compile.
_MAX_FUSED_MULTIPLICATIONS = 2**22  # A larger dense product calls the library.


class PackedMatrix(NamedTuple):
    """A square matrix in each of the formats that `matvec` may read.

    Attributes:
        padded: The dense matrix, zero-padded to a multiple of `SIMD_WIDTH`.
        bfloat16_pairs: The bfloat16 format.
        sliced_ell: The sliced ELL format, for the CPU. None for a small matrix.
        ell: The ELL format, for CUDA. None for a large matrix.
    """

    padded: Array
    bfloat16_pairs: dense.PackedBfloat16
    sliced_ell: SlicedEllMatrix | None
    ell: EllMatrix | None


def pack_matrix(matrix: Array) -> PackedMatrix:
    size = len(matrix)
    padded = jnp.pad(lax.stop_gradient(matrix), (0, -size % SIMD_WIDTH))
    return PackedMatrix(
        padded,
        dense.PackedBfloat16.from_dense(padded),
        _convert_on("cpu", SlicedEllMatrix, padded, _MAX_SLICED_ELL_DENSITY)
        if size >= _MIN_SLICED_ELL_SIZE
        else None,
        _convert_on("cuda", EllMatrix, padded, _MAX_ELL_DENSITY) if size <= _MAX_ELL_SIZE else None,
    )


def _convert_on(platform: str, sparse_format: Any, matrix: Array, density: float) -> Any:
    """Convert `matrix` on `platform`. Return zeros elsewhere, where the format is never read."""
    convert_fn = functools.partial(sparse_format.from_dense, density=density)
    return lax.platform_dependent(
        matrix,
        default=lambda x: jax.tree.map(jnp.zeros_like, jax.eval_shape(convert_fn, x)),
        **{platform: convert_fn},
    )


@jax.custom_jvp
def matvec(vector: Array, matrix: Array, packed: PackedMatrix, is_needed: Array) -> Array:
    """Return `vector @ matrix`, or an arbitrary value if `is_needed` is false.

    `packed` must be `pack_matrix(matrix)`. Only the derivative reads `matrix` itself.
    """
    size = len(vector)
    return _multiply(jnp.pad(vector, (0, len(packed.padded) - size)), packed, is_needed)[:size]


@functools.partial(matvec.defjvp, symbolic_zeros=True)
def _compute_matvec_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    result = matvec(*primals)
    result_tangent = jnp.zeros_like(result)
    if not isinstance(tangents[0], SymbolicZero):
        result_tangent += matvec(tangents[0], *primals[1:])
    if not isinstance(tangents[1], SymbolicZero):
        result_tangent += dot(primals[0], tangents[1])
    return result, result_tangent


@custom_vmap
def _multiply(*args: Any) -> Array:
    return lax.platform_dependent(*args, cpu=_multiply_unbatched_on_cpu, default=_multiply_by_dot)


@_multiply.def_vmap
def _multiply_batched(batch_size: int, in_batched: list, *args: Any) -> tuple[Array, bool]:
    if in_batched[0] and not in_batched[1].padded:
        return _multiply_shared(*args), True
    in_axes = get_in_axes(in_batched)
    default_fn = jax.vmap(_multiply_by_dot, in_axes)

    def multiply_on_gpu(vectors: Array, packed: Any, is_needed: Array) -> Array:
        """Compile each format once, so that a run's bits do not depend on the rest of its batch."""
        uses_ell = (packed.ell.has_capacity & packed.bfloat16_pairs.is_exact).reshape(-1, 1)
        sums = jax.vmap(lambda x, packed: packed.ell.matvec(x), in_axes[:2])(vectors, packed)
        return lax.cond(
            uses_ell.all(),
            lambda: sums,
            lambda: jnp.where(uses_ell, sums, default_fn(vectors, packed, is_needed)),
        )

    gpu_branch = {"cuda": multiply_on_gpu} if args[1].ell else {}
    cpu_fn = compile_as_single_kernel(jax.vmap(_multiply_dense, in_axes))
    return lax.platform_dependent(*args, cpu=cpu_fn, default=default_fn, **gpu_branch), True


@custom_vmap
def _multiply_shared(*args: Any) -> Array:
    """Multiply a batch of vectors by one matrix."""
    return lax.platform_dependent(*args, cpu=_multiply_shared_on_cpu, default=_shared_dot_fn)


@_multiply_shared.def_vmap
def _multiply_shared_batched(batch_size: int, in_batched: list, *args: Any) -> tuple[Array, bool]:
    """Call the library, since loops with batched trip counts would be many times as slow."""
    return jax.vmap(_shared_dot_fn, get_in_axes(in_batched))(*args), True


def _multiply_by_dot(vector: Array, packed: PackedMatrix, is_needed: Array) -> Array:
    return dot(vector, packed.padded)


_shared_dot_fn = jax.vmap(_multiply_by_dot, (0, None, None))


def _multiply_dense(vector: Array, packed: PackedMatrix, is_needed: Array) -> Array:
    """Use bfloat16 if it is exact for the entire batch. Both formats then give the same bits."""
    is_needed = reduce_max_over_batch(is_needed)
    is_inexact = reduce_max_over_batch(~packed.bfloat16_pairs.is_exact)
    sums = packed.bfloat16_pairs.add_product(
        jnp.zeros_like(vector), vector, is_needed & ~is_inexact
    )
    return dense.add_product(sums, vector, packed.padded, is_needed & is_inexact)


@compile_as_single_kernel
def _multiply_unbatched_on_cpu(vector: Array, packed: PackedMatrix, is_needed: Array) -> Array:
    if not packed.sliced_ell or len(vector) < _MIN_UNBATCHED_SPARSE_SIZE:
        return _multiply_dense(vector, packed, is_needed)
    is_sparse = packed.sliced_ell.entry_count <= _MAX_UNBATCHED_SPARSE_DENSITY * len(vector) ** 2
    sums = packed.sliced_ell.matvec(vector, is_needed & is_sparse)
    return sums + _multiply_dense(vector, packed, is_needed & ~is_sparse)


def _multiply_shared_on_cpu(vectors: Array, packed: PackedMatrix, is_needed: Array) -> Array:
    sums, is_sparse = jnp.zeros_like(vectors), jnp.bool(False)
    if packed.sliced_ell:
        is_sparse = packed.sliced_ell.has_capacity
        sums = compile_as_single_kernel(SlicedEllMatrix.matvec)(
            packed.sliced_ell, vectors, is_sparse
        )
    if len(vectors) * packed.padded.size > _MAX_FUSED_MULTIPLICATIONS:
        return lax.cond(is_sparse, lambda: sums, lambda: dot(vectors, packed.padded))
    return compile_as_single_kernel(dense.add_product)(sums, vectors, packed.padded, ~is_sparse)
