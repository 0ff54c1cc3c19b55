"""A pseudospectral solver for the forced Kuramoto-Sivashinsky equation on a periodic domain."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.backend.numerics import dot


class KuramotoSivashinskyDynamics(NamedTuple):
    """The `Dynamics` of `u_t = -u u_x - u_xx - u_xxxx + f`, whose state is u at the grid points.

    A step is one of Cox and Matthews's exponential Runge-Kutta method (ETDRK4).
    """

    modes: np.ndarray  # (points, modes): the orthonormal Hartley basis.
    advection: np.ndarray  # From u^2 at the grid points to the modes of -u u_x.
    actuation: np.ndarray  # From the control to the modes of f.
    propagator: np.ndarray  # The linear growth factor of each mode over half a step.
    half_weights: np.ndarray  # The response of each mode to a constant term over half a step.
    stage_weights: np.ndarray  # (3, modes): of the first, the middle two and the last stage.
    observed_indices: tuple[int, ...]

    def step(self, state: Array, control: Array) -> Array:
        modes, advection, actuation, propagator, half_weights, stage_weights = (
            jnp.asarray(coefficients, float) for coefficients in self[:-1]
        )
        amplitudes, forcing = dot(state, modes), dot(jnp.asarray(control, float), actuation)

        def compute_nonlinear_term(amplitudes: Array) -> Array:
            return forcing + dot(dot(amplitudes, modes.T) ** 2, advection)

        k1 = forcing + dot(state**2, advection)
        midpoint = propagator * amplitudes + half_weights * k1
        k2 = compute_nonlinear_term(midpoint)
        k3 = compute_nonlinear_term(propagator * amplitudes + half_weights * k2)
        k4 = compute_nonlinear_term(propagator * midpoint + half_weights * (2 * k3 - k1))
        increment = stage_weights[0] * k1 + stage_weights[1] * (k2 + k3) + stage_weights[2] * k4
        return dot(propagator**2 * amplitudes + increment, modes.T)

    def observe(self, state: Array) -> Array:
        return state[np.array(self.observed_indices)]


@functools.cache
def make_kuramoto_sivashinsky(
    points: int,
    length: float,
    dt: float,
    actuators: int,
    width: float,
    observed_indices: tuple[int, ...],
) -> KuramotoSivashinskyDynamics:
    """Compute the solver's coefficients. `KuramotoSivashinsky` documents the arguments."""
    # At these sizes, the Hartley transform as a matrix is faster than an FFT.
    angles = 2 * np.pi * np.arange(points) / points
    mode_numbers = np.fft.fftfreq(points, 1 / points)
    phases, wavenumbers = np.outer(angles, mode_numbers), 2 * np.pi * mode_numbers / length
    modes = (np.cos(phases) + np.sin(phases)) / points**0.5
    is_below_nyquist = 2 * abs(mode_numbers) < points
    derivatives = wavenumbers * is_below_nyquist * (np.cos(phases) - np.sin(phases)) / points**0.5
    offsets = np.angle(
        np.exp(1j * (angles - 2 * np.pi * np.arange(actuators)[:, None] / actuators))
    )
    growth = dt * (wavenumbers**2 - wavenumbers**4)

    # These formulas suffer cancellation near z = 0, so they are evaluated as contour integrals.
    z = growth[:, None] + np.exp(1j * np.pi * (np.arange(32) + 0.5) / 32)
    integrands = [
        (np.exp(z / 2) - 1) / z,
        (np.exp(z) * (4 - 3 * z + z**2) - 4 - z) / z**3,
        2 * (np.exp(z) * (z - 2) + 2 + z) / z**3,
        (np.exp(z) * (4 - z) - 4 - 3 * z - z**2) / z**3,
    ]
    weights = dt * np.mean(integrands, 2).real
    actuation = np.exp(-((offsets / width) ** 2) / 2) @ modes
    return KuramotoSivashinskyDynamics(
        modes,
        derivatives / 2,
        actuation,
        np.exp(growth / 2),
        weights[0],
        weights[1:],
        observed_indices,
    )
