"""Ridge regression from the sufficient statistics X^T X (the Gram matrix) and X^T y."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxchaos.backend.numerics import dot

MIN_JITTER = 1e-5  # Added to the diagonal of a Gram matrix, relative to that diagonal.
JITTER_MARGIN = 3  # Iterative refinement diverges on a matrix that is only just definite.
MIN_PENALTY = 1e-300  # Makes a Gram matrix of zeros definite.


class Ridge(NamedTuple):
    """A factorised ridge regression, which can be solved for any number of targets.

    With `A = X^T X + diag(penalty)`, the weights are `A^-1 X^T y`. A method that receives arrays
    with only `k` features solves the regression on the first `k`, whose factor is a leading block.

    Attributes:
        gram: `X^T X`, with shape (features, features).
        factor: The upper Cholesky factor of `A`.

    Examples:
        >>> inputs, targets = jnp.array([[1.0], [2.0]]), jnp.array([3.0, 6.0])
        >>> ridge = Ridge.from_gram(inputs.T @ inputs, penalty=1.0)
        >>> round(ridge.solve(targets @ inputs).item(), 3)
        2.5
    """

    gram: Array
    factor: Array

    @classmethod
    def from_gram(cls, gram: Array, penalty: Array | float) -> "Ridge":
        """Factorise `gram` with a `penalty` of shape () or (features,).

        Rounding can leave a Gram matrix indefinite. The jitter is therefore multiplied by 10 until
        the factorisation succeeds with the regularisation divided by `JITTER_MARGIN`.
        """

        def compute_factor(jitter: Array, scale: float) -> Array:
            # LAPACK is column-major, so these transposes avoid copies rather than cause them.
            matrix = gram + scale * jnp.diag(penalty + jitter * jnp.diag(gram))
            return lax.linalg.cholesky(matrix.T, symmetrize_input=False).T

        def is_indefinite(jitter: Array) -> Array:
            return ~(compute_factor(jitter, 1 / JITTER_MARGIN)[-1, -1] > 0) & (jitter < 1)

        jitter = lax.while_loop(is_indefinite, lambda x: 10 * x, jnp.asarray(MIN_JITTER, float))
        return cls(gram, compute_factor(jitter, 1))

    def solve(self, xty: Array) -> Array:
        """Return the weights for `xty`. Both have shape (features,) or (targets, features)."""
        size = xty.shape[-1]
        return cho_solve((self.factor[:size, :size].T, True), xty.T).T

    def refine(self, weights: Array, residual_xty: Array) -> Array:
        """Return the weights for the targets `X weights + residuals`, given `X^T residuals`.

        A row that is in `gram` but has no residual keeps its current prediction as its target.
        """
        size = weights.shape[-1]
        return self.solve(residual_xty + dot(weights, self.gram[:size, :size]))

    def sample_weight_errors(self, noise: Array) -> Array:
        """Transform unit-variance `noise` (samples, features) to samples of covariance `A^-1`.

        The mean square of their products with `x` estimates the leverage `x^T A^-1 x`, at a cost
        that is linear in the number of features.
        """
        size = noise.shape[-1]
        return solve_triangular(self.factor[:size, :size].T, noise.T, lower=True, trans=1).T


def solve_ridge_in_float64(gram: np.ndarray, xty: np.ndarray, penalty: float) -> np.ndarray:
    """Solve the regression of `Ridge` on the host, for penalties that float32 cannot resolve.

    `penalty` is multiplied by 10 until the factorisation succeeds.

    Args:
        gram: `X^T X`, with shape (features, features).
        xty: (targets, features), which is also the shape of the result.
        penalty: The value to add to the diagonal of `gram`.

    Examples:
        >>> solve_ridge_in_float64(np.array([[5.0]]), np.array([[15.0]]), 1.0).round(3)
        array([[2.5]])
    """
    while np.isfinite(penalty):
        matrix = gram + 0.0
        matrix[np.diag_indices(len(gram))] += penalty
        factor, status = scipy.linalg.lapack.dpotrf(
            matrix.T, lower=True, clean=False, overwrite_a=True
        )
        if status == 0:
            return scipy.linalg.cho_solve((factor, True), xty.T, check_finite=False).T
        penalty = max(10 * penalty, np.finfo(float).eps * gram.diagonal().max(), MIN_PENALTY)
    raise ValueError("gram is not finite")
