"""Flows and the Kuramoto-Sivashinsky field against SciPy's solvers, theory and known returns."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, ConstantAgent, ConstantForceAgent, record_compilations
from vector_fields import (
    LORENZ_FIXED_POINT,
    UNIT_FORCE,
    evaluate_lorenz,
    integrate_with_scipy,
    make_rossler_task,
)

import jaxchaos as jc


@jc.component
class ProportionalController(jc.Agent):
    gain: float

    def init(self, weights, spec):
        return None

    def step(self, weights, state, now, draws):
        return None, -self.gain * now.observation, True


def integrate_lorenz_step(x, force):
    return integrate_with_scipy(lambda x: evaluate_lorenz(x, force), x, 0.05)


@pytest.mark.slow
def test_lorenz_control_matches_scipy_and_observes_noisy_y():
    env = jc.LorenzControl().prepare()
    trace = jc.trace(jc.train(ConstantForceAgent(0.0, 4.0), env, KEY, steps=1))
    x, force = trace["x"].values, trace["action"].values
    assert (force.min(), force.max(), len(x)) == (-5, 5, 400)
    for index in range(0, 399, 20):
        expected = integrate_lorenz_step(x[index], force[index])
        np.testing.assert_allclose(x[index + 1], expected, atol=2e-3)
    assert np.std(trace["observation"].values[:, 0] - x[:, 1]) == pytest.approx(0.3, rel=0.15)
    np.testing.assert_allclose(env.target(), [LORENZ_FIXED_POINT], rtol=1e-5)


@pytest.mark.slow
def test_lorenz_wing_matches_scipy():
    env = jc.LorenzWing().prepare()

    @jax.jit
    def take_first_step(action):
        state = env.reset(jnp.full(env.spec.reset_draws, 0.5))
        return env.step(state, action, jnp.zeros(3))[0].x

    for action, force in enumerate([-1, 0, 1]):
        expected = integrate_lorenz_step([10, 10, 10], [force])
        np.testing.assert_allclose(take_first_step(action), expected, atol=2e-3)


@pytest.mark.slow
def test_lorenz_wing_rewards_negative_x():
    record = {"is_negative": lambda step: step.now.observation[0] < 0}
    run = jc.train(ConstantAgent(1), jc.LorenzWing().prepare(), KEY, episodes=100, record=record)
    np.testing.assert_allclose(run.episode_return, 500 * run.records["is_negative"], atol=0.01)
    assert 200 < np.mean(run.episode_return) < 300  # The wings are mirror images.


def test_kuramoto_sivashinsky_matches_scipy():
    env = jc.KuramotoSivashinsky(sensors=5).prepare()
    u = np.array(jax.jit(env.reset)(np.array([0.3, 0.6])))
    action = np.random.default_rng(0).uniform(-1, 1, 8)
    wavenumbers = np.arange(33) * 0.08**0.5
    offsets = (np.arange(64)[None] - 8 * np.arange(8)[:, None] + 32) % 64 - 32
    forcing = action @ np.exp(-((offsets * 2 * np.pi / 64) ** 2) / 0.02)

    def evaluate_field(u):
        linear_term = np.fft.irfft((wavenumbers**2 - wavenumbers**4) * np.fft.rfft(u))
        return linear_term - u * np.fft.irfft(1j * wavenumbers * np.fft.rfft(u)) + forcing

    next_u, reward, _ = jax.jit(env.step)(u, action, np.zeros(0))
    expected = integrate_with_scipy(evaluate_field, u.astype(float), 0.05, method="Radau")
    np.testing.assert_allclose(next_u, expected, atol=2e-4)
    expected_cost = np.sqrt(np.mean(expected**2)) + 0.2 * np.linalg.norm(action)
    assert reward == pytest.approx(-expected_cost, rel=1e-4)
    np.testing.assert_array_equal(jax.jit(env.observe)(u), u[[0, 13, 26, 38, 51]])


@pytest.mark.slow
@pytest.mark.parametrize(("gain", "expected"), [(0, -1126), (2, -127)])
def test_kuramoto_sivashinsky_gives_known_returns(gain, expected):
    env = jc.KuramotoSivashinsky().prepare()
    run = jc.train(ProportionalController(gain), env, KEY, episodes=60)
    assert np.mean(run.episode_return) == pytest.approx(expected, rel=0.1)


@pytest.mark.slow
def test_parameters_and_force_bound_sweep_without_recompiling():
    def evaluate_saddle(x, u, rate):
        return jnp.array([x[1], rate * (x[0] - 1) + u[0]])

    fields = {"parameters": {"rate": 2}, "max_steps": 100, "window": 0.1}
    env = jc.FlowControl(evaluate_saddle, jc.Box(-9, 9), 1e-3, [[2, 2], [0, 0]], **fields)

    def measure_velocities(rates, bounds):
        grid = {"parameters.rate": rates, "force.high": bounds}
        record = {"velocity": lambda step: step.now.observation[1]}
        results = jc.sweep(ConstantForceAgent(99.0), env, grid=grid, steps=1, record=record)
        return results["velocity"].squeeze()

    measure_velocities([1.0, 2.0], [3.0, 4.0])
    with record_compilations() as compilations:
        velocities = measure_velocities([5.0, 7.0], [10.0, 20.0])
    assert not compilations
    np.testing.assert_allclose(velocities, [[0.015, 0.025], [0.017, 0.027]], rtol=1e-3)


def evaluate_selected_field(x, u, field_index):
    """Select a field by a traced parameter, so that all three share one program."""
    fields = [jnp.array(evaluate_lorenz(x, u)), x**2 + u, 2 + jnp.sin(x)]
    return jnp.where(field_index == 0, fields[0], jnp.where(field_index == 1, *fields[1:]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("field_index", "dt", "message"),
    [(0, 0.5, "too long to integrate"), (1, 0.05, "state diverged"), (2, 0.05, "no fixed point")],
)
def test_training_reports_fault_of_flow(field_index, dt, message):
    parameters = {"field_index": field_index}
    env = jc.FlowControl(
        evaluate_selected_field, UNIT_FORCE, dt, [[1, 2]] * 3, parameters=parameters
    )
    with pytest.raises(ValueError, match=message):
        jc.train(ConstantForceAgent(0.0), env, KEY, episodes=1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"sensors": [3]}, "sensors must list coordinates from 0 to 2"),
        ({"near": [0, 0]}, "near must have 3"),
        ({"start": [[1, 0]] * 3}, r"start must give \(lowest, highest\)"),
        ({"field": lambda x, u, **_: x[:2]}, "must return a vector of 3"),
        ({"field": lambda x, u, **_: np.sin(x)}, "cannot be traced"),
        ({"field": lambda x, u, **_: [x[1], u[1], 0]}, "out of bounds, given .* u of 1"),
        ({"field": lambda x, u, **_: [x[3], u[0], 0]}, "out of bounds, given x of 3"),
        ({"force": jc.Box(0, np.inf)}, "force must have finite bounds"),
        ({"parameters": {"a": np.nan}}, "parameters.a must be finite"),
    ],
)
def test_flow_control_rejects_invalid_field(fields, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(make_rossler_task(), **fields)
