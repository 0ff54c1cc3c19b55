"""Coordinates that are angles. `angles` lists their indices along the last axis of an array."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

TWO_PI = 2 * np.pi


def unwrap_angles(x: Array, center: Array | float, angles: tuple[int, ...]) -> Array:
    """Shift each angle of `x` by a multiple of 2 pi, to within pi of `center`."""
    if not angles:
        return x
    is_angle = np.broadcast_to(np.isin(np.arange(x.shape[-1]), angles), x.shape)
    revolutions = jnp.round((x - jnp.broadcast_to(center, x.shape)) / TWO_PI)
    return jnp.where(is_angle, x - TWO_PI * revolutions, x)


def wrap_angles(x: Array, angles: tuple[int, ...]) -> Array:
    """Return `x` with each angle in [-pi, pi]."""
    return unwrap_angles(x, 0.0, angles)


def encode_angles(x: Array, angles: tuple[int, ...]) -> Array:
    """Replace each angle of the vector `x` by its cosine and sine, which are continuous at pi."""
    if not angles:
        return x
    groups = [(jnp.cos(x[i]), jnp.sin(x[i])) if i in angles else (x[i],) for i in range(len(x))]
    return jnp.stack([value for group in groups for value in group])


def decode_angles(encoded: Array, angles: tuple[int, ...]) -> Array:
    """Invert `encode_angles`."""
    if not angles:
        return encoded
    values = []
    for index in range(len(encoded) - len(angles)):
        start = index + sum(angle < index for angle in angles)
        is_angle = index in angles
        values.append(
            jnp.arctan2(encoded[start + 1], encoded[start]) if is_angle else encoded[start]
        )
    return jnp.stack(values)


def evaluate_modulo_angles(
    function: Callable[[Array], Array], x: Array, angles: tuple[int, ...]
) -> Array:
    """Return the vector `function(x)`, with each component that is linear in an angle wrapped.

    The difference of two angles, for example, must not jump by 2 pi when one of them wraps.
    """
    value = function(x)
    if not angles:
        return value

    def find_periods(revolution: Array) -> Array:
        linear_change = jax.jvp(function, (x,), (revolution,))[1]
        is_linear = jnp.isclose(function(x + revolution) - value, linear_change, rtol=0.01, atol=0)
        return jnp.where(is_linear, jnp.abs(linear_change), 0)

    revolutions = TWO_PI * jnp.eye(len(x))[np.array(angles)]
    periods = lax.stop_gradient(jax.vmap(find_periods)(revolutions).max(0))
    return value - periods * jnp.round(value / jnp.where(periods > 0, periods, 1))
