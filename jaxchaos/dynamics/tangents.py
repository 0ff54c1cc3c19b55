"""Advancing a state with a basis of tangent vectors, for a map or a vector field.

A basis has shape (vector_count, state_size), and is orthonormal in the coordinates `x / scale`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxchaos.backend.batching import tree_where
from jaxchaos.backend.numerics import add_compensated
from jaxchaos.core.interfaces import PyTree
from jaxchaos.dynamics.state_space import Dynamics, FlowDynamics

MIN_STRETCH = 1e-15  # Added to each vector, so that a singular Jacobian cannot leave it at zero.
MAX_SUBSTEPS = 100_000  # In one step of a vector field.

_MAX_UNROLLED_VECTORS = 4
_MAX_DITHER_FRACTION = 1e-4
_INTEGRATION_TOLERANCE = 1e-5

# Cash and Karp's embedded Runge-Kutta pair: the stages, and the weights of orders 5 and 4.
_STAGE_WEIGHTS = (
    (),
    (1 / 5,),
    (3 / 40, 9 / 40),
    (3 / 10, -9 / 10, 6 / 5),
    (-11 / 54, 5 / 2, -70 / 27, 35 / 27),
    (1631 / 55296, 175 / 512, 575 / 13824, 44275 / 110592, 253 / 4096),
)
_SOLUTION_WEIGHTS = (37 / 378, 0, 250 / 621, 125 / 594, 0, 512 / 1771)
_EMBEDDED_WEIGHTS = (2825 / 27648, 0, 18575 / 48384, 13525 / 55296, 277 / 14336, 1 / 4)
_ERROR_WEIGHTS = tuple(a - b for a, b in zip(_SOLUTION_WEIGHTS, _EMBEDDED_WEIGHTS, strict=True))


class TangentState(NamedTuple):
    point: Array  # The state, followed by the time.
    auxiliary: PyTree  # The stepper's own state, which is not differentiated.
    basis: Any  # None in a sample of the orbit.
    is_valid: Array  # False once the orbit is non-finite or cannot be integrated.


class StepInfo(NamedTuple):
    log_growth: Array  # (vector_count,)
    tangent_displacement: Array  # Of the leading unit vector: a dimensionless time.
    substep_count: Array


def make_random_basis(vector_count: int, state_size: int, active_size: int) -> Array:
    """Return a fixed orthonormal basis that is zero after the first `active_size` coordinates."""
    normals = np.random.default_rng(0).normal(size=(active_size, vector_count))
    basis = np.pad(np.linalg.qr(normals)[0].T, ((0, 0), (0, state_size - active_size)))
    return jnp.asarray(basis, float)


def compute_orthonormal_basis(vectors: Array, random_basis: Array) -> tuple[Array, Array]:
    """Return an orthonormal basis and the logarithms of the diagonal of R, by Gram-Schmidt with
    reorthogonalisation. Unlike LAPACK's QR, this compiles into the surrounding loop."""

    def normalize_vector(basis: Array, vector: Array, fallback: Array) -> tuple[Array, Array]:
        def project_out(vector: Array) -> Array:
            return vector - ((basis * vector[None]).sum(1)[:, None] * basis).sum(0)

        vector = project_out(project_out(vector) + MIN_STRETCH * fallback)
        norm = jnp.sqrt((vector**2).sum())
        return vector / norm, norm

    def add_vector(basis: Array, index: Array) -> tuple[Array, Array]:
        vector, norm = normalize_vector(basis, vectors[index], random_basis[index])
        return lax.dynamic_update_index_in_dim(basis, vector, index, 0), norm

    if len(vectors) > _MAX_UNROLLED_VECTORS:
        basis, norms = lax.scan(add_vector, jnp.zeros_like(vectors), jnp.arange(len(vectors)))
        return basis, jnp.log(norms)
    basis, norms = vectors[:0], vectors[:0, 0]
    for vector, fallback in zip(vectors, random_basis, strict=True):
        vector, norm = normalize_vector(basis, vector, fallback)
        basis, norms = jnp.vstack([basis, vector]), jnp.append(norms, norm)
    return basis, jnp.log(norms)


