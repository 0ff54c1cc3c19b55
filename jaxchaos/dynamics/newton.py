"""Newton's method for systems of nonlinear equations."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxchaos.dynamics.state_space import linearize


def find_root_newton(function: Callable[[Array], Array], guess: Array, step_count: int) -> Array:
    """Return the vector after `step_count` Newton steps on `function(x) = 0` from `guess`.

    The caller must check the residual: the result can be any vector, or NaN, if the iteration does
    not converge. An exact root is kept, even if the Jacobian is singular there.
    """

    def take_step(_: Array, x: Array) -> Array:
        residual, jacobian = linearize(function, x)
        return jnp.where((residual == 0).all(), x, x - jnp.linalg.solve(jacobian, residual))

    return lax.fori_loop(0, step_count, take_step, guess)
