"""Keeping batched LAPACK calls out of XLA's CPU thread pool, where they can deadlock.

jaxlib splits a large batch of matrices into tasks for that pool, and blocks until they finish. The
blocked thread may belong to the pool itself. Once all of them do, no task ever runs. Two batches
of a sweep on two cores are enough, and so are two independent factorisations in one program.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core

from jaxchaos.backend.rewriting import transform_equations

_LINALG_PRIMITIVES = {x.name for x in vars(lax.linalg).values() if isinstance(x, core.Primitive)}
LAPACK_PRIMITIVES = frozenset(
    (_LINALG_PRIMITIVES | {"geqrf", "geqp3"}) - {"lu_pivots_to_permutation", "symmetric_product"}
)

# jaxlib does not split a batch whose estimated cost is below 200,000 operations. This limit on
# batch_size * n**3 allows for an estimate of up to 100 * n**3 for each n x n matrix.
_MAX_UNSPLIT_COST = 2000


def serialize_lapack_batches(jaxpr: Any) -> Any:
    """Replace each batched LAPACK call by a loop over batches too small for jaxlib to split."""
    return transform_equations(jaxpr, _make_batch_loop)


def _make_batch_loop(equation: Any) -> Callable[..., Any] | None:
    name = equation.primitive.name
    if name not in LAPACK_PRIMITIVES:
        return None
    shapes = [variable.aval.shape for variable in equation.invars]
    batch_shape = shapes[0][: -1 if name == "tridiagonal_solve" else -2]
    matrix_size = max(size for shape in shapes for size in shape[len(batch_shape) :])
    chunk_size = max(_MAX_UNSPLIT_COST // max(matrix_size, 1) ** 3, 1)
    if math.prod(batch_shape) <= chunk_size:
        return None

    def apply_in_chunks(*operands: Array) -> Any:
        flattened = [lax.collapse(x, 0, len(batch_shape)) for x in operands]
        results = lax.map(
            lambda chunk: equation.primitive.bind(*chunk, **equation.params),
            flattened,
            batch_size=chunk_size,
        )
        return jax.tree.map(lambda x: x.reshape(batch_shape + x.shape[1:]), results)

    return apply_in_chunks