def _pad_time(vectors: Array) -> Array:
    return jnp.pad(vectors, ((0, 0), (0, 1)))


@dataclasses.dataclass(frozen=True)
class MapStepper:
    """Iterates `function(x, time, discrete_state) -> (x, discrete_state)`."""

    function: Callable[[Array, Array, PyTree], tuple[Array, PyTree]]
    discrete_state: PyTree = None

    dt = 1.0

    def init_auxiliary(self, point: Array) -> PyTree:
        return self.discrete_state, jnp.uint32(0)

    def evaluate(self, point: Array, auxiliary: PyTree) -> Array:
        return self.function(point[:-1], point[-1], auxiliary[0])[0]

    def step(
        self, state: TangentState, scale: Array, random_basis: Array
    ) -> tuple[TangentState, StepInfo]:
        x, time, (discrete_state, step_index) = state.point[:-1], state.point[-1], state.auxiliary

        def propagate_tangent(tangent: Array) -> Any:
            return jax.jvp(
                lambda x: self.function(x, time, discrete_state), (x,), (tangent,), has_aux=True
            )

        next_x, vectors, discrete_state = jax.vmap(propagate_tangent, out_axes=(None, 0, None))(
            state.basis * scale[None]
        )
        vectors /= scale[None]
        basis, log_growth = compute_orthonormal_basis(vectors, random_basis)
        displacement = jnp.minimum(jnp.linalg.norm(vectors[0] - state.basis[0]), 1)
        next_x = _apply_dither(x, next_x, step_index)
        is_valid = jnp.isfinite(next_x).all() & jnp.isfinite(log_growth).all()
        next_state = TangentState(
            jnp.append(next_x, time + 1), (discrete_state, step_index + 1), basis, is_valid
        )
        return next_state, StepInfo(log_growth, displacement, jnp.ones(()))


def _apply_dither(x: Array, next_x: Array, step_index: Array) -> Array:
    """Move `next_x` towards `x` by 1 to 4 rounding errors. Without this, a rounded chaotic orbit
    ends on an unstable fixed point or a short cycle. The shift is at most a small fraction of the
    step, so it cannot stall a coordinate that grows at a constant rate."""
    multiple = 1 + ((step_index * jnp.uint32(2654435761)) >> 30).astype(x.dtype)
    limit = multiple * jnp.finfo(x.dtype).epsneg * jnp.abs(next_x)
    return next_x + jnp.clip(_MAX_DITHER_FRACTION * (x - next_x), -limit, limit)


class _IntegratorState(NamedTuple):
    remainder: Array  # The compensation term of the Kahan sum that gives the point.
    step_size: Array
    minimum: Array  # Of each coordinate so far.
    maximum: Array


