"""The spectral radius of a matrix: the largest modulus of its eigenvalues.

The estimates use Gelfand's formula, the limit of `|matrix^n vector| ^ (1/n)`. Unlike a general
eigenvalue solver, it runs on every platform.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxchaos.backend.numerics import dot

MAX_DENSE_SIZE = 1000  # Above this size, power iteration costs less than any O(n^3) method.
_SQUARING_COUNT, _MATVEC_COUNT = 11, 48
_POWER_ITERATION_COUNT = 8192
# Weights for the mean log growth. They suppress the initial transient, and average out the
# oscillation that a complex conjugate pair of dominant eigenvalues causes.
_WINDOW = np.sin(np.linspace(0, np.pi, _POWER_ITERATION_COUNT)) ** 4 / (
    3 / 8 * (_POWER_ITERATION_COUNT - 1)
)


def estimate_by_squaring(matrix: Array) -> Array:
    """Estimate the spectral radius by repeated squaring, then power iteration on that power.

    >>> round(float(estimate_by_squaring(jnp.array([[0.0, 4.0], [-1.0, 0.0]]))), 4)
    2.0
    """
    power, initial_log = _normalize(matrix)
    power, squaring_logs = lax.scan(
        lambda x, _: _normalize(dot(x, x)), power, length=_SQUARING_COUNT
    )
    vector = _normalize(power[jnp.argmax(jnp.abs(power).max(axis=1))])[0]
    _, matvec_logs = lax.scan(lambda x, _: _normalize(dot(x, power)), vector, length=_MATVEC_COUNT)
    log_norms = jnp.concatenate(
        [initial_log[None], squaring_logs[:-1], (squaring_logs[-1] + matvec_logs.mean())[None]]
    )
    return jnp.exp(jnp.sum(log_norms / 2.0 ** jnp.arange(_SQUARING_COUNT + 1)))


def estimate_by_power_iteration(matvec: Callable[[Array], Array], size: int) -> Array:
    """Estimate the spectral radius of the linear map `matvec` on vectors of length `size`."""
    _, log_growth = lax.scan(
        lambda x, _: _normalize(matvec(x)),
        jnp.asarray(_make_initial_vector(size)),
        length=_POWER_ITERATION_COUNT,
    )
    return jnp.exp((_WINDOW[1:] * log_growth[1:]).sum())


def compute_on_host(matrix: np.ndarray) -> float:
    """Compute the spectral radius in float64. Float32 fails for a highly non-normal `matrix`."""
    from scipy import sparse

    size = len(matrix)
    if size <= MAX_DENSE_SIZE or np.count_nonzero(matrix) > size**3 / _POWER_ITERATION_COUNT / 4:
        return np.abs(np.linalg.eigvals(matrix)).max()
    # An edge between strongly connected components affects no eigenvalue, but slows convergence.
    coo: Any = sparse.coo_array(matrix)
    _, component_labels = sparse.csgraph.connected_components(coo, connection="strong")
    coo.data *= component_labels[coo.row] == component_labels[coo.col]
    csr, vector = coo.tocsr(), _make_initial_vector(size)
    log_growth = np.zeros(_POWER_ITERATION_COUNT)
    for iteration in range(_POWER_ITERATION_COUNT):
        if not (norm := np.abs(vector := csr @ vector).max()):
            return 0
        vector, log_growth[iteration] = vector / norm, np.log(norm)
    return np.exp(_WINDOW @ log_growth)


def _make_initial_vector(size: int) -> np.ndarray:
    return np.random.RandomState(0).normal(size=size)


def _normalize(x: Array) -> tuple[Array, Array]:
    """Return `x` divided by its maximum norm, and the logarithm of that norm."""
    norm = jnp.abs(x).max()
    return jnp.where(norm > 0, x / norm, 0), jnp.log(norm)
