"""Finding the fixed points and periodic orbits of maps and flows by Newton's method."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxchaos.backend import spectral_radius
from jaxchaos.dynamics.angles import unwrap_angles, wrap_angles
from jaxchaos.dynamics.integrators import RK4Integrator, find_finite_rows
from jaxchaos.dynamics.newton import find_root_newton
from jaxchaos.dynamics.state_space import Dynamics, linearize

POINTS_PER_LOOP = 256  # In the polyline that represents a flow's periodic orbit.

_MAP_GUESS_COUNT, _MAP_NEWTON_STEPS = 128, 24
_FLOW_GUESS_COUNT, _FLOW_NEWTON_STEPS = 64, 16
_MAP_BURN_IN_STEPS, _MAP_SAMPLE_COUNT = 16, 8  # From each guess, to sample the attractor.
_ROOT_TOLERANCE = 1e-4  # Relative to the range of each coordinate.
_MAX_DISTANCE = 1e30  # Replaces the distance to a sample that is not finite.


class Orbit(NamedTuple):
    """A fixed point or a periodic orbit.

    Attributes:
        points: The states on the orbit, (points, coordinates).
        is_found: Whether the search succeeded. Otherwise `points` is meaningless.
        is_unstable: For a map, whether a Floquet multiplier exceeds 1 in magnitude.
        duration: For a flow's periodic orbit, its period in units of time.
    """

    points: Array
    is_found: Array
    is_unstable: Array | None = None
    duration: Array | None = None

    def get_times(self) -> Array:
        """Return the time at which a flow's orbit reaches each point, or zeros."""
        duration = 0.0 if self.duration is None else self.duration
        return duration / len(self.points) * jnp.arange(len(self.points))


def find_nearest_point(
    points: Array, x: Array, is_polyline: bool, angles: tuple[int, ...] = ()
) -> tuple[Array, Array]:
    """Return the index of the point nearest `x`, and the offset of `x` from it. If `is_polyline`,
    the offset is from the segment between that point and the next, cyclically."""
    offsets = wrap_angles(x[None] - points, angles).T
    if is_polyline and len(points) > 1:
        segments = wrap_angles(jnp.roll(points, -1, 0) - points, angles).T
        fractions = (offsets * segments).sum(0) / (segments**2).sum(0)
        offsets -= jnp.clip(fractions, 0, 1)[None] * segments
    index = jnp.argmin((offsets**2).sum(0))
    return index, offsets[:, index]


def find_map_orbit(
    dynamics: Dynamics, control: Array, period: int, bounds: Any, start: Any, near: Array | None
) -> Orbit:
    """Find a periodic orbit of a system in discrete time.

    Newton's method runs from random points of `start`, and from their images on the attractor.

    Args:
        dynamics: The system.
        control: The control input, which is the same at every step.
        period: The minimal period of the orbit.
        bounds: The box that must contain the orbit, as (low, high) for each coordinate.
        start: The box of the initial guesses, in the same form.
        near: Of several orbits, select the one that passes closest to this point. If None, select
            the one that samples of the attractor bracket most closely or, if they bracket none,
            the closest one: a population model may come very near 0, which is not on its attractor.
    """
    low, high = jnp.array(bounds, float).T
    start_low, start_high = jnp.array(start, float).T

    def iterate_map(x: Array, step_count: int) -> Array:
        return lax.scan(lambda x, _: (dynamics.step(x, control),) * 2, x, length=step_count)[1]

    def evaluate_candidate(guess: Array) -> tuple[Array, Array]:
        x = find_root_newton(lambda x: iterate_map(x, period)[-1] - x, guess, _MAP_NEWTON_STEPS)
        points = iterate_map(x, period)
        return_errors = jnp.abs((points - x[None]) / (high - low)[None]).max(axis=1)
        is_inside = jnp.all((points >= low[None]) & (points <= high[None]))
        is_valid = is_inside & (return_errors[-1] < 1e-4) & jnp.all(return_errors[:-1] > 1e-3)
        offsets = reference_points[None] - points[:, None]  # (period, references, coordinates)
        distances = jnp.nan_to_num(
            jnp.abs(offsets).max(axis=2, keepdims=True), nan=_MAX_DISTANCE, posinf=_MAX_DISTANCE
        )
        margin = 1e-4 * (high - low)[None, None]
        above, below = (
            jnp.where(side > margin, distances, jnp.inf).min(axis=1) for side in (offsets, -offsets)
        )
        scores = jnp.stack([jnp.maximum(above, below).min(), distances.min()])
        return points, jnp.where(is_valid, scores, jnp.inf)

    uniforms = jnp.asarray(np.random.default_rng(0).random((_MAP_GUESS_COUNT, len(low))))
    guesses = start_low[None] + uniforms * (start_high - start_low)[None]
    step_count = _MAP_BURN_IN_STEPS + _MAP_SAMPLE_COUNT
    samples = jax.vmap(lambda x: iterate_map(x, step_count)[_MAP_BURN_IN_STEPS - 1 : -1])(guesses)
    reference_points = samples.reshape(-1, len(low)) if near is None else near[None]
    orbits, scores = jax.vmap(evaluate_candidate)(jnp.concatenate([guesses, samples[:, 0]]))
    bracket_widths, distances = scores.T
    points = orbits[
        jnp.argmin(jnp.where(jnp.isfinite(bracket_widths).any(), bracket_widths, distances))
    ]
    _, monodromy = linearize(lambda x: iterate_map(x, period)[-1], points[0])
    return Orbit(
        points, jnp.isfinite(distances.min()), spectral_radius.estimate_by_squaring(monodromy) > 1
    )


