"""Trimming: finding the constant control input that makes a given state an equilibrium."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxchaos.backend.numerics import dot
from jaxchaos.core.interfaces import Box
from jaxchaos.dynamics.state_space import linearize

_RANDOM_GUESS_COUNT, _GAUSS_NEWTON_STEPS = 6, 24
_RELATIVE_ROUNDING = 1e-5  # Of the terms of the field that the state and the control determine.


class Trim(NamedTuple):
    """The result of `find_trim`.

    Attributes:
        control: The control input within the bounds that comes closest to an equilibrium.
        rate: The rate of change of the state under `control`, (coordinates,).
        is_equilibrium: Whether `rate` is zero within the tolerance.
    """

    control: Array
    rate: Array
    is_equilibrium: Array


def find_trim(
    field: Callable[[Array, Array], Array], x: Array, bounds: Box, tolerance: Array
) -> Trim:
    """Solve `field(x, control) = 0` for `control` by the projected Gauss-Newton method.

    A coordinate's rate counts as zero if moving `x` by the distance `tolerance` would cancel it,
    which allows for a state that was typed with few digits. Of several solutions, the result is
    the one that is smallest relative to `bounds`.
    """
    low, high = jnp.broadcast_arrays(jnp.asarray(bounds.low), jnp.asarray(bounds.high))
    scale = jnp.maximum(-low, high)

    def linearize_residual(control: Array) -> tuple[Array, Array]:
        """Return the rates in units of their tolerances, and the Jacobian for `control / scale`."""
        rate, state_jacobian, control_jacobian = linearize(field, x, control)
        state_jacobian = jnp.nan_to_num(state_jacobian, posinf=0, neginf=0)
        control_jacobian = jnp.nan_to_num(control_jacobian, posinf=0, neginf=0) * scale[None]
        magnitude = dot(jnp.abs(state_jacobian), jnp.abs(x)) + jnp.abs(control_jacobian).sum(1)
        allowed_rate = tolerance * jnp.linalg.norm(state_jacobian, axis=1)
        allowed_rate += _RELATIVE_ROUNDING * jnp.maximum(magnitude, jnp.abs(rate))
        allowed_rate = jnp.where(allowed_rate > 0, allowed_rate, 1)
        return rate / allowed_rate, control_jacobian / allowed_rate[:, None]

    def take_step(_: Array, control: Array) -> Array:
        residual, jacobian = linearize_residual(control)
        gradient = dot(residual, jacobian)
        is_blocked = jnp.where(gradient > 0, control <= low, control >= high)
        step = jnp.linalg.lstsq(jnp.where(is_blocked[None], 0, jacobian), residual)[0]
        return jnp.clip(control - scale * jnp.nan_to_num(step), low, high)

    def evaluate_candidate(guess: Array) -> tuple[Array, Array]:
        control = lax.fori_loop(0, _GAUSS_NEWTON_STEPS, take_step, guess)
        return control, jnp.nan_to_num(jnp.abs(linearize_residual(control)[0]).max(), nan=jnp.inf)

    uniforms = jnp.asarray(np.random.default_rng(0).random((_RANDOM_GUESS_COUNT, len(low))))
    guesses = jnp.vstack([jnp.clip(0, low, high), low[None] + uniforms * (high - low)[None]])
    controls, errors = jax.vmap(evaluate_candidate)(guesses)
    is_valid = errors <= 1
    norms = jnp.linalg.norm(controls / jnp.where(scale > 0, scale, 1)[None], axis=1)
    costs = jnp.where(is_valid.any(), jnp.where(is_valid, norms, jnp.inf), errors)
    control = controls[jnp.argmin(costs)]
    return Trim(control, field(x, control), is_valid.any())