@dataclasses.dataclass(frozen=True)
class FlowStepper:
    """Integrates `dx/dt = field(x, time)` and its variational equation over `dt`.

    The substeps adapt to the errors of both. The point is a compensated sum, and the field is
    corrected to first order for its remainder, so a large offset or time costs little accuracy.
    """

    field: Callable[[Array, Array], Array]
    dt: Any

    def init_auxiliary(self, point: Array) -> _IntegratorState:
        return _IntegratorState(jnp.zeros_like(point), jnp.asarray(self.dt, float), point, point)

    def evaluate(self, point: Array, auxiliary: PyTree = None) -> Array:
        return self.field(point[:-1], point[-1])

    def step(
        self, state: TangentState, scale: Array, random_basis: Array
    ) -> tuple[TangentState, StepInfo]:
        def is_unfinished(carry: tuple[TangentState, StepInfo, Array]) -> Array:
            return (carry[2] > 0) & (carry[1].substep_count < MAX_SUBSTEPS)

        def take_substep(carry: tuple[TangentState, StepInfo, Array]) -> Any:
            state, info, remaining = carry
            step_size = remaining / jnp.maximum(jnp.ceil(remaining / state.auxiliary.step_size), 1)
            point, remainder, vectors, error = self._integrate(state, scale, step_size)
            basis, log_growth = compute_orthonormal_basis(vectors, random_basis)
            minimum = jnp.minimum(state.auxiliary.minimum, point)
            maximum = jnp.maximum(state.auxiliary.maximum, point)
            auxiliary = _IntegratorState(remainder, step_size, minimum, maximum)
            displacement = jnp.linalg.norm(vectors[0] - state.basis[0])
            accepted = (
                TangentState(point, auxiliary, basis, state.is_valid),
                StepInfo(
                    info.log_growth + log_growth,
                    info.tangent_displacement + displacement,
                    info.substep_count,
                ),
                remaining - step_size,
            )
            state, info, remaining = tree_where(error <= 1, accepted, carry)
            factor = jnp.where(jnp.isnan(error), 0.2, jnp.clip(0.9 * error**-0.2, 0.2, 5))
            auxiliary = state.auxiliary._replace(step_size=factor * step_size)
            info = info._replace(substep_count=info.substep_count + 1)
            return state._replace(auxiliary=auxiliary), info, remaining

        info = StepInfo(jnp.zeros(len(state.basis)), jnp.zeros(()), jnp.zeros(()))
        state, info, remaining = lax.while_loop(
            is_unfinished, take_substep, (state, info, jnp.asarray(self.dt, float))
        )
        return state._replace(is_valid=(remaining <= 0) & jnp.isfinite(state.point).all()), info

    def _integrate(
        self, state: TangentState, scale: Array, step_size: Array
    ) -> tuple[Array, Array, Array, Array]:
        """Return the point, its remainder, the tangent vectors, and error / tolerance."""
        # Row 0 of `rows` is the offset from `state.point`, and the others are tangent vectors.
        is_offset = (jnp.arange(len(state.basis) + 1) == 0)[:, None]

        def compute_rates(rows: Array) -> Array:
            point, remainder = add_compensated(state.point, 0, rows[0])
            value, derivatives = jax.vmap(
                lambda tangent: jax.jvp(self.evaluate, (point,), (tangent,)), out_axes=(None, 0)
            )(jnp.where(is_offset, remainder[None], rows))
            return _pad_time(derivatives) + jnp.where(is_offset, jnp.append(value, 1)[None], 0)

        def combine_stages(weights: tuple[float, ...]) -> Any:
            return step_size * sum(w * x for w, x in zip(weights, stages, strict=True) if w)

        integrator, stages = state.auxiliary, list[Array]()
        rows = jnp.vstack([integrator.remainder, _pad_time(state.basis * scale[None])])
        for weights in _STAGE_WEIGHTS:
            stages.append(compute_rates(rows + combine_stages(weights)))
        rows, errors = rows + combine_stages(_SOLUTION_WEIGHTS), combine_stages(_ERROR_WEIGHTS)

        point, remainder = add_compensated(state.point, 0, rows[0])
        precision = jnp.finfo(point.dtype)
        extent = integrator.maximum - integrator.minimum + jnp.abs(rows[0])
        rounding = precision.eps * jnp.abs(state.point) + precision.tiny
        state_error = jnp.abs(errors[0]) / (_INTEGRATION_TOLERANCE * extent + rounding)
        vectors, vector_errors = (x[1:, :-1] / scale[None] for x in (rows, errors))
        tangent_error = jnp.abs(vector_errors).max(1) / jnp.abs(vectors).max(1)
        error = jnp.maximum(state_error.max(), tangent_error.max() / _INTEGRATION_TOLERANCE)
        return point, remainder, vectors, jnp.where(jnp.isfinite(errors).all(), error, jnp.nan)


Stepper = MapStepper | FlowStepper


def make_stepper(dynamics: Dynamics, control: Array) -> Stepper:
    """Return the stepper of `dynamics` under a constant `control`.

    A flow is integrated adaptively, since one of its steps may contract a tangent vector by more
    than the precision resolves. Any other `Dynamics` is iterated as a map.
    """
    if type(dynamics) is FlowDynamics:
        return FlowStepper(lambda x, time: dynamics.field(x, control, time), dynamics.dt)
    return MapStepper(lambda x, *_: (dynamics.step(x, control), None))
