"""Lyapunov exponents of a fitted model, from an ensemble of free runs that start on the data."""

import functools
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxchaos.backend.leaves import is_concrete
from jaxchaos.core.components import check_integer
from jaxchaos.dynamics.identification.dataset import WARM_UP_ROWS
from jaxchaos.dynamics.identification.model import ReservoirModel
from jaxchaos.dynamics.identification.predictor import ReservoirPredictor
from jaxchaos.dynamics.identification.reference import ReferenceData
from jaxchaos.dynamics.tangents import MIN_STRETCH, compute_orthonormal_basis, make_random_basis

_RUN_COUNT = 32
_MIN_STEP_FRACTION = 0.02
_DEFAULT_STEPS = 128_000
_MAX_DEFAULT_K = 8
_RANGE_MARGIN = 0.1  # A run ends where it leaves the range of the data by this fraction of it.


class _RunState(NamedTuple):
    x: Array
    basis: Array
    log_growth: Array  # Summed over the free steps.
    step_index: Array
    has_escaped: Array


def estimate_model_spectrum(
    model: ReservoirModel, k: int | None, steps: int | None, burn_in: int | None
) -> Array:
    """Return the `k` largest exponents per unit of time. See `lyapunov_spectrum`."""
    default_k = min(max(len(model.output_names), 2), _MAX_DEFAULT_K)
    k = check_integer("k", default_k if k is None else k, at_most=model.predictor.state_size)
    steps = check_integer("steps", _DEFAULT_STEPS if steps is None else steps, at_most=10**9)
    burn_in = check_integer("burn_in", WARM_UP_ROWS if burn_in is None else burn_in, 0, 10**6)
    scale = model.output_statistics[1]
    limits = (model.output_range - model.output_statistics[:1]) / scale[None]
    limits += _RANGE_MARGIN * (limits - limits[::-1])
    run_steps = -(-steps // _RUN_COUNT)
    exponents, step_count = _estimate_exponents(
        model.predictor, model.reference, limits, k, run_steps, burn_in
    )
    is_nonlinear = model.predictor.units > 0  # A linear model has the same Jacobian everywhere.
    if is_nonlinear and is_concrete(step_count) and step_count < _MIN_STEP_FRACTION * steps:
        warnings.warn(
            "the model's free runs leave the range of the data after "
            f"{step_count / _RUN_COUNT:.0f} steps on average, so its exponents are unreliable: fit "
            "longer or more trajectories",
            RuntimeWarning,
            stacklevel=3,
        )
    return exponents / model.dt


@functools.partial(jax.jit, static_argnums=3)
def _estimate_exponents(
    predictor: ReservoirPredictor,
    reference: ReferenceData,
    limits: Array,
    k: int,
    run_steps: Array,
    burn_in: Array,
) -> tuple[Array, Array]:
    """Return the exponents per step, and the steps of all runs until each leaves `limits`.

    During its first `burn_in` steps a run follows the data, which aligns its tangent vectors.
    """
    size, row_count = predictor.state_size, len(reference.ages)
    random_basis = make_random_basis(k, size, size)

    def propagate(x: Array, basis: Array, row: Array) -> tuple[Array, Array]:
        def step(x: Array) -> Array:
            return predictor.step(predictor.unflatten(x), reference.controls[row]).flatten()

        return jax.vmap(lambda tangent: jax.jvp(step, (x,), (tangent,)), out_axes=(None, 0))(basis)

    def apply_measurement(x: Array, row: Array) -> Array:
        signals = reference.outputs[row], reference.controls[row], reference.ages[row] == 0
        return predictor.apply_measurement(predictor.unflatten(x), *signals).flatten()

    def run(first_row: Array) -> tuple[Array, Array]:
        def advance(carry: _RunState) -> _RunState:
            row, is_free = (first_row + carry.step_index) % row_count, carry.step_index >= burn_in
            free_x, vectors = propagate(carry.x, carry.basis, row)
            x = lax.cond(is_free, lambda: free_x, lambda: apply_measurement(carry.x, row))
            basis, log_growth = compute_orthonormal_basis(vectors, random_basis)
            outputs = x[: predictor.output_count]
            has_escaped = is_free & ((outputs < limits[0]) | (outputs > limits[1])).any()
            log_growth = carry.log_growth + jnp.where(is_free, log_growth, 0)
            return _RunState(x, basis, log_growth, carry.step_index + 1, has_escaped)

        final = lax.while_loop(
            lambda carry: (carry.step_index < burn_in + run_steps) & ~carry.has_escaped,
            advance,
            _RunState(jnp.zeros(size), random_basis, jnp.zeros(k), jnp.int32(0), jnp.bool(False)),
        )
        return final.log_growth, final.step_index - burn_in

    ranks = reference.find_settled_rows(jnp).cumsum()
    release_rows = jnp.searchsorted(ranks, 1 + jnp.arange(_RUN_COUNT) * ranks[-1] // _RUN_COUNT)
    totals, counts = lax.map(run, release_rows - burn_in)
    exponents = jnp.sort(totals.sum(0) / counts.sum(), descending=True)
    return jnp.where(exponents < np.log(10 * MIN_STRETCH), -jnp.inf, exponents), counts.sum()
