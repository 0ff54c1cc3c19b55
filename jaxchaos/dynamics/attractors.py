"""Sampling the trajectories of a flow, and measuring its attractor."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxchaos.dynamics.integrators import RK4Integrator, find_finite_rows

_TAIL_SAMPLE_COUNT = 200  # On each trajectory.
_MIN_PERIOD_COUNT, _MIN_PEAK_COUNT, _MAX_STRIDE = 3, 12, 64


class Attractor(NamedTuple):
    """The size of the attractor, relative to a target.

    Attributes:
        rms_radius: The RMS distance from the centre of the target of the attractor or, without an
            attractor, of the initial states.
        enclosing_radius: The attractor's largest distance from the target. Infinite without one.
        bounds: The attractor's lowest and highest offset from that centre in each coordinate or,
            without an attractor, the offsets of two initial states, (2, coordinates).
    """

    rms_radius: Array
    enclosing_radius: Array
    bounds: Array


def sample_box(ranges: Any, count: int) -> Array:
    """Return `count` fixed, uniformly random points in the box of (low, high) pairs `ranges`."""
    low, high = jnp.array(ranges, float).T
    uniforms = np.random.default_rng(0).random((count, len(low)))
    return low[None] + jnp.asarray(uniforms) * (high - low)[None]


def sample_periods(
    integrator: RK4Integrator, starts: Array, sample_count: int, peak_count: int
) -> tuple[Array, Array]:
    """Return trajectories and the steps between their samples, raised until they cover several
    periods. A stiff flow needs such a short `dt` that `sample_count` steps may not cover one."""
    min_peak_count = max(_MIN_PERIOD_COUNT * peak_count, _MIN_PEAK_COUNT)

    def is_too_short(carry: tuple[Array, Array]) -> Array:
        trajectories, stride = carry
        is_rising = jnp.diff(trajectories[:, :, 0]) > 0
        is_peak = is_rising[:, :-1] & ~is_rising[:, 1:]
        return (is_peak.sum(1).max() < min_peak_count) & (stride < _MAX_STRIDE)

    def extend_trajectories(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        stride = jnp.maximum(4 * carry[1], 1)
        return integrator.integrate_reference(starts, sample_count, stride), stride

    zeros = jnp.zeros((len(starts), sample_count, starts.shape[1]))
    return lax.while_loop(is_too_short, extend_trajectories, (zeros, jnp.int32(0)))


def get_tail_indices(sample_count: int) -> np.ndarray:
    """Return about 200 evenly spaced indices in the second half of a trajectory."""
    length = sample_count // 2
    return np.arange(sample_count - length, sample_count, length // _TAIL_SAMPLE_COUNT)


def measure_attractor(offsets: Array, start_offsets: Array, tail_distances: Array) -> Attractor:
    """Measure the attractor of some trajectories.

    The tail (second half) of the finite trajectories counts as an attractor if its distance from
    the centre of the target neither grows nor decays.

    Args:
        offsets: The trajectories minus that centre, (trajectories, samples, coordinates).
        start_offsets: The initial states minus that centre, (starts, coordinates).
        tail_distances: Distances from the target at `get_tail_indices`, (trajectories, indices).
    """
    is_finite, length = find_finite_rows(offsets), offsets.shape[1] // 2
    offsets = jnp.where(is_finite[:, None, None], offsets, offsets[jnp.argmax(is_finite)][None])
    tail = offsets[:, -length:]

    def compute_rms_radius(offsets: Array) -> Array:
        return jnp.sqrt((offsets**2).sum(-1).mean())

    start_radius, tail_radius = compute_rms_radius(start_offsets), compute_rms_radius(tail)
    growth = compute_rms_radius(tail[:, length // 2 :]) / compute_rms_radius(tail[:, : length // 2])
    is_stationary = (jnp.abs(jnp.log(growth)) < jnp.log(1.25)) & (tail_radius > 1e-3 * start_radius)
    rms_radius = jnp.where(is_stationary, tail_radius, start_radius)

    # A trajectory that has barely moved is stationary too, but is no evidence of an attractor.
    tail_range = jnp.ptp(tail, axis=1)
    is_oscillating = (jnp.abs(jnp.diff(tail, axis=1)).sum(1) > 3 * tail_range).any()
    is_converged = (tail_range <= 0.01 * jnp.ptp(offsets, axis=1)).all()
    is_attractor = is_stationary & (is_oscillating | is_converged)
    radius = jnp.where(is_finite[:, None], tail_distances, 0).max()
    # A stable periodic target is its own attractor, so measure that one from its centre.
    radius = jnp.where(radius > 0.1 * rms_radius, radius, jnp.linalg.norm(tail, axis=2).max())
    bounds = jnp.stack([tail.min((0, 1)), tail.max((0, 1))])
    return Attractor(
        jnp.where(rms_radius > 0, rms_radius, 1),
        jnp.where(is_attractor, radius, jnp.inf),
        jnp.where(is_stationary, bounds, start_offsets[:2]),
    )