def find_fixed_point(
    field: Callable[[Array], Array],
    trajectories: Array,
    near: Array | None,
    angles: tuple[int, ...],
) -> Orbit:
    """Find the zero of `field` that is closest to `near` or, if that is None, to the median of
    `trajectories`, which have shape (trajectories, samples, coordinates)."""
    center = jnp.nanmedian(trajectories, (0, 1)) if near is None else near
    guesses = jnp.concatenate([center[None], trajectories[:, 0], _select_guesses(trajectories)])
    # Each coordinate has its own tolerances. Later states may have grown without bound.
    early_states = trajectories[:, :4].reshape(-1, trajectories.shape[2])
    early_states = early_states if near is None else jnp.vstack([early_states, near])

    def find_max_magnitude(values: Array) -> Array:
        return jnp.where(jnp.isfinite(values), jnp.abs(values), 0).max(0)

    typical_rate = find_max_magnitude(jax.vmap(field)(early_states))
    rounding = 4 * jnp.finfo(trajectories.dtype).eps * find_max_magnitude(early_states)

    def is_root(x: Array) -> Array:
        residual, jacobian = linearize(field, x)
        residual_rounding = (jnp.abs(jacobian) * rounding[None]).sum(1)
        is_small = jnp.abs(residual) <= _ROOT_TOLERANCE * typical_rate + residual_rounding
        # A field that only tends to zero has small residuals, but long Newton steps.
        inverse = jnp.linalg.inv(jacobian)
        step = jnp.abs((inverse * residual[None]).sum(1))
        step_rounding = (jnp.abs(inverse) * residual_rounding[None]).sum(1)
        scale = find_max_magnitude(early_states - x[None])
        is_converged = step <= _ROOT_TOLERANCE * scale + step_rounding
        return ((residual == 0).all() | (is_small & is_converged).all()) & jnp.isfinite(x).all()

    roots = jax.vmap(lambda x: find_root_newton(field, x, _FLOW_NEWTON_STEPS))(guesses)
    roots = unwrap_angles(roots, center, angles)
    is_valid = jax.vmap(is_root)(roots)
    distances = jnp.nan_to_num(jnp.linalg.norm(roots - center[None], axis=1))  # May overflow.
    return Orbit(roots[jnp.argmin(jnp.where(is_valid, distances, jnp.inf))][None], is_valid.any())


