"""The Riccati solver, `lqr` and `pyragas` on flows, against SciPy and theory."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.linalg import expm, solve_discrete_are
from vector_fields import LORENZ_FIXED_POINT, get_prepared_rossler_task, make_lorenz_task

import jaxchaos as jc
from jaxchaos.core.components.decorator import replace_unchecked
from jaxchaos.dynamics.riccati import solve_periodic_riccati


def make_saddle_task(task_type=jc.FlowControl, coupling=1.0):
    """Return a task with its target at (1, 0). Without `coupling`, x[0] is uncontrollable."""

    def evaluate_saddle(x, u, coupling):
        return jnp.array([coupling * x[1], 2 * (x[0] - 1) + u[0]]) + (1 - coupling) * (x - 1)

    fields = {"parameters": {"coupling": coupling}, "max_steps": 100, "window": 0.1}
    return task_type(evaluate_saddle, jc.Box(-9, 9), 0.05, [[0, 2], [-1, 1]], **fields)


def compute_scipy_gains(a, b, control_cost):
    r = control_cost * np.eye(b.shape[1])
    p = solve_discrete_are(a, b, np.eye(len(a)), r)
    return np.linalg.solve(r + b.T @ p @ b, b.T @ p @ a)


def compute_zero_order_hold(rates, dt):
    """Return the discrete A and B from the continuous [A B], for one control."""
    return np.hsplit(expm(dt * np.pad(rates, ((0, 1), (0, 0))))[:-1], [-1])


SADDLE_A, SADDLE_B = compute_zero_order_hold([[0, 1, 0], [2, 0, 1]], 0.05)
SADDLE_GAINS = compute_scipy_gains(SADDLE_A, SADDLE_B, 30 * (0.1 / 9) ** 2)


@pytest.fixture(scope="module")
def saddle_run():
    return jc.lqr(make_saddle_task().prepare(), effort=30)


@given(st.integers(0, 2**32 - 1), st.integers(1, 4), st.floats(1e-3, 1e3))
def test_riccati_solver_matches_scipy(seed, size, control_cost):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(size, size)), rng.normal(size=(size, 2))
    expected = compute_scipy_gains(a, b, control_cost)
    gains = solve_periodic_riccati(a[None], b[None], np.array([0]), control_cost)
    np.testing.assert_allclose(gains[0], expected, atol=1e-6 * abs(expected).max())


def test_periodic_gains_are_limit_of_backward_recursion():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(3, 2, 2)), rng.normal(size=(3, 2, 1))
    p, expected = np.eye(2), np.zeros((3, 1, 2))
    for k in [2, 1, 0] * 200:
        expected[k] = np.linalg.solve(0.5 + b[k].T @ p @ b[k], b[k].T @ p @ a[k])
        p = np.eye(2) + a[k].T @ p @ (a[k] - b[k] @ expected[k])
    gains = solve_periodic_riccati(a, b, np.array([1, 2, 0]), 0.5)
    np.testing.assert_allclose(gains, expected, rtol=1e-8)


def test_lqr_gains_match_scipy(saddle_run):
    np.testing.assert_allclose(saddle_run.agent.gains[0], SADDLE_GAINS, rtol=1e-3)


def test_exponents_of_lqr_run_match_closed_loop_eigenvalues(saddle_run):
    multipliers = np.linalg.eigvals(SADDLE_A - SADDLE_B @ SADDLE_GAINS)
    expected = np.sort(np.log(abs(multipliers)))[::-1] / 0.05
    np.testing.assert_allclose(jc.lyapunov_spectrum(saddle_run, steps=1000), expected, rtol=0.01)


@pytest.mark.slow
def test_exponents_of_task_match_open_loop_eigenvalues(saddle_run):
    exponents = jc.lyapunov_spectrum(saddle_run.env, steps=200, burn_in=100)
    np.testing.assert_allclose(exponents, [2**0.5, -(2**0.5)], rtol=0.01)


@pytest.mark.slow
def test_trial_metrics_of_lqr_run_match_its_trace(saddle_run):
    is_on_target = jc.trace(saddle_run, episodes=40)["on_target"].values.reshape(40, 100)
    assert jc.control_time(saddle_run) == pytest.approx(is_on_target.argmax(1).mean(), rel=0.25)
    assert jc.share_held(saddle_run) > 0.99


@pytest.mark.slow
def test_lqr_converges_for_small_dt_and_large_effort():
    x, dt = LORENZ_FIXED_POINT[0], 1e-4
    env = make_lorenz_task(dt, near=LORENZ_FIXED_POINT, window=1).prepare()
    a, b = compute_zero_order_hold([[-10, 10, 0, 0], [1, -1, -x, 1], [x, x, -8 / 3, 0]], dt)
    expected = compute_scipy_gains(a, b, 1000 / 5**2)
    gains = np.array(jc.lqr(env, effort=1000).agent.gains[0])
    np.testing.assert_allclose(gains, expected, atol=0.01 * abs(expected).max())
    assert abs(np.linalg.eigvals(a - b @ gains)).max() < 1


@pytest.mark.slow
def test_lqr_with_kalman_filter_stabilizes_lorenz_from_one_sensor():
    run = jc.lqr(jc.LorenzControl().prepare(), effort=1)
    assert jc.evaluate_control(run).fraction_on_target > 0.9


def test_lqr_rejects_subclass_with_another_target():
    @jc.component
    class ShiftedTarget(jc.FlowControl):
        def distance(self, x):
            return jnp.abs(x[0] - 0.5)

    with pytest.raises(ValueError, match="ShiftedTarget overrides distance or on_target"):
        jc.lqr(make_saddle_task(ShiftedTarget))


def test_lqr_rejects_uncontrollable_unstable_mode():
    with pytest.raises(ValueError, match="not stabilisable.*uncontrollable"):
        jc.lqr(make_saddle_task(coupling=0.0))


def test_pyragas_default_delay_at_fixed_point_is_tuned(saddle_run):
    agent = jc.pyragas(saddle_run.env, gain=1).agent
    # The saddle does not oscillate, so the candidates are tenths of an episode of duration 5.
    assert min(abs(agent.delay - 0.5 * np.arange(1, 10))) < 1e-6
    response = SADDLE_B / np.linalg.norm(SADDLE_B)
    np.testing.assert_allclose(agent.sensor_weights, response, rtol=1e-4)


@pytest.mark.slow
def test_pyragas_stabilizes_rossler_orbit_with_vanishing_force():
    run = jc.pyragas(replace_unchecked(get_prepared_rossler_task(), window=0.5), gain=0.2)
    final_steps = jc.trace(run).isel(step=slice(-30, None))
    assert final_steps["on_target"].all()
    assert abs(final_steps["action"]).max() < 0.05  # A tenth of the bound.
    tangential, transverse = jc.lyapunov_spectrum(run, steps=3000, k=2, burn_in=1000)
    assert abs(tangential) < 0.01
    assert transverse < -0.03
