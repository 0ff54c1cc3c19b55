"""Lyapunov exponents are accurate for any units, offset, run length and stiffness, or rejected."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from vector_fields import UNIT_FORCE, evaluate_lorenz, evaluate_rossler

import jaxchaos as jc
from jaxchaos.dynamics.signatures import wrap_user_function
from jaxchaos.dynamics.tangents import compute_orthonormal_basis, make_random_basis

LORENZ_EXPONENTS = [0.9056, 0, -14.5723]
ROSSLER_EXPONENTS = [0.0714, 0, -5.3943]


def evaluate_duffing(x, t):
    return [x[1], x[0] - x[0] ** 3 - 0.25 * x[1] + 0.3 * jnp.cos(t)]


def evaluate_autonomous_duffing(x):
    return [*evaluate_duffing(x, x[2]), 1]


@pytest.mark.parametrize(("phase", "steps"), [(0, 10**6), (10**6, 300_000)])
@pytest.mark.slow
def test_growing_phase_preserves_exponents(phase, steps):
    dt = 10**4 / steps
    exponents = jc.lyapunov_spectrum(evaluate_autonomous_duffing, [0.2, 0, phase], steps, dt=dt)
    np.testing.assert_allclose(exponents, [0.115, 0, -0.365], atol=0.012)
    assert exponents.sum() == pytest.approx(-0.25, abs=1e-4)  # The divergence of the field.


@pytest.mark.slow
def test_rejects_phase_beyond_float32_resolution():
    with pytest.raises(ValueError, match="float32 cannot resolve the state"):
        jc.lyapunov_spectrum(evaluate_autonomous_duffing, [0.2, 0, 1e7], 10_000, dt=0.01)


@pytest.mark.slow
def test_exponents_are_invariant_to_units_and_offsets_within_float32_resolution():
    def compute_exponents(scale, offset):
        def evaluate_field(x):
            return scale * evaluate_rossler((x - offset) / scale)

        return jc.lyapunov_spectrum(
            evaluate_field, scale * jnp.array([1, 1, 0]) + offset, 50_000, dt=0.1
        )

    scales = jnp.array([[1e-3, 1, 1e3], [1e-6, 1, 1e6], [1e6, 1, 1e-6], [1, 1, 1], [1, 1, 1]])
    exponents = jax.vmap(compute_exponents)(scales, jnp.array([0, 0, 0, 1e4, 1e7]))
    np.testing.assert_allclose(exponents[:4], [ROSSLER_EXPONENTS] * 4, atol=0.008, rtol=0.002)
    assert np.isnan(exponents[4]).all()


@pytest.mark.slow
def test_rejects_map_with_offset_beyond_float32_resolution():
    def evaluate_shifted_logistic(x):
        return 1e5 + 4 * (x - 1e5) * (1e5 + 1 - x)

    with pytest.raises(ValueError, match="cannot resolve|collapsed"):
        jc.lyapunov_spectrum(evaluate_shifted_logistic, 1e5 + 0.3)


@pytest.mark.slow
def test_resolves_stiff_direction_in_which_state_is_zero():
    exponents = jc.lyapunov_spectrum(lambda x: [x[1], -x[0], -270 * x[2]], [1, 0, 0], dt=0.01)
    np.testing.assert_allclose(exponents, [0, 0, -270], atol=0.01)


@pytest.mark.parametrize("dt", [1e-4, 1e-3, 0.2])
@pytest.mark.slow
def test_default_run_length_adapts_to_dt(dt):
    exponents = jc.lyapunov_spectrum(evaluate_lorenz, [1, 1, 1], dt=dt)
    np.testing.assert_allclose(exponents, LORENZ_EXPONENTS, atol=0.06)


def test_warns_if_fixed_run_has_not_converged():
    with pytest.warns(RuntimeWarning, match="not converged in 10,000 steps, which give .* ± "):
        jc.lyapunov_spectrum(evaluate_lorenz, [1, 1, 1], 10_000, dt=1e-3)


@pytest.mark.slow
def test_rejects_default_run_that_reaches_substep_limit(monkeypatch):
    monkeypatch.setattr("jaxchaos.dynamics.exponents._MAX_OPERATION_COUNT", 0)
    with pytest.raises(ValueError, match="not converged.*a longer dt"):
        jc.lyapunov_spectrum(evaluate_lorenz, [1, 1, 1], dt=1e-7, k=1)


@pytest.mark.slow
def test_task_with_long_step_is_resolved_unless_substeps_are_too_few():
    start = [[1, 2]] * 3
    exponents = jc.lyapunov_spectrum(
        jc.FlowControl(evaluate_lorenz, UNIT_FORCE, 2, start, substeps=200)
    )
    np.testing.assert_allclose(exponents, LORENZ_EXPONENTS, atol=0.03)
    with pytest.raises(ValueError, match="too long to integrate in 4 substeps"):
        jc.lyapunov_spectrum(jc.FlowControl(evaluate_lorenz, UNIT_FORCE, 1, start), steps=10)


@pytest.mark.slow
def test_contraction_below_precision_gives_nan_and_warning():
    rotation = np.array([[0.6, 0.8], [-0.8, 0.6]])
    matrix = rotation @ np.diag([0.5, 1e-12]) @ rotation.T
    with pytest.warns(RuntimeWarning, match="pass k=1"):
        exponents = jc.lyapunov_spectrum(lambda x: matrix @ x, [1, 1])
    assert exponents[0] == pytest.approx(np.log(0.5), abs=1e-4)
    assert not np.isfinite(exponents[1])


@pytest.mark.slow
def test_driven_field_receives_time():
    exponents = jc.lyapunov_spectrum(evaluate_duffing, [0.2, 0], 100_000, dt=0.1)
    np.testing.assert_allclose(exponents, [0.115, -0.365], atol=0.012)


def test_map_receives_step_index_as_time():
    exponent = jc.lyapunov_spectrum(lambda t, x: jnp.where(t % 2, 0.1, 0.9) * x, 1.0, 320)
    assert exponent[0] == pytest.approx(np.log(0.3), abs=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda t, x: x * t,
        lambda x, t: x * t,
        lambda x, *, t: x * t,
        lambda x, t=0.0, /: x * t,
        lambda t, x, u: x * t + u[0],
        lambda x, force, t, gain=1: gain * x * t + np.ones((2, 3)) @ force,
        jax.jit(lambda t, x: x * t),
    ],
)
def test_parameters_are_bound_by_name(function):
    x = jnp.array([1.0, 2.0])
    np.testing.assert_array_equal(wrap_user_function(function, x)(x, 3.0), [3, 6])


@pytest.mark.parametrize(
    ("function", "dt", "message"),
    [
        (lambda x, params: -params[0] * x, 0.01, "parameter 'params' has no value"),
        (lambda time, x: -x, 0.01, "parameter 'x' has no value.*named 't' the time"),
        (lambda x: [x[1], x[2], x[3]], 0.01, "indexes an array out of bounds"),
        pytest.param(
            evaluate_lorenz,
            None,
            "if the function is a vector field, pass dt",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda x: [x[1], x[2], 2 * jnp.sign(x[0]) - 0.6 * x[2] - x[1] - 1.2 * x[0]],
            0.1,
            "discontinuous",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_rejects_invalid_function(function, dt, message):
    with pytest.raises(ValueError, match=message):
        jc.lyapunov_spectrum(function, [1, 1, 1], 2000, dt=dt, k=1)


@pytest.mark.parametrize("vector_count", [3, 9])
def test_gram_schmidt_matches_lapack(vector_count):
    vectors = np.random.default_rng(1).normal(size=(vector_count, 9))
    basis, log_growth = jax.jit(compute_orthonormal_basis)(
        vectors, make_random_basis(vector_count, 9, 9)
    )
    q, r = np.linalg.qr(vectors.T)
    np.testing.assert_allclose(basis, (q * np.sign(np.diag(r))[None]).T, atol=1e-5)
    np.testing.assert_allclose(log_growth, np.log(abs(np.diag(r))), atol=1e-5)