def find_flow_orbit(
    integrator: RK4Integrator,
    trajectories: Array,
    near: Array | None,
    peak_count: int,
    timeout_steps: Any,
    angles: tuple[int, ...],
) -> Orbit:
    """Find a periodic orbit of a flow, as a fixed point of its Poincaré map.

    The Poincaré section is the set of peaks (local maxima) of the first coordinate. The points of
    the result begin at the highest peak.

    Args:
        integrator: The flow.
        trajectories: The source of the initial guesses, (trajectories, samples, coordinates).
        near: Of several orbits, select the one that passes closest to this point. If None, select
            the one with the shortest period within the range of `trajectories`.
        peak_count: The number of peaks in one period.
        timeout_steps: The maximum number of steps from one peak to the next.
        angles: The coordinates in which the orbit may close after whole revolutions.
    """
    is_finite = find_finite_rows(trajectories)
    trajectories = jnp.where(is_finite[:, None, None], trajectories, trajectories[:, :1])
    low, high = trajectories.min((0, 1)), trajectories.max((0, 1))
    # The scale of a nearly constant coordinate comes from its rounding error.
    scale = jnp.maximum(high - low, 1e4 * jnp.finfo(low.dtype).eps * jnp.abs(high))
    scale = jnp.where(scale > 0, scale, scale.max())

    def integrate_period(x: Array) -> tuple[Array, Array]:
        def advance_to_peak(x: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            x, time = _find_next_peak(integrator, x, timeout_steps)
            return x, (x, time)

        return lax.scan(advance_to_peak, x, length=peak_count)[1]

    def compute_residual(x: Array) -> Array:
        return wrap_angles(integrate_period(x)[0][-1] - x, angles)

    def evaluate_candidate(guess: Array) -> tuple[Array, Array, Array]:
        guess = _find_next_peak(integrator, guess, timeout_steps)[0]
        x = find_root_newton(compute_residual, guess, _FLOW_NEWTON_STEPS)
        peaks, times = integrate_period(x)
        peaks = unwrap_angles(peaks, x, angles)
        return_errors = (jnp.abs(peaks - x[None]) / scale[None]).max(1)
        duration = times.sum()
        dt = jnp.nan_to_num(duration, posinf=0, neginf=0) / (POINTS_PER_LOOP * peak_count)
        substeps = jnp.clip(jnp.ceil(dt / integrator.dt * integrator.substeps), 1, 1000)
        sampler = integrator._replace(dt=dt, substeps=substeps.astype(jnp.int32))
        peak = unwrap_angles(peaks[jnp.argmax(peaks[:, 0])], (low + high) / 2, angles)
        points = sampler.integrate_trajectory(peak, POINTS_PER_LOOP * peak_count)
        rounding = 100 * jnp.finfo(x.dtype).eps * jnp.abs(x)  # Accumulated over a period.
        is_closed = (jnp.abs(peaks[-1] - x) < 2e-4 * scale + rounding).all()
        is_valid = is_closed & jnp.all(return_errors[:-1] > 2e-3)
        is_valid &= (jnp.ptp(points, 0) > 0.01 * scale).any()  # Otherwise it is a fixed point.
        if near is None:
            is_valid &= jnp.all((peak > low - scale / 10) & (peak < high + scale / 10))
            # The height of the peak breaks the tie between mirror images.
            cost = duration * (1 - 0.01 * (peak[0] - low[0]) / scale[0])
        else:
            cost = jnp.linalg.norm(wrap_angles(points - near[None], angles), axis=1).min()
        return points, duration, jnp.where(is_valid, cost, jnp.inf)

    orbits, durations, costs = jax.vmap(evaluate_candidate)(_select_guesses(trajectories))
    best_index = jnp.argmin(costs)
    return Orbit(
        orbits[best_index], jnp.isfinite(costs[best_index]), duration=durations[best_index]
    )


def _find_next_peak(integrator: RK4Integrator, x: Array, timeout_steps: Any) -> tuple[Array, Array]:
    """Return the state and the time of the first coordinate's next peak after a minimum. The state
    is NaN after `timeout_steps`."""
    field, dt = integrator.field, integrator.dt

    # `phase` counts the stages that have begun: decreasing, increasing, and decreasing again.
    def is_searching(carry: tuple[Array, Array, Array]) -> Array:
        x, step_count, phase = carry
        return (phase < 3) & (step_count < timeout_steps) & jnp.isfinite(x).all()

    def take_step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, step_count, phase = integrator.step(carry[0]), carry[1] + 1, carry[2]
        return x, step_count, phase + ((field(x)[0] > 0) == (phase == 1))

    def refine_peak(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        x, time = carry
        velocity, acceleration = jax.jvp(field, (x,), (field(x),))
        time_to_peak = jnp.clip(-velocity[0] / acceleration[0], -dt, dt)
        return integrator._replace(dt=time_to_peak).step(x), time + time_to_peak

    x, step_count, phase = lax.while_loop(is_searching, take_step, (x, jnp.int32(0), jnp.int32(0)))
    x = jnp.where(phase == 3, x, jnp.nan)
    return lax.fori_loop(0, 4, refine_peak, (x, step_count.astype(x.dtype) * dt))


def _select_guesses(trajectories: Array) -> Array:
    """Return states at distinct times, since trajectories from a small box nearly coincide."""
    index = jnp.arange(_FLOW_GUESS_COUNT)
    trajectory_count, sample_count = trajectories.shape[:2]
    return trajectories[
        index % trajectory_count, (index + 1) * sample_count // _FLOW_GUESS_COUNT - 1
    ]
