"""Drives, setpoints, error functions, angles, delays and noise, against SciPy and theory."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, ConstantForceAgent, record_compilations
from hypothesis import given, strategies as st
from scipy.integrate import solve_ivp
from vector_fields import UNIT_FORCE, evaluate_lorenz, make_lorenz_task

import jaxchaos as jc
from jaxchaos.dynamics import angles
from jaxchaos.dynamics.trim import find_trim

DRIVE_PERIOD = 2 * np.pi / 1.2


def evaluate_driven_saddle(x, t, u, stiffness):
    return [x[1], stiffness * x[0] + jnp.cos(1.2 * t) + u[0]]


def evaluate_pendulum(x, u):
    return [x[1], u[0] - jnp.sin(x[0])]


def make_task(field=evaluate_pendulum, **fields):
    return jc.FlowControl(field, UNIT_FORCE, 0.2, [[-1, 1], [-1, 1]], **fields)


@functools.cache
def prepare_driven_task(stiffness, drive_period=DRIVE_PERIOD):
    fields = {"parameters": {"stiffness": stiffness}, "drive_period": drive_period}
    return make_task(evaluate_driven_saddle, delay=2, window=0.1, **fields).prepare()


def simulate(env, actions):
    """Return the states and rewards from the centre of `start`, without noise."""

    def take_step(state, action):
        state, reward, _ = env.step(state, action, jnp.full(env.spec.step_draws, 0.5))
        return state, (state, reward)

    state = env.reset(jnp.full(env.spec.reset_draws, 0.5))
    return jax.lax.scan(take_step, state, actions)[1]


@pytest.mark.parametrize(
    "field",
    [
        lambda t, x, u, a: a * x + t * u,
        lambda x, t, u, a: a * x + t * u,
        lambda x, u, t, a: a * x + t * u,
        lambda x, u, a, t: a * x + t * u,
        lambda x, u, *, t, **parameters: parameters["a"] * x + t * u,
    ],
)
def test_field_receives_time_in_any_position(field):
    env = make_task(field, parameters={"a": 2}, setpoint=[0, 0])
    assert env.dynamics.field(np.array([1.0, 2.0]), np.array([10.0]), 3.0).tolist() == [32, 34]


def test_driven_and_delayed_trajectory_matches_scipy():
    actions = np.random.default_rng(0).uniform(-1, 1, (80, 1))
    states, _ = jax.jit(simulate)(prepare_driven_task(-2.0), actions)
    x, expected = np.zeros(2), []
    for step, force in enumerate([0, 0, *actions[:-2, 0]]):
        x = solve_ivp(
            lambda t, x, force=force: [x[1], -2 * x[0] + np.cos(1.2 * t) + force],
            (0.2 * step, 0.2 * (step + 1)),
            x,
            rtol=1e-8,
        ).y[:, -1]
        expected.append([*x, np.cos(0.24 * (step + 1)), np.sin(0.24 * (step + 1))])
    np.testing.assert_allclose(states.observation, expected, atol=1e-3)


@pytest.mark.parametrize("stiffness", [-2.0, 9.0], ids=["neutral", "multiplier-of-7e6"])
def test_driven_orbit_matches_particular_solution(stiffness):
    env, phases = prepare_driven_task(stiffness), 2 * np.pi * np.arange(256) / 256
    expected = np.column_stack([np.cos(phases), -1.2 * np.sin(phases)]) / -(1.44 + stiffness)
    np.testing.assert_allclose(env.orbit.points, expected, atol=1e-4)
    assert env.orbit.is_found
    # The distance is from the point in phase with the drive, not from the nearest point.
    compute_distance = jax.jit(lambda env, t, x: env.bind_time(t).distance(x))
    distances = [compute_distance(env, k * DRIVE_PERIOD, expected[64]) for k in (3.25, 0.75)]
    np.testing.assert_allclose(distances, [0, 2 * abs(expected[64, 1])], atol=1e-4)


def test_drive_period_may_be_rounded_but_not_wrong():
    assert not prepare_driven_task(9.0, 5.24).analysis.is_drive_aperiodic
    with pytest.raises(ValueError, match="drive_period=6.28, but field does not repeat"):
        prepare_driven_task(9.0, 6.28).target()


@pytest.mark.slow
def test_subharmonic_orbit_closes_after_two_drive_periods_only():
    def evaluate_duffing(t, x, u):
        return [x[1], x[0] - x[0] ** 3 - 0.3 * x[1] + 0.5 * jnp.cos(1.2 * t) + u[0]]

    points = np.array(make_task(evaluate_duffing, drive_period=DRIVE_PERIOD, period=2).target())
    field, times = jax.jit(evaluate_duffing), DRIVE_PERIOD * np.arange(3)
    solution = solve_ivp(field, times[[0, 2]], points[0], t_eval=times, args=([0.0],), rtol=1e-7)
    np.testing.assert_allclose(solution.y.T, points[[0, 256, 0]], atol=5e-3)
    assert abs(points[256] - points[0]).max() > 0.1


@pytest.mark.slow
def test_autonomous_orbit_may_rotate_in_an_angle():
    def evaluate_field(x, u):
        return [jnp.cos(x[1]) - x[0] + u[0], 1]

    env = make_task(evaluate_field, period=1, angles=(1,), window=0.01, max_steps=100).prepare()
    x, phase = np.array(env.target()).T
    np.testing.assert_allclose(x, (np.sin(phase) + np.cos(phase)) / 2, atol=1e-3)
    assert env.distance(np.array([-0.5, -np.pi])) < 1e-3


@pytest.mark.slow
def test_variance_under_process_noise_is_independent_of_dt():
    env = jc.FlowControl(
        lambda x, u: u - 2 * x, UNIT_FORCE, 0.1, [[0, 0]], setpoint=0, process_noise=1, window=1
    )
    env = dataclasses.replace(env, max_steps=10**6)

    def measure_variances(**grid):
        record = {"variance": lambda step: step.next_env_state.x[0] ** 2}
        results = jc.sweep(ConstantForceAgent(0.0), env, grid=grid, steps=200_000, record=record)
        return results["variance"].mean("window").squeeze()

    measure_variances(dt=[0.1, 0.2], process_noise=[0.5, 1.0], setpoint=[0.0, 0.1])
    with record_compilations() as compilations:
        variances = measure_variances(dt=[0.05, 0.5], process_noise=[0.2, 3], setpoint=[0.2, 0.3])
    assert not compilations
    expected = (variances["process_noise"] ** 2 / 4).broadcast_like(variances)  # sigma^2 / 2a
    np.testing.assert_allclose(variances, expected, rtol=0.04)


@pytest.mark.slow
def test_agent_observes_angles_and_moving_setpoint():
    fields = {"setpoint": lambda t, rate: [rate * t, rate], "parameters": {"rate": 2.0}}
    env = make_task(angles=(0,), window=1, max_steps=50, **fields).prepare()
    states, rewards = jax.jit(simulate)(env, np.ones((50, 1)))
    (angle, velocity), reference = np.array(states.x).T, 2 * 0.2 * np.arange(1, 51)
    expected = [np.cos(angle), np.sin(angle), velocity, np.cos(reference), np.sin(reference)]
    assert env.spec.features == 6
    np.testing.assert_allclose(states.observation.T, [*expected, np.full(50, 2)], atol=1e-5)
    assert abs(angle).max() <= np.pi < np.unwrap(angle).max()
    distance = np.hypot(np.angle(np.exp(1j * (angle - reference))), velocity - 2)
    np.testing.assert_allclose(rewards, 0.9 / np.hypot(1, distance), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("agent", [jc.ChaoticActorCritic(), jc.LeastSquaresQ()], ids=repr)
def test_learner_accepts_every_option_at_once(agent):
    env = make_task(
        evaluate_driven_saddle,
        parameters={"stiffness": 0.0},
        drive_period=DRIVE_PERIOD,
        error=lambda x, t: x[0] - jnp.sin(t),
        angles=(0,),
        sensors=(1, 0),
        delay=2,
        process_noise=[0, 0.1],
    )
    assert env.spec.features == 3 + 2 + 1
    env = jc.Levels(env, 3) if isinstance(agent, jc.LeastSquaresQ) else env
    run = jax.eval_shape(lambda key: jc.train(agent, env, key, episodes=2), KEY)
    assert run.episode_return.shape == (2,)


@given(st.lists(st.floats(-50, 50), min_size=3, max_size=3), st.sampled_from([(0,), (2, 1)]))
def test_decoding_inverts_encoding_up_to_revolutions(values, indices):
    x = np.array(values, np.float32)
    decoded = angles.decode_angles(angles.encode_angles(x, indices), indices)
    assert abs(decoded[np.array(indices)]).max() <= np.float32(np.pi)
    np.testing.assert_allclose(angles.unwrap_angles(decoded, x, indices), x, atol=2e-5)


def test_only_errors_that_are_linear_in_an_angle_are_wrapped():
    def compute_error(x):
        return jnp.array([x[0] - x[1], 3 * (x[1] - x[0]), 10 * jnp.cos(x[0]), x[2]])

    error = jax.jit(lambda x: angles.evaluate_modulo_angles(compute_error, x, (0, 1)))
    arc = 6 - 2 * np.pi
    expected = [arc, -3 * arc, 10 * np.cos(3), 20]
    np.testing.assert_allclose(error(np.array([3.0, -3, 20])), expected, atol=1e-5)


def test_trim_respects_bounds_of_redundant_nonlinear_inputs():
    @jax.jit
    def trim_hover(x, high):
        def evaluate_field(x, u):
            return jnp.array([x[1], u[0] ** 2 + u[1] - 9.81])

        return find_trim(evaluate_field, x, jc.Box(0, high), 0.01)

    trim = trim_hover(np.array([5.0, 0]), np.array([3.0, 1]))
    assert trim.is_equilibrium
    assert (trim.control <= np.array([3, 1])).all()
    assert trim.control[0] ** 2 + trim.control[1] == pytest.approx(9.81, rel=1e-5)
    assert not trim_hover(np.array([5.0, 0]), np.array([3.0, 0.8])).is_equilibrium
    assert not trim_hover(np.array([5.0, 0.1]), np.array([3.0, 1])).is_equilibrium


@pytest.mark.slow
def test_setpoint_must_be_an_equilibrium_within_force_bounds():
    env = make_lorenz_task(0.02, setpoint=[5, 5, 9.375])
    with pytest.raises(ValueError, match=r"setpoint=\[5, 5, 9.375\].* u=\[-5\].*unreachable"):
        env.target()
    env = dataclasses.replace(env, force=jc.Box(-100, 100))
    expected = -evaluate_lorenz([5, 5, 9.375], [0])[1]
    np.testing.assert_allclose(env.prepare().trim_force, [expected], rtol=1e-5)
    assert dataclasses.replace(env, setpoint=[5, 5, 9.4]).target().shape == (1, 3)
    with pytest.raises(ValueError, match=r"setpoint=\[5, 5, 12\].*unreachable"):
        dataclasses.replace(env, setpoint=[5, 5, 12]).target()


@pytest.mark.slow
def test_rejects_angle_in_which_field_is_aperiodic():
    with pytest.raises(ValueError, match=r"angles=\(0, 1\) includes coordinate 1"):
        make_task(angles=(0, 1), error=jnp.sin).target()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"setpoint": [1, 2, 3]}, r"setpoint must have 2 .*\[1.0, 2.0, 3.0\]"),
        ({"setpoint": [0, np.nan]}, "setpoint must have 2 finite"),
        ({"setpoint": "top"}, "setpoint must be an array of numbers, not 'top'"),
        ({"setpoint": jnp.sin}, r"setpoint must return a vector of 2 numbers, not shape \(1,\)"),
        ({"setpoint": lambda t: [np.sin(t), 0]}, "setpoint cannot be traced"),
        ({"setpoint": [0, 0], "error": jnp.sin}, r"setpoint=\[0, 0\] and error=sin conflict"),
        ({"setpoint": [0, 0], "near": [1, 0]}, r"setpoint=\[0, 0\] and near=\[1, 0\] conflict"),
        ({"error": jnp.sin, "period": 2}, "error=sin and period=2 conflict"),
        ({"error": [0, 0]}, r"error must be a function, not \[0, 0\]"),
        ({"error": lambda x: x[2]}, "error indexes an array out of bounds"),
        ({"error": lambda x: x[2:]}, r"error must return a vector .* not shape \(0,\)"),
        ({"error": lambda x, u: x}, "error cannot be called with x of 2 coordinates"),
        ({"drive_period": 3}, "drive_period=3 is given, but field has no parameter named t"),
        ({"field": lambda x, u, t: x * t}, "parameter t, .* but drive_period=None"),
        ({"field": lambda x, t: x * t, "drive_period": 1}, "field cannot be called with x .* u"),
        ({"angles": (2,)}, r"angles must list coordinates from 0 to 1, not \(2,\)"),
        ({"angles": (0, 0)}, "angles must list each coordinate once"),
        ({"delay": 0.5}, "delay must be an integer, not 0.5"),
        ({"delay": 1001}, "delay must be at least 0 and at most 1,000, not 1001"),
        ({"process_noise": -1}, "process_noise must be .* not -1"),
        ({"process_noise": [1, 1, 1]}, "process_noise must be a number or 2 numbers"),
        ({"parameters": {"mass": 1}}, "parameters has 'mass', which is not a parameter"),
    ],
)
def test_rejects_invalid_goal(fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_task(**fields)
