"""`lqr` on setpoints, drives, angles, delays and noise, against SciPy and least squares."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.linalg import expm, solve_discrete_are

import jaxchaos as jc
from jaxchaos.backend.small_matrices import solve_positive_definite
from jaxchaos.control.lqr import make_estimator
from jaxchaos.control.tracking import TrackingRegulator

DT, WINDOW, BOUND, EFFORT = 0.05, 0.1, 200, 3000
A, B = np.hsplit(expm(DT * np.array([[0, 1, 0], [2, 0, 1], [0, 0, 0]]))[:2], [2])
R = EFFORT * (WINDOW / BOUND) ** 2


def make_saddle_task(task_type=jc.FlowControl, **fields):
    start = [[0.9, 1.1], [-0.1, 0.1]]
    fields |= {"window": WINDOW, "max_steps": 100}
    force = jc.Box(-BOUND, BOUND)
    return task_type(lambda x, u: [x[1], 2 * x[0] + u[0]], force, DT, start, **fields)


def evaluate_reference(t):
    return jnp.array([1 + 0.2 * jnp.sin(3 * t), 0])  # It is infeasible.


@pytest.mark.slow
def test_delayed_setpoint_control_matches_lqr_on_augmented_state():
    run = jc.lqr(make_saddle_task(setpoint=[1, 0], delay=2).prepare(), effort=EFFORT)
    np.testing.assert_allclose(run.agent.trim, [-2], rtol=1e-5)
    # The augmented state is the offset, followed by the two pending inputs minus the trim.
    a, b, q = np.eye(4, k=1), np.eye(4)[:, 3:], np.diag([1.0, 1, 0, 0])
    a[:2, :3] = np.hstack([A, B])
    p = solve_discrete_are(a, b, q, R)
    gains = np.linalg.solve(R + b.T @ p @ b, b.T @ p @ a)
    trace = jc.trace(run)
    forces = np.append([0, 0], trace["action"]) + 2
    states = np.column_stack([trace["x"].values - [1, 0], forces[:-2], forces[1:-1]])
    np.testing.assert_allclose(forces[2:], -states @ gains[0], atol=2e-3)

    multipliers = np.sort(abs(np.linalg.eigvals(a - b @ gains)))[::-1]
    exponents = jc.lyapunov_spectrum(run, steps=1000)
    np.testing.assert_allclose(exponents, np.log(multipliers[:2]) / DT, rtol=0.02)
    with pytest.raises(ValueError, match="cannot hold the task's setpoint"):
        jc.pyragas(run.env)


def test_kalman_filter_converges_to_scipy_covariance():
    env = make_saddle_task(sensors=(0,), noise=0.05, process_noise=[0.1, 0.4])
    estimator = make_estimator(env, (np.zeros(2), np.eye(2)), noise_fraction=0)

    def filter_step(_, estimate):
        estimate = estimator.update_state(env.dynamics, estimate, jnp.zeros(1))
        return estimator.predict_state(env.dynamics, estimate, jnp.zeros(1))

    estimate = jax.jit(lambda: jax.lax.fori_loop(0, 200, filter_step, estimator.init_state()))()
    expected = solve_discrete_are(A.T, np.eye(2)[:, :1], DT * np.diag([0.1, 0.4]) ** 2, 0.05**2)
    np.testing.assert_allclose(estimate.covariance, expected, rtol=1e-3)


def test_tracking_regulator_matches_batch_least_squares():
    horizon, time, x = 12, 0.7, np.array([1.1, 0.1])
    agent = TrackingRegulator(make_saddle_task(setpoint=evaluate_reference), None, EFFORT, horizon)
    control, plan = jax.jit(lambda x: agent.compute_control(x, time, agent.init_plan()))(x)

    powers = [np.linalg.matrix_power(A, k) for k in range(horizon + 1)]
    response = np.block(
        [[powers[max(k - j, 0)] @ B * (j <= k) for j in range(horizon)] for k in range(horizon)]
    )
    references = jax.vmap(evaluate_reference)(time + DT * np.arange(1, horizon + 1))
    errors = np.ravel(references) - np.vstack(powers[1:]) @ x
    expected = np.linalg.solve(response.T @ response + R * np.eye(horizon), response.T @ errors)
    np.testing.assert_allclose(control, expected[:1], rtol=1e-3)
    next_offset = A @ x + B @ expected[:1] - plan.states[0]
    next_control = BOUND * (plan.controls[0] + plan.gains[0] @ next_offset)
    np.testing.assert_allclose(next_control, expected[1:2], rtol=1e-3)


@pytest.mark.slow
def test_exponents_of_tracking_run_match_finite_horizon_gains():
    env = make_saddle_task(setpoint=evaluate_reference)
    agent = TrackingRegulator(env, None, EFFORT, 5)
    run = jc.train(agent, env.prepare(), jax.random.key(0), episodes=1)
    p = np.eye(2)
    for _ in range(agent.horizon):
        closed_loop = A - B @ B.T @ p @ A / (R + B.T @ p @ B)
        p = np.eye(2) + A.T @ p @ closed_loop
    expected = np.sort(np.log(abs(np.linalg.eigvals(closed_loop))))[::-1] / DT
    np.testing.assert_allclose(jc.lyapunov_spectrum(run, steps=2000), expected, rtol=0.02)


@given(st.integers(0, 2**32 - 1))
def test_small_solver_matches_numpy(seed):
    factor, right_side = np.random.default_rng(seed).normal(size=(2, 3, 3))
    matrix = factor @ factor.T + 0.1 * np.eye(3)
    solution = jax.jit(solve_positive_definite)(matrix, right_side)
    np.testing.assert_allclose(solution, np.linalg.solve(matrix, right_side), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_tracking_rejects_subclass_with_another_distance():
    @jc.component
    class PositionOnly(jc.FlowControl):
        def distance(self, x):
            return jnp.abs(x[0] - self.time)

    with pytest.raises(ValueError, match="PositionOnly overrides distance"):
        jc.lqr(make_saddle_task(PositionOnly, setpoint=evaluate_reference))


@pytest.mark.slow
def test_filtered_tracking_run_loads_with_two_lambdas(tmp_path):
    env = make_saddle_task(error=lambda x, t: x[0] - jnp.cos(t), sensors=(0,), noise=0.01, delay=1)
    estimator = make_estimator(env, (np.array([1.0, 0]), 0.01 * np.eye(2)), noise_fraction=0.01)
    agent = TrackingRegulator(env, estimator, 1.0, 20)
    run = jc.train(agent, env.prepare(), jax.random.key(0), episodes=1)
    jc.save_run(run, tmp_path / "run.npz")
    loaded = jc.load_run(tmp_path / "run.npz", env=env)
    assert (loaded.agent.model.field, loaded.agent.model.error) == (env.field, env.error)
    jax.tree.map(np.testing.assert_array_equal, loaded.agent_state, run.agent_state)
    assert "\n" not in repr(loaded)
    assert jc.evaluate_control(loaded).fraction_on_target > 0.95


@pytest.fixture
def tasks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return runpy.run_module("studies.control_problems")["TASKS"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "has_target_line"),
    [
        ("Driven Duffing orbit", True),
        ("Hover", True),
        ("Tracked sine", True),
        ("Two Lorenz flows", False),
        ("Inverted pendulum", True),
        ("Lorenz with delay and noise", True),
    ],
)
def test_lqr_holds_target(tasks, name, has_target_line):
    env = tasks[name].prepare()
    trace = jc.trace(jc.lqr(env), episodes=10)
    assert trace["on_target"].values.reshape(10, 400)[:, 200:].mean() >= 0.95
    ax = jc.plot.phase_portrait(trace, env)
    assert len(ax.lines) == 2 + has_target_line
    if env.angles:  # Episodes start on both sides of the cut, and no line crosses the plot.
        assert set(np.sign(trace["x"].values[::400, 0])) == {-1, 1}
        assert np.nanmax(abs(np.diff(ax.lines[0].get_xdata()))) < 1
    assert len(jc.plot.orbit(trace, 0).lines) == 2 + (env.setpoint is not None)
    plt.close("all")
