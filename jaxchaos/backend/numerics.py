"""Small numerical routines that agents, tasks and analyses share."""

import functools
import itertools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxchaos.backend import threefry
from jaxchaos.backend.kernels import prevent_fusion
from jaxchaos.backend.rows import MAX_UNROLLED_SIZE, Row, reduce_sum, take_row

_MAX_WEIGHTS_PER_BLOCK = 2**18


def dot(left: Array, right: Array) -> Array:
    """Return `left @ right` at full precision, which is not the default on a GPU or a TPU."""
    if left.ndim == 1 and len(left) <= MAX_UNROLLED_SIZE:  # Too small for a separate kernel.
        return reduce_sum([left[i] * right[i] for i in range(len(left))])
    return lax.platform_dependent(
        left, right, cpu=jnp.dot, default=lambda a, b: jnp.dot(a, b, precision="highest")
    )


def project(observation: Array, weights: Array) -> Array:
    """Return `observation @ weights`, treating a scalar observation as a one-hot index."""
    return dot(observation, weights) if jnp.ndim(observation) else take_row(weights, observation)


def sample_uniform_weights(
    key: Array, row_count: int, column_count: int, density: Any = None
) -> Array:
    """Sample a matrix with entries uniform on [-1, 1], each non-zero with probability `density`.

    `density` is a scalar, an array that broadcasts to the matrix, or None for a dense matrix. A
    large matrix is sampled in blocks of rows, since sampling needs many times the result's memory.
    """
    block_size = max(min(row_count, _MAX_WEIGHTS_PER_BLOCK // column_count), 1)
    density = None if density is None else jnp.atleast_2d(density)

    @prevent_fusion  # Otherwise XLA compiles the hash again for each use of the weights.
    def sample_block(key: Array, block_index: Any) -> Array:
        return threefry.sample_uniform(
            threefry.fold_in(key, block_index), 2 * block_size * column_count
        )

    def fill_block(block_index: Any, weights: Array) -> Array:
        samples = sample_block(key, block_index).reshape(2, block_size, column_count)
        first_row = block_index * block_size
        values, mask_samples = 2 * samples[0] - 1, samples[1]
        if density is not None:
            block_density = (
                lax.dynamic_slice_in_dim(density, first_row, block_size)
                if len(density) > 1
                else density
            )
            values = jnp.where(mask_samples < block_density, values, 0)
        return lax.dynamic_update_slice_in_dim(weights, values, first_row, 0)

    zeros = jnp.zeros((row_count, column_count))
    if row_count <= block_size:
        return fill_block(0, zeros) if row_count else zeros
    return lax.fori_loop(0, -(-row_count // block_size), fill_block, zeros)


def sample_index(weights: Any, uniform_sample: Array) -> Array:
    """Sample an index with probability proportional to `weights`, by inverting their CDF.

    >>> int(sample_index(jnp.array([1.0, 0.0, 3.0]), 0.3))
    2
    """
    weights = Row.from_values(weights).elements
    if len(weights) > MAX_UNROLLED_SIZE:
        return lax.platform_dependent(
            weights, uniform_sample, cpu=_sample_index_sequential, default=_sample_index_vectorized
        )
    *edges, total = itertools.accumulate(weights)
    return sum((uniform_sample * total >= edge for edge in edges), jnp.int32(0))


def _sample_index_vectorized(weights: Array, uniform_sample: Array) -> Array:
    edges = jnp.cumsum(weights)
    return (uniform_sample * edges[-1] >= edges[:-1]).sum(dtype=jnp.int32)


def _sample_index_sequential(weights: Array, uniform_sample: Array) -> Array:
    """Use two scans, because on the CPU `cumsum` costs several times as much."""

    def scan_weights(threshold: Any, weights: Array) -> tuple[Array, Array]:
        """Return the sum of `weights`, and how many partial sums are at most `threshold`."""

        def add_weight(carry: tuple[Array, Array], weight: Array) -> tuple[Any, None]:
            edge = carry[0] + weight
            return (edge, carry[1] + (threshold >= edge)), None

        return lax.scan(
            add_weight, (jnp.zeros((), weights.dtype), jnp.int32(0)), weights, unroll=8
        )[0]

    return scan_weights(uniform_sample * scan_weights(0, weights)[0], weights[:-1])[1]


def normal(draws: Array) -> Array:
    """Transform uniform samples into standard normal samples.

    This is inverse transform sampling, shifted by the machine epsilon `eps` so that the result is
    finite even where a sample is 0:

        z = sqrt(2) * erfinv(2 * draws - 1 + eps)

    Args:
        draws: Samples uniform on [0, 1), of any shape, such as the `draws` that `Task.step` and
            `Agent.step` receive.

    Returns:
        Standard normal samples with the shape of `draws`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxchaos as jc
        >>> [round(z, 1) for z in jc.normal(jnp.array([0.0, 0.5, 0.975])).tolist()]
        [-5.3, 0.0, 2.0]
    """
    draws = jnp.asarray(draws, float)
    return 2**0.5 * lax.erf_inv(2 * draws - 1 + jnp.finfo(draws.dtype).eps)


def sample_normal(key: Array, *shape: int) -> Array:
    return normal(threefry.sample_uniform(key, *shape))


def sample_orthogonal(key: Array, row_count: int, column_count: int) -> Array:
    """Sample a matrix with orthonormal columns from the Haar distribution."""
    q, r = jnp.linalg.qr(sample_normal(key, row_count, column_count))
    return q * jnp.sign(jnp.diag(r))[None]


def tile_twice(x: Array) -> Array:
    """Return `concatenate([x, x])`, which the CPU backend would copy element by element."""
    copies = prevent_fusion(lambda x: jnp.broadcast_to(x, (2, x.size)))(x.ravel())
    return copies.reshape(2 * len(x), *x.shape[1:])


def sum_interleaved(terms: list[Array]) -> Array:
    """Sum `terms` in four independent accumulators, for instruction-level parallelism."""
    partial_sums = [functools.reduce(jnp.add, terms[k::4]) for k in range(min(len(terms), 4))]
    return functools.reduce(jnp.add, partial_sums)


def add_compensated(total: Any, compensation: Any, term: Any) -> tuple[Any, Any]:
    """Add `term` by Kahan summation, and return the new `total` and `compensation`.

    An uncompensated float32 sum has an error of several per cent after a million terms.
    """
    term = term + compensation
    return total + term, jnp.where(jnp.isfinite(total + term), term - (total + term - total), 0)


def compute_safe_sqrt(x: Array) -> Array:
    """Return `sqrt(x)`, with a derivative of zero at `x == 0`, where the true one is infinite."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))
