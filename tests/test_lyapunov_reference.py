"""`lyapunov_spectrum` against analytic and published exponents."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxchaos as jc


def step_logistic(x):
    return 4 * x * (1 - x)


def step_henon(x):
    return jnp.array([1 - 1.4 * x[0] ** 2 + x[1], 0.3 * x[0]])


def step_diagonal(x):
    return x * jnp.array([0.2, 0.5, 0.9])


def compute_lorenz_field(x):
    return jnp.array([10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]])


def step_lorenz(x, dt=0.01):
    k1 = compute_lorenz_field(x)
    k2 = compute_lorenz_field(x + dt / 2 * k1)
    k3 = compute_lorenz_field(x + dt / 2 * k2)
    k4 = compute_lorenz_field(x + dt * k3)
    return x + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


FAST_CASES = [
    (step_logistic, 0.50001, {"steps": 1_000_000}, 1, [np.log(2)], 0.002),
    (step_logistic, 0.50001, {"steps": 1000}, 1, [np.log(2)], 0.02),
]
SLOW_CASES = [
    (lambda x: 0.9 * x, 1.0, {"steps": 10}, 1, [np.log(0.9)], 1e-6),
    (step_henon, [0.1, 0.1], {"steps": 100_000}, 1, [0.41922, -1.62319], 0.004),
    (step_lorenz, np.ones(3), {"steps": 200_000}, 0.01, [0.9056, 0, -14.5723], 0.015),
    (step_diagonal, np.ones(3), {"k": 2}, 1, np.log([0.9, 0.5]), 1e-4),
    (jc.MackeyGlass().flow, np.full(171, 1.2), {"k": 1, "steps": 20_000}, 17, [0.00535], 0.0004),
]


@pytest.mark.parametrize(
    ("step", "x0", "options", "step_duration", "expected", "tolerance"),
    [*FAST_CASES, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_CASES)],
)
def test_exponents_match_reference(step, x0, options, step_duration, expected, tolerance):
    exponents = np.asarray(jc.lyapunov_spectrum(step, x0, **options)) / step_duration
    np.testing.assert_allclose(exponents, expected, atol=tolerance)


@pytest.mark.slow
def test_unbounded_orbit_gives_nan_under_jit_and_vmap_and_raises_eagerly():
    def compute_exponent(r):
        return jc.lyapunov_spectrum(lambda s: {"x": r * s["x"] * (1 - s["x"])}, {"x": 0.3})[0]

    exponents = jax.jit(jax.vmap(compute_exponent))(np.float32([2.5, 4, 5]))
    np.testing.assert_allclose(exponents, [np.log(0.5), np.log(2), np.nan], atol=0.005)
    with pytest.raises(ValueError, match="stopped being finite"):
        compute_exponent(5.0)
