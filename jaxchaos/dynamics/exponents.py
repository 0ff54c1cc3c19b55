"""Benettin's method for Lyapunov exponents, with standard errors from batch means.

The orbit is integrated in rounds: a pilot run, which only finds the scales of the coordinates; the
burn-in; and one or more estimates, each of which is the burn-in of the next, longer one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxchaos.backend.batching import tree_where
from jaxchaos.backend.kernels import call_as_single_kernel
from jaxchaos.backend.numerics import add_compensated
from jaxchaos.dynamics.jacobian_checks import (
    compute_balancing_scales,
    has_discontinuity,
    is_rounding_too_coarse,
)
from jaxchaos.dynamics.tangents import (
    MIN_STRETCH,
    FlowStepper,
    MapStepper,
    StepInfo,
    Stepper,
    TangentState,
    compute_orthonormal_basis,
    make_random_basis,
)

_PILOT_STEPS = 256
_BLOCK_COUNT = 16
_MAX_OPERATION_COUNT = 2**27  # Substeps times the elements of the state and its basis.
_MIN_SUBSTEP_LIMIT = 2**19
_MAX_CONSTANT_RATE_ERROR = 0.01  # Below this error in the total log growth, the rate is constant.


class Tolerance(NamedTuple):
    """When an estimate counts as converged. Times are dimensionless: see `Estimate.duration`."""

    min_duration: float
    relative_error: float  # Of an exponent, or of the largest one if that is greater.
    zero_error: float  # Per unit of `duration`, for an exponent that is consistent with zero.


# An adaptive run is extended until it meets the first tolerance, and fails if it ends short of the
# second. A run of fixed length warns if it ends short of the third.
TARGET_TOLERANCE = Tolerance(min_duration=3000, relative_error=0.02, zero_error=3e-4)
ADAPTIVE_TOLERANCE = Tolerance(min_duration=300, relative_error=0.035, zero_error=3e-3)
FIXED_LENGTH_TOLERANCE = Tolerance(min_duration=30, relative_error=0.1, zero_error=1e-2)


class Estimate(NamedTuple):
    """The result of one round. Exponents and errors are per step, in the order of the basis."""

    exponents: Array
    standard_errors: Array
    step_count: Array
    duration: Array  # The path length of the leading tangent vector: radians plus e-foldings.
    fastest_rate: Array  # Per step.

    def is_singular(self) -> Array:
        """Return a mask of the exponents whose tangent vector the Jacobian maps to zero."""
        return self.exponents < jnp.log(10 * MIN_STRETCH)

    def is_converged(self, tolerance: Tolerance, is_ignored: Array) -> Array:
        """Return whether all exponents outside the mask `is_ignored` meet `tolerance`."""
        magnitudes, errors = jnp.abs(self.exponents), self.standard_errors
        total_errors = errors * self.step_count
        has_constant_rate = total_errors <= _MAX_CONSTANT_RATE_ERROR
        is_accurate = errors <= tolerance.relative_error * jnp.maximum(magnitudes, magnitudes[0])
        is_zero = (magnitudes <= 3 * errors) & (
            total_errors <= tolerance.zero_error * self.duration
        )
        # At a fixed point a tangent vector may be constant, so `fastest_rate` sets the time scale.
        rate = jnp.where(self.fastest_rate > 1e-30, self.fastest_rate, jnp.inf)
        is_at_fixed_point = has_constant_rate[0] & (
            rate * self.step_count >= tolerance.min_duration / 10
        )
        is_long_enough = is_at_fixed_point | (self.duration >= tolerance.min_duration)
        return is_long_enough & (has_constant_rate | is_accurate | is_zero | is_ignored).all()


class SpectrumResult(NamedTuple):
    estimate: Estimate
    is_unresolved: Array  # A mask of the exponents that one step contracts below the precision.
    is_finite: Array
    is_collapsed: Array  # The orbit has ended exactly on an unstable fixed point.
    is_too_coarse: Array  # The floating-point type cannot resolve the state.
    is_discontinuous: Array


class _RoundState(NamedTuple):
    state: TangentState
    samples: TangentState  # At the end of each block of the last round, without the basis.
    scale: Array
    estimate: Estimate
    round_index: Array
    next_step_count: Array  # Negative after the final round.
    substep_count: Array


def estimate_spectrum(
    stepper: Stepper,
    x0: Array,
    burn_in: Array,
    steps: Array,
    *,
    vector_count: int,
    active_size: int,
    should_extend: bool,
) -> SpectrumResult:
    """Estimate the `vector_count` largest exponents along the orbit of the vector `x0`.

    Args:
        stepper: The map or the vector field.
        x0: The initial state, at time 0.
        burn_in: The steps to discard.
        steps: The steps of the first estimate.
        vector_count: The number of tangent vectors.
        active_size: The tangent vectors start in this many leading coordinates.
        should_extend: Whether to run longer rounds, up to `TARGET_TOLERANCE` or the substep limit.
    """
    random_basis = make_random_basis(vector_count, len(x0), active_size)
    substep_limit = max(_MAX_OPERATION_COUNT // ((vector_count + 1) * len(x0)), _MIN_SUBSTEP_LIMIT)

    def find_unresolved(estimate: Estimate) -> Array:
        gaps = estimate.exponents - estimate.exponents.max()
        return (gaps < jnp.log(100 * jnp.finfo(x0.dtype).eps)) & isinstance(stepper, MapStepper)

    def run_round(carry: _RoundState) -> _RoundState:
        step_count, round_index = carry.next_step_count, carry.round_index
        state, samples, estimate, substeps = _run_blocks(
            stepper, carry.state, carry.scale, random_basis, step_count
        )
        min_rate = 1 / (stepper.dt * jnp.maximum(step_count, steps))
        scale, rate = compute_balancing_scales(stepper, samples, carry.scale, min_rate)
        estimate = estimate._replace(fastest_rate=rate * stepper.dt)
        rescaled_basis = state.basis * (carry.scale / scale)[None]
        basis, _ = compute_orthonormal_basis(rescaled_basis, random_basis)
        is_pilot = (round_index == 0) & state.is_valid
        state = tree_where(is_pilot, initial_state, state._replace(basis=basis))

        substep_count = carry.substep_count + substeps
        growth = jnp.clip(1.2 * TARGET_TOLERANCE.min_duration / estimate.duration, 3, 8)
        growth = jnp.minimum(growth, (substep_limit - substep_count) / substeps)
        is_converged = estimate.is_converged(TARGET_TOLERANCE, find_unresolved(estimate))
        is_final = is_converged | ~(growth >= 1.5) | (not should_extend)
        extension = jnp.where(is_final, -1, growth * step_count).astype(int)
        next_step_count = jnp.select(
            [round_index == 0, round_index == 1], [burn_in, steps], extension
        )
        return _RoundState(
            state, samples, scale, estimate, round_index + 1, next_step_count, substep_count
        )

    point, zeros, zero = jnp.append(x0, 0), jnp.zeros(vector_count), jnp.zeros(())
    initial_state = TangentState(point, stepper.init_auxiliary(point), random_basis, jnp.bool(True))
    initial_carry = _RoundState(
        state=initial_state,
        samples=jax.tree.map(
            lambda x: jnp.stack([x] * _BLOCK_COUNT), initial_state._replace(basis=None)
        ),
        scale=jnp.ones_like(x0),
        estimate=Estimate(zeros, zeros, zero, zero, zero),
        round_index=jnp.int32(0),
        next_step_count=jnp.minimum(steps, _PILOT_STEPS),
        substep_count=zero,
    )
    final = lax.while_loop(
        lambda carry: (carry.next_step_count >= 0) & carry.state.is_valid, run_round, initial_carry
    )

    estimate, x = final.estimate, final.state.point[:-1]
    is_collapsed = is_discontinuous = jnp.bool(False)
    if isinstance(stepper, FlowStepper):
        is_discontinuous = has_discontinuity(stepper, final.samples)
    else:
        is_stationary = (stepper.evaluate(final.state.point, final.state.auxiliary) == x).all()
        is_collapsed = is_stationary & (estimate.exponents[0] > 0.01) & (x != x0).any()
    return SpectrumResult(
        estimate,
        find_unresolved(estimate),
        final.state.is_valid,
        is_collapsed,
        is_rounding_too_coarse(stepper, final.samples, estimate.fastest_rate / stepper.dt),
        is_discontinuous,
    )


def _run_blocks(
    stepper: Stepper, state: TangentState, scale: Array, random_basis: Array, step_count: Array
) -> tuple[TangentState, TangentState, Estimate, Array]:
    """Return the last state, each block's last state, the estimate and the count of substeps."""

    def run_block(state: TangentState, length: Array) -> Any:
        def body(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            state, totals, remainders, index = carry
            state, info = stepper.step(state, scale, random_basis)
            terms = jnp.hstack([info.log_growth, info.tangent_displacement, info.substep_count])
            return state, *add_compensated(totals, remainders, terms), index + 1

        zeros = jnp.zeros(len(random_basis) + 2)
        return lax.while_loop(
            lambda carry: (carry[3] < length) & carry[0].is_valid, body, (state, zeros, zeros, 0)
        )[:2]

    def scan_block(state: TangentState, length: Array) -> Any:
        state, totals = call_as_single_kernel(run_block, state, length)
        return state, (state._replace(basis=None), StepInfo(totals[:-2], totals[-2], totals[-1]))

    lengths = step_count // _BLOCK_COUNT + (jnp.arange(_BLOCK_COUNT) < step_count % _BLOCK_COUNT)
    state, (samples, totals) = lax.scan(scan_block, state, lengths)
    exponents = totals.log_growth.sum(0) / step_count
    residuals = totals.log_growth - lengths[:, None] * exponents[None]
    errors = jnp.sqrt((residuals**2).sum(0) * _BLOCK_COUNT / (_BLOCK_COUNT - 1)) / step_count
    duration, zero = totals.tangent_displacement.sum(), jnp.zeros(())
    estimate = Estimate(exponents, errors, step_count.astype(float), duration, zero)
    return state, samples, estimate, totals.substep_count.sum()
