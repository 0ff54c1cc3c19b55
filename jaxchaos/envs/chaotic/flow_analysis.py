"""What a `FlowControl` computes once from its unforced flow: its target, scale and error flags."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxchaos.dynamics.angles import TWO_PI, unwrap_angles, wrap_angles
from jaxchaos.dynamics.attractors import (
    Attractor,
    get_tail_indices,
    measure_attractor,
    sample_box,
    sample_periods,
)
from jaxchaos.dynamics.driven_orbits import find_driven_orbit
from jaxchaos.dynamics.orbits import Orbit, find_fixed_point, find_flow_orbit
from jaxchaos.dynamics.trim import Trim, find_trim

INITIAL_STATE_COUNT = 1024

_TRAJECTORY_COUNT, _TIME_SAMPLE_COUNT = 16, 256
_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 400, 10_000  # On each trajectory.
_WINDOW_FRACTION = 0.05  # The default `window`, as a fraction of `Attractor.rms_radius`.
_SETPOINT_TOLERANCE = 0.1  # As a fraction of `window`.
_MAX_NEAR_OFFSET = 0.1  # As a fraction of the range of `start`, `near` and the attractor.
_PERIODICITY_TOLERANCE = 0.01  # Relative to the field's variation within a period.


class FlowAnalysis(NamedTuple):
    """The result of `compute_flow_analysis`.

    Attributes:
        orbit: The target's points: those of a fixed point, an orbit or a setpoint over an episode.
            An `error` function has none.
        trim: For a constant setpoint, the force that holds it. Otherwise None.
        initial_states: States after the burn-in, (1024, coordinates), or None without one.
        default_window: The `window` of a task that gives none.
        enclosing_radius: The attractor's largest distance from the target. Infinite without one.
        distance_from_near: The distance of the fixed point from `near` if it is large, else 0.
        is_step_too_long: Whether the integrator's step is inaccurate on the sampled trajectories.
        is_drive_aperiodic: Whether the field changes over `drive_period`, or None without one.
        is_angle_aperiodic: Whether it changes over 2 pi in each of `angles`, or None without any.
    """

    orbit: Orbit
    trim: Trim | None
    initial_states: Array | None
    default_window: Array
    enclosing_radius: Array
    distance_from_near: Array
    is_step_too_long: Array
    is_drive_aperiodic: Array | None
    is_angle_aperiodic: Array | None


def compute_flow_analysis(env: Any) -> FlowAnalysis:
    """Simulate the `FlowControl` `env` from random initial states, and find its target."""
    size, dynamics, zero = len(env.start), env.dynamics, env.spec.make_zero_action()
    integrator, starts = dynamics.make_integrator(zero), sample_box(env.start, _TRAJECTORY_COUNT)
    sample_count = 1 + min(max(env.max_steps, _MIN_SAMPLE_COUNT), _MAX_SAMPLE_COUNT)
    stride: Any = 1
    if env.period and not env.is_driven:
        trajectories, stride = sample_periods(integrator, starts, sample_count, env.period)
    else:
        initial_points = jnp.pad(starts, ((0, 0), (0, int(env.is_driven))))  # With the time.
        trajectories = integrator.integrate_reference(initial_points, sample_count, stride)
    states = unwrap_angles(trajectories[:, :, :size], starts.mean(0), env.angles)

    orbit = _find_target(env, states, sample_count * stride)
    attractor = _measure_attractor(env, states, orbit)
    default_window = _WINDOW_FRACTION * attractor.rms_radius
    window = default_window if env.window is None else env.window
    has_constant_setpoint = env.setpoint is not None and not env.has_moving_target
    return FlowAnalysis(
        orbit,
        _trim_setpoint(env, orbit.points[0], window) if has_constant_setpoint else None,
        _run_burn_in(env) if env.settle else None,
        default_window,
        # The tail of a trajectory says nothing of a moving target's earlier course.
        jnp.array(jnp.inf) if env.has_moving_target else attractor.enclosing_radius,
        _measure_distance_from_near(env, orbit, attractor),
        integrator.is_step_too_long(trajectories),
        *_check_periodicity(env),
    )


def _find_target(env: Any, states: Array, timeout_steps: Any) -> Orbit:
    dynamics, zero, is_found = env.dynamics, env.spec.make_zero_action(), jnp.bool(True)
    if env.error is not None:
        return Orbit(jnp.zeros((0, len(env.start))), is_found)
    if env.setpoint is not None:
        point_count = min(env.max_steps, _MAX_SAMPLE_COUNT) + 1 if env.has_moving_target else 1
        times = jnp.linspace(0, env.max_steps * env.dt, point_count)
        return Orbit(jax.vmap(lambda time: env.bind_time(time).get_setpoint())(times), is_found)
    if env.is_driven:
        loop_count = max(env.period, 1)
        return find_driven_orbit(
            dynamics, zero, states[:, 0], env.near, env.drive_period, loop_count
        )
    integrator = dynamics.make_integrator(zero)
    if env.period:
        return find_flow_orbit(integrator, states, env.near, env.period, timeout_steps, env.angles)
    return find_fixed_point(integrator.field, states, env.near, env.angles)


def _measure_attractor(env: Any, states: Array, orbit: Orbit) -> Attractor:
    def compute_offset_from_center(x: Array, time: Array) -> Array:
        if env.has_natural_target:
            return wrap_angles(x - _get_center(env, orbit), env.angles)
        return env.bind_time(time).compute_error(x)

    def compute_distances(states_and_time: tuple[Array, Array]) -> Array:
        find_offset = env.bind_time(states_and_time[1]).find_offset
        offsets = jax.vmap(lambda x: find_offset(orbit.points, x)[1])(states_and_time[0])
        return jnp.linalg.norm(offsets, axis=1)

    times = env.dt * jnp.arange(states.shape[1], dtype=states.dtype)
    compute_offsets = jax.vmap(jax.vmap(compute_offset_from_center), (0, None))
    offsets = compute_offsets(states, times)
    start_offsets = offsets[:, 0]
    if env.has_moving_target:  # It may begin at the initial states, and then leave them.
        start_offsets = jnp.concatenate(
            compute_offsets(jnp.broadcast_to(states[:, :1], states.shape), times)
        )
    indices = get_tail_indices(len(times))
    distances = lax.map(compute_distances, (states[:, indices].swapaxes(0, 1), times[indices]))
    return measure_attractor(offsets, start_offsets, distances.T)


def _get_center(env: Any, orbit: Orbit) -> Array:
    return unwrap_angles(orbit.points, orbit.points[0], env.angles).mean(0)


def _measure_distance_from_near(env: Any, orbit: Orbit, attractor: Attractor) -> Array:
    if env.near is None or len(orbit.points) > 1:
        return jnp.zeros(())
    corners, bounds = jnp.array(env.start, float).T, orbit.points + attractor.bounds
    extent = jnp.ptp(jnp.vstack([corners, env.near, bounds]), axis=0)
    offset = jnp.abs(wrap_angles(orbit.points[0] - env.near, env.angles))
    return jnp.where((offset > _MAX_NEAR_OFFSET * extent).any(), jnp.linalg.norm(offset), 0)


def _trim_setpoint(env: Any, setpoint: Array, window: Array) -> Trim:
    """Trim the flow or, if it is driven, its average over time."""
    duration = env.max_steps * env.dt if env.drive_period is None else env.drive_period
    time_count = _TIME_SAMPLE_COUNT if env.is_driven else 1
    times = duration / time_count * jnp.arange(time_count)

    def compute_mean_rate(x: Array, control: Array) -> Array:
        return jax.vmap(lambda time: env.dynamics.field(x, control, time))(times).mean(0)

    return find_trim(compute_mean_rate, setpoint, env.force, _SETPOINT_TOLERANCE * window)


def _run_burn_in(env: Any) -> Array:
    """Return the states at t = 0 of trajectories that began in `start`, `settle` steps earlier."""

    def step_batch(index: Array, states: Array) -> Array:
        dynamics = env.bind_time((index - env.settle) * env.dt).dynamics
        return jax.vmap(dynamics.step, (1, None), 1)(states, env.spec.make_zero_action())

    return lax.fori_loop(0, env.settle, step_batch, sample_box(env.start, INITIAL_STATE_COUNT).T).T


def _check_periodicity(env: Any) -> tuple[Array | None, Array | None]:
    """Return `is_drive_aperiodic` and `is_angle_aperiodic`. If either were true, wrapping the time
    or an angle would change the equations."""
    size = len(env.start)
    control = jnp.broadcast_to(env.force.high, len(env.force))
    points = sample_box((*env.start, (0, 1)), _TIME_SAMPLE_COUNT)
    points = points.at[:, size].multiply(env.max_steps * env.dt)

    def is_aperiodic(shift: Array) -> Array:
        return _is_aperiodic(
            lambda x: env.dynamics.field(x[:size], control, x[size]), points, shift
        )

    is_drive_aperiodic = is_angle_aperiodic = None
    if env.drive_period is not None:
        is_drive_aperiodic = is_aperiodic(env.drive_period * jnp.eye(size + 1)[size])
    if env.angles:
        is_angle_aperiodic = jax.vmap(is_aperiodic)(
            TWO_PI * jnp.eye(size + 1)[np.array(env.angles)]
        )
    return is_drive_aperiodic, is_angle_aperiodic


def _is_aperiodic(function: Callable[[Array], Array], points: Array, shift: Array) -> Array:
    """Return whether `shift` changes `function` at `points`, beyond rounding and the tolerance."""
    fractions = jnp.array([0, 1, (3 - 5**0.5) / 2])  # The last is a period of no harmonic.
    shifted_points = points[None] + fractions[:, None, None] * shift[None, None]
    values = jax.vmap(jax.vmap(function))(shifted_points)
    change, variation = jnp.abs(values[1:] - values[:1]).mean(1)
    rounding = 1e-5 * jnp.abs(values[0]).mean(0)
    return (change > _PERIODICITY_TOLERANCE * variation + rounding).any()
