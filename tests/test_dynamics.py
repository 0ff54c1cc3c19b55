"""The `Dynamics` protocol, linearisation, Newton's method and the extended Kalman filter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm, solve_discrete_are

import jaxchaos as jc
from jaxchaos.control.kalman import ExtendedKalmanFilter
from jaxchaos.dynamics.newton import find_root_newton
from jaxchaos.dynamics.orbits import find_map_orbit
from jaxchaos.dynamics.state_space import FlowDynamics, linearize

PRIOR = np.array([1.0, -0.5]), np.array([[0.3, 0.1], [0.1, 0.2]])
MEASUREMENT_STD, PROCESS_STD = 0.2, 0.05


class Pendulum:
    """A `Dynamics` that is no task, with three nonlinear sensors that each mix the coordinates."""

    def __init__(self, array_module):
        self.xp = array_module

    def step(self, state, control):
        return state + 0.1 * self.xp.stack([state[1], control[0] - self.xp.sin(state[0])])

    def observe(self, state):
        angle, velocity = state
        return self.xp.stack([self.xp.sin(angle + velocity), angle * velocity, angle - velocity**2])


class LinearSystem:
    a, c = np.array([[1.1, 0.3], [-0.2, 0.8]]), np.array([[1.0, 2.0]])

    def step(self, state, control):
        return self.a @ state + control[0]

    def observe(self, state):
        return self.c @ state


def compute_linear_model(dynamics, state, control):
    """Return A, B and C."""

    def compute_jacobians(state, control):
        return *linearize(dynamics.step, state, control)[1:], linearize(dynamics.observe, state)[1]

    return jax.jit(compute_jacobians)(np.array(state, float), np.array(control, float))


def test_linearized_flow_matches_matrix_exponential():
    dynamics = FlowDynamics(
        lambda x, u, t: jnp.array([x[1], u[0] - 9 * jnp.sin(x[0])]), 0.1, 4, observed_indices=(1,)
    )
    a, b, c = compute_linear_model(dynamics, [np.pi, 0], [0])
    expected = expm(0.1 * np.array([[0, 1, 0], [9, 0, 1], [0, 0, 0]]))[:2]
    np.testing.assert_allclose(np.hstack([a, b]), expected, atol=1e-5)
    np.testing.assert_array_equal(c, [[0, 1]])


def test_linearized_henon_map_matches_analytic_jacobians():
    a, b, c = compute_linear_model(jc.HenonControl().inner.env.dynamics, [0.5, 0.1], [0.05])
    np.testing.assert_allclose(a, [[-2 * 1.4 * 0.5, 1], [0.3, 0]], rtol=1e-6)
    np.testing.assert_allclose(b, [[-(0.5**2)], [0]])
    np.testing.assert_array_equal(c, np.eye(2))


def test_linearized_kuramoto_sivashinsky_has_dispersion_relation():
    env = jc.KuramotoSivashinsky(sensors=4, actuators=2, length=12, points=16)
    a, b, c = compute_linear_model(env.dynamics, np.zeros(16), np.zeros(2))
    wavenumbers = 2 * np.pi * np.fft.fftfreq(16, 12 / 16)
    expected = np.sort(np.exp(env.dt * (wavenumbers**2 - wavenumbers**4)))
    np.testing.assert_allclose(np.linalg.eigvalsh(a), expected, atol=1e-5)
    assert b.shape == (16, 2)
    np.testing.assert_array_equal(c, np.eye(16)[::4])


def test_newton_iterates_match_closed_form_and_converge_quadratically(x64):
    # In the coordinates `mixing @ x`, which do not affect Newton's method, this is Heron's method.
    mixing, squares = np.array([[2.0, 1.0], [-1.0, 3.0]]), np.array([2.0, 3.0])
    guess, roots = np.linalg.solve(mixing, [1.0, 1.0]), np.sqrt(squares)
    solve = jax.jit(lambda n: find_root_newton(lambda x: (mixing @ x) ** 2 - squares, guess, n))
    for step_count in range(1, 7):
        error_ratio = ((1 - roots) / (1 + roots)) ** (2**step_count)
        expected = roots * (1 + error_ratio) / (1 - error_ratio)
        np.testing.assert_allclose(mixing @ np.array(solve(step_count)), expected, rtol=1e-12)


def test_newton_keeps_exact_root_with_singular_jacobian():
    root = jax.jit(lambda x: find_root_newton(lambda x: x**3, x, 3))(np.zeros(2))
    np.testing.assert_array_equal(root, [0, 0])


def test_orbit_search_accepts_any_dynamics_and_constant_control():
    box = [[-3, 3]] * 2
    orbit = jax.jit(lambda u: find_map_orbit(Pendulum(jnp), u, 1, box, box, jnp.zeros(2)))(
        np.array([0.5])
    )
    assert orbit.is_found
    np.testing.assert_allclose(orbit.points, [[np.arcsin(0.5), 0]], atol=1e-6)


def run_filter(dynamics, observations, controls):
    """Return the posterior and the following prediction at each step."""
    estimator = ExtendedKalmanFilter(PRIOR, MEASUREMENT_STD, PROCESS_STD)

    def step(estimate, inputs):
        posterior = estimator.update_state(dynamics, estimate, inputs[0])
        prediction = estimator.predict_state(dynamics, posterior, inputs[1])
        return prediction, (posterior, prediction)

    scan = jax.jit(lambda inputs: jax.lax.scan(step, estimator.init_state(), inputs)[1])
    return jax.device_get(scan((observations, controls)))


def compute_complex_step_jacobian(function, x):
    return np.transpose([function(x + 1e-20j * unit).imag / 1e-20 for unit in np.eye(len(x))])


def test_kalman_filter_with_nonlinear_sensors_matches_numpy_reference():
    model, rng = Pendulum(np), np.random.default_rng(0)
    controls, state, observations = rng.normal(size=(40, 1)), np.array([1.3, -0.2]), []
    for control in controls:
        observations.append(model.observe(state) + MEASUREMENT_STD * rng.normal(size=3))
        state = model.step(state, control) + PROCESS_STD * rng.normal(size=2)
    posteriors, _ = run_filter(Pendulum(jnp), np.array(observations), controls)

    q, r = PROCESS_STD**2 * np.eye(2), MEASUREMENT_STD**2 * np.eye(3)
    mean, covariance = PRIOR[0], PRIOR[1] + q
    for index, control in enumerate(controls):
        c = compute_complex_step_jacobian(model.observe, mean)
        gain = covariance @ c.T @ np.linalg.inv(c @ covariance @ c.T + r)
        mean = mean + gain @ (observations[index] - model.observe(mean))
        covariance = (np.eye(2) - gain @ c) @ covariance
        np.testing.assert_allclose(posteriors.mean[index], mean, atol=1e-5)
        np.testing.assert_allclose(posteriors.covariance[index], covariance, atol=1e-6)
        a = compute_complex_step_jacobian(lambda x, u=control: model.step(x, u), mean)
        mean, covariance = model.step(mean, control), a @ covariance @ a.T + q


def test_kalman_covariance_converges_to_riccati_solution():
    system = LinearSystem()
    _, predictions = run_filter(system, np.zeros((200, 1)), np.zeros((200, 1)))
    q, r = PROCESS_STD**2 * np.eye(2), MEASUREMENT_STD**2 * np.eye(1)
    expected = solve_discrete_are(system.a.T, system.c.T, q, r)
    assert predictions.covariance[-1] == pytest.approx(expected, rel=1e-4)
