"""Properties of a system's Jacobian on sampled states: its scaling and its validity.

`samples` is a `TangentState` with a leading axis. Only Jacobian-vector products are used, so the
cost is linear in the size of the state.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxchaos.dynamics.tangents import FlowStepper, MapStepper, Stepper, TangentState

_POWER_ITERATIONS = 16
_BISECTION_STEPS = 32
_MIN_RELATIVE_JUMP = 0.01
# The relative change in a row of the Jacobian that one rounding error may cause. The integrator
# compensates for rounding, which a map cannot, and no error feeds back into a clock: the time, or
# a coordinate with a constant rate.
_MAX_CHANGE_MAP, _MAX_CHANGE_FLOW, _MAX_CHANGE_CLOCK = 3e-4, 0.03, 0.2


def _make_random_signs(samples: TangentState) -> Array:
    return jnp.asarray(np.random.default_rng(0).choice([-1.0, 1.0], samples.point.shape), float)


def _multiply_jacobians(stepper: Stepper, samples: TangentState, directions: Array) -> Array:
    def multiply(sample: TangentState, direction: Array) -> Array:
        point, auxiliary = sample.point, sample.auxiliary
        return jax.jvp(lambda x: stepper.evaluate(x, auxiliary), (point,), (direction,))[1]

    return jnp.nan_to_num(jax.vmap(multiply)(samples, directions), posinf=0, neginf=0)


def compute_balancing_scales(
    stepper: Stepper, samples: TangentState, scale: Array, min_rate: Array
) -> tuple[Array, Array]:
    """Return scales that remove the effect of units on the Jacobian, and the system's fastest rate.

    That rate is the Perron root of the mean absolute Jacobian, which no change of units alters.
    Each scale is raised until its row of the scaled Jacobian is at most twice the rate.
    """
    signs = _make_random_signs(samples)

    def multiply(vector: Array) -> Array:
        directions = signs * jnp.append(vector, 0)[None]
        return jnp.abs(_multiply_jacobians(stepper, samples, directions)).mean(0)

    def iterate_power(vector: Array, _: None) -> tuple[Array, Array]:
        product = multiply(vector)
        norm = jnp.maximum(product.max(), jnp.finfo(vector.dtype).tiny)
        return product / norm, jnp.log(norm)

    log_norms = lax.scan(iterate_power, scale, length=2 * _POWER_ITERATIONS)[1]
    # A periodic matrix makes the norms oscillate, which a tapered mean cancels.
    taper = np.hanning(2 * _POWER_ITERATIONS)
    rate = jnp.exp((log_norms * (taper / taper.sum())).sum())

    def update_scales(_: Array, scale: Array) -> Array:
        return jnp.maximum(scale, multiply(scale) / (2 * jnp.maximum(rate, min_rate)))

    return lax.fori_loop(0, _POWER_ITERATIONS, update_scales, scale), rate


def is_rounding_too_coarse(stepper: Stepper, samples: TangentState, rate: Array) -> Array:
    """Return whether one rounding error in the state changes the Jacobian significantly."""
    spacing = jnp.nextafter(jnp.abs(samples.point), jnp.inf) - jnp.abs(samples.point)

    def measure_relative_change(mask: Array) -> Array:
        directions = _make_random_signs(samples) * spacing * mask[None]
        shifted = samples._replace(point=samples.point + directions)
        product, shifted_product = (
            _multiply_jacobians(stepper, x, directions) for x in (samples, shifted)
        )
        size = jnp.abs(product).mean(0)
        if isinstance(stepper, MapStepper):  # Near the identity, the difference from it matters.
            size = jnp.minimum(size, jnp.abs(product - directions[:, :-1]).mean(0))
        size += 0.01 * rate * spacing[:, :-1].mean(0) + jnp.finfo(size.dtype).tiny
        # The median disregards a sample that lies where the function is not differentiable.
        return (jnp.median(jnp.abs(shifted_product - product), axis=0) / size).max()

    if isinstance(stepper, MapStepper):
        rate = jnp.maximum(rate, 1)
        return measure_relative_change(jnp.ones(spacing.shape[1])) > _MAX_CHANGE_MAP
    is_clock = _find_clocks(jax.vmap(stepper.evaluate)(samples.point))
    changes = jax.vmap(measure_relative_change)(jnp.stack([~is_clock, is_clock]))
    return (changes > jnp.array([_MAX_CHANGE_FLOW, _MAX_CHANGE_CLOCK])).any()


def _find_clocks(field_values: Array) -> Array:
    """Return a mask of the time and of the coordinates with a constant rate, such as a phase."""
    return jnp.append(jnp.ptp(field_values, axis=0) == 0, True)


def has_discontinuity(stepper: FlowStepper, samples: TangentState) -> Array:
    """Return whether the field jumps between two sampled states, which its Jacobian cannot show.

    Bisection follows the half of each segment on which the Jacobian explains least of the change.
    Clocks are held fixed, since a jump in time does not affect the exponents.
    """
    values = jax.vmap(stepper.evaluate)(samples.point)
    value_range, is_dynamic = jnp.ptp(values, axis=0), ~_find_clocks(values)
    weights = jnp.where(value_range > 0, 1 / value_range, 0)

    def measure_jump(start: Array, end: Array) -> Array:
        (start_value, start_slope), (end_value, end_slope) = (
            jax.jvp(stepper.evaluate, (x,), (end - start,)) for x in (start, end)
        )
        explained_change = jnp.maximum(jnp.abs(start_slope), jnp.abs(end_slope))
        return ((jnp.abs(end_value - start_value) - explained_change) * weights).max()

    def measure_defect(start: Array, end: Array) -> Array:
        slope = jax.jvp(stepper.evaluate, ((start + end) / 2,), (end - start,))[1]
        return (jnp.abs(stepper.evaluate(end) - stepper.evaluate(start) - slope) * weights).max()

    def select_half_segment(_: Array, segment: Array) -> Array:
        points = jnp.stack([segment[0], segment.mean(0), segment[1]])
        defects = jax.vmap(measure_defect)(points[:2], points[1:])
        return jnp.where(defects[0] > defects[1], points[:2], points[1:])

    def find_jump(start: Array, end: Array) -> Array:
        segment = jnp.stack([start, jnp.where(is_dynamic, end, start)])
        return measure_jump(*lax.fori_loop(0, _BISECTION_STEPS, select_half_segment, segment))

    jumps = jax.vmap(find_jump)(samples.point, jnp.roll(samples.point, 1, 0))
    spacing = jnp.finfo(values.dtype).eps * jnp.abs(samples.point).max(0)
    is_moving = (is_dynamic & (jnp.ptp(samples.point, axis=0) > 1e4 * spacing)).any()
    # At a fixed point, the samples differ only by rounding.
    return is_moving & (jumps > _MIN_RELATIVE_JUMP).any()
