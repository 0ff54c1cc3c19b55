"""Periodic orbits of a periodically driven flow, found by multiple shooting."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxchaos.backend import spectral_radius
from jaxchaos.backend.numerics import dot
from jaxchaos.backend.rows import take_row
from jaxchaos.dynamics.angles import wrap_angles
from jaxchaos.dynamics.integrators import find_finite_rows
from jaxchaos.dynamics.newton import find_root_newton
from jaxchaos.dynamics.orbits import POINTS_PER_LOOP, Orbit
from jaxchaos.dynamics.state_space import FlowDynamics, linearize

_SEGMENT_COUNT = 8  # Single shooting cannot resolve a Floquet multiplier over 1,000 in float32.
_SAMPLED_PERIOD_COUNT, _NEWTON_STEPS = 8, 16


def find_driven_orbit(
    dynamics: FlowDynamics,
    control: Array,
    starts: Array,
    near: Array | None,
    drive_period: Any,
    loop_count: int,
) -> Orbit:
    """Find an orbit whose minimal period is `loop_count` times `drive_period`.

    The points of the result are evenly spaced in time from t = 0.

    Args:
        dynamics: The flow.
        control: The control input, which is constant.
        starts: Initial states, whose trajectories give the initial guesses, (starts, coordinates).
        near: Of several orbits, select the one that passes closest to this point. If None, select
            the least unstable one on the attractor, which a chaotic trajectory visits most often.
        drive_period: The period of the field in time.
        loop_count: The number of drive periods in one period of the orbit.
    """
    duration, size, angles = loop_count * drive_period, starts.shape[1], dynamics.angles
    segment_times = duration / _SEGMENT_COUNT * jnp.arange(_SEGMENT_COUNT)
    points_per_segment = POINTS_PER_LOOP * loop_count // _SEGMENT_COUNT

    def integrate(x: Array, time: Array, dt: Any) -> Array:
        substeps = jnp.ceil(dt / dynamics.dt * dynamics.substeps).astype(jnp.int32)
        return dynamics._replace(time=time, dt=dt, substeps=substeps).step(x, control)

    def integrate_segment(x: Array, time: Array) -> Array:
        return integrate(x, time, duration / _SEGMENT_COUNT)

    def compute_defects(flat_nodes: Array) -> Array:
        nodes = flat_nodes.reshape(_SEGMENT_COUNT, size)
        ends = jax.vmap(integrate_segment)(nodes, segment_times)
        return wrap_angles(ends - jnp.roll(nodes, -1, 0), angles).ravel()

    def sample_segment(x: Array, time: Array) -> Array:
        dt = duration / (POINTS_PER_LOOP * loop_count)
        times = time + dt * jnp.arange(points_per_segment)
        return lax.scan(lambda x, time: (integrate(x, time, dt), x), x, times)[1]

    def sample_nodes(x: Array) -> Array:
        times = jnp.tile(segment_times, _SAMPLED_PERIOD_COUNT)
        nodes = lax.scan(lambda x, time: (integrate_segment(x, time), x), x, times)[1]
        return nodes.reshape(_SAMPLED_PERIOD_COUNT, _SEGMENT_COUNT, size)

    def solve_candidate(guess: Array) -> tuple[Array, Array]:
        flat_nodes = find_root_newton(compute_defects, guess.ravel(), _NEWTON_STEPS)
        nodes = wrap_angles(flat_nodes.reshape(guess.shape), angles)
        scale = jnp.ptp(jnp.vstack([nodes, starts]), axis=0)
        scale = jnp.where(scale > 0, scale, scale.max())
        tolerance = 2e-4 * scale + 100 * jnp.finfo(nodes.dtype).eps * jnp.abs(nodes).max(0)
        defects = compute_defects(nodes.ravel()).reshape(nodes.shape)
        is_valid = (jnp.abs(defects) <= tolerance[None]).all()
        for divisor in (x for x in range(1, loop_count) if loop_count % x == 0):
            offset = integrate(nodes[0], segment_times[0], divisor * drive_period) - nodes[0]
            is_valid &= (jnp.abs(wrap_angles(offset, angles)) > 10 * tolerance).any()
        return nodes, is_valid

    def compute_log_multiplier(nodes: Array) -> Array:
        jacobians = jax.vmap(lambda *x: linearize(integrate_segment, *x)[1])(nodes, segment_times)
        monodromy = lax.scan(lambda x, a: (dot(a, x), None), jnp.eye(size), jacobians)[0]
        return jnp.log(spectral_radius.estimate_by_squaring(monodromy))

    def sample_points(nodes: Array) -> Array:
        return jax.vmap(sample_segment)(nodes, segment_times).reshape(-1, size)

    samples = jax.vmap(sample_nodes)(starts)[:, _SAMPLED_PERIOD_COUNT // 2 :]
    samples = samples.reshape(-1, _SEGMENT_COUNT, size)
    # Constant guesses serve a flow without an attractor, and an orbit that is not on it.
    centers = jnp.vstack([starts, starts.mean(0) if near is None else near])
    guesses = jnp.concatenate([samples, jnp.repeat(centers[:, None], _SEGMENT_COUNT, axis=1)])
    candidates, is_valid = jax.vmap(solve_candidate)(guesses)
    orbits = jax.vmap(sample_points)(candidates)

    if near is None:
        costs = _rank_orbits(orbits, jax.vmap(compute_log_multiplier)(candidates), samples)
    else:
        offsets = wrap_angles(orbits - near[None, None], angles)
        costs = jnp.linalg.norm(offsets, axis=2).min(1)
    points = orbits[jnp.argmin(jnp.where(is_valid, jnp.nan_to_num(costs), jnp.inf))]
    return Orbit(points, is_valid.any(), duration=jnp.asarray(duration, float))


def _rank_orbits(orbits: Array, log_multipliers: Array, samples: Array) -> Array:
    """Return a cost that prefers orbits within the range of `samples`, then unstable ones, and then
    a small multiplier. It varies only with the orbit, since chaotic samples depend on rounding."""
    samples = jnp.where(find_finite_rows(samples)[:, None, None], samples, jnp.nan)
    low, high = jnp.nanmin(samples, (0, 1)), jnp.nanmax(samples, (0, 1))
    offsets = jnp.abs(orbits[:, 0] - (low + high)[None] / 2)
    is_inside = (offsets <= 0.6 * (high - low)[None]).all(1)
    heights = jnp.nan_to_num(orbits[:, :, 0].max(1) / jnp.abs(orbits[:, :, 0]).max(1))
    instability = jnp.minimum(jnp.abs(log_multipliers), 100)
    # The height of the first coordinate breaks the tie between mirror images.
    return 400 * ~is_inside + 200 * (log_multipliers <= 0) + instability - 0.05 * heights


def find_point_in_phase(
    points: Array, x: Array, phase: Array, angles: tuple[int, ...]
) -> tuple[Array, Array]:
    """Return the index of the orbit's point at the drive's `phase`, and the offset of `x` from it.

    `phase` is in drive periods. An orbit of several periods has as many points at each phase, of
    which the nearest counts. Points are interpolated linearly.
    """
    position = phase % 1 * POINTS_PER_LOOP
    fraction = position % 1

    def compute_offset(index: Array) -> Array:
        before, after = (take_row(points, (index + k) % len(points)) for k in (0, 1))
        return wrap_angles(x - before - fraction * wrap_angles(after - before, angles), angles)

    indices = position.astype(jnp.int32) + np.arange(0, len(points), POINTS_PER_LOOP, dtype="int32")
    offsets = jax.vmap(compute_offset)(indices)
    nearest = jnp.argmin((offsets**2).sum(1))
    index = take_row(indices, nearest) + (fraction >= 0.5)
    return index % len(points), take_row(offsets, nearest)
