"""The target, window and reward of `FlowControl`, on systems in any units."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY
from vector_fields import (
    LORENZ_FIXED_POINT,
    UNIT_FORCE,
    evaluate_rossler,
    get_prepared_rossler_task,
    integrate_with_scipy,
    make_lorenz_task,
    make_rossler_task,
)

import jaxchaos as jc
from jaxchaos.core.components.decorator import replace_unchecked


def evaluate_belousov_zhabotinsky(state, u):
    """Return the field of Györgyi and Field's three-variable model, in scaled concentrations."""
    x, z, v = state
    y = 0.0896763 * z * v / (2.00869 * x + 0.01387)
    autocatalysis = (8.33e-4 - 8.33e-6 * z) * jnp.sqrt(jnp.maximum(x, 0))
    rates = [
        (0.05408 - 8.03474 * x) * y + 832.587 * autocatalysis - (0.0115886 * x + 0.029155 * z) * x,
        386.095 * autocatalysis - (0.01352 * x + 0.0831709 * v + 0.0199985) * z,
        (0.0223915 * x + 7.53559e-5) * y + 8.07384e-6 * x**2 - 4.99825e-4 * z * v,
    ]
    return 2308.62 * (jnp.array(rates) - 3.5e-4 * state + u)


def make_linear_task(rate, task_type=jc.FlowControl, **fields):
    fields |= {"parameters": {"rate": rate}}
    return task_type(lambda x, u, rate: rate * x + u, UNIT_FORCE, 0.02, [[2, 2]], **fields)


def test_rossler_orbit_matches_scipy():
    env = get_prepared_rossler_task()
    points, duration = np.array(env.target(), float), float(env.orbit.duration)
    assert duration == pytest.approx(5.8811, abs=1e-3)
    for fraction in (0.25, 1):
        expected = integrate_with_scipy(jax.jit(evaluate_rossler), points[0], fraction * duration)
        np.testing.assert_allclose(points[int(256 * fraction) % 256], expected, atol=5e-3)


@pytest.mark.slow
def test_rejects_damped_oscillation_as_periodic_orbit():
    with pytest.raises(ValueError, match="no periodic orbit"):
        make_rossler_task(a=-0.11).target()


def test_reward_increases_up_to_orbit_and_penalizes_force():
    env = get_prepared_rossler_task()
    offsets = float(env.window) * np.outer([0, 0.1, 0.5, 1, 3], [0, 0, 1])
    states = np.array(env.orbit.points)[128] + offsets
    compute_rewards = jax.jit(jax.vmap(env.reward, (0, None)))
    unforced, forced = (np.array(compute_rewards(states, np.array([u]))) for u in (0.0, -0.25))
    np.testing.assert_allclose(unforced, [1, 0.995, 0.894, 0.707, 0.316], atol=2e-3)
    np.testing.assert_allclose(1 - forced / unforced, 0.1 * 0.5**2, atol=1e-6)


@pytest.mark.slow
def test_default_window_scales_with_attractor():
    window = float(get_prepared_rossler_task().window)
    scaled_env = make_rossler_task(scale=0.01).prepare()
    assert window == pytest.approx(0.05 * 7.5, rel=0.15)
    assert scaled_env.window == pytest.approx(0.01 * window, rel=0.05)
    assert jc.evaluate_control(jc.no_control(scaled_env)).fraction_on_target < 0.2
    with pytest.raises(ValueError, match="within 0.1.* window contains the whole attractor"):
        replace_unchecked(scaled_env, window=1.0).target()  # Keeps the precomputed analysis.


@pytest.mark.slow
@pytest.mark.parametrize("rate", [-3.0, 0.3, 30.0], ids=["decays", "grows", "overflows"])
def test_default_window_scales_with_start_without_attractor(rate):
    env = make_linear_task(rate).prepare()
    assert env.window == pytest.approx(0.05 * 2, rel=1e-3)
    np.testing.assert_allclose(env.target(), [[0]], atol=1e-6)


@pytest.mark.slow
def test_subclass_reads_default_window_as_number():
    @jc.component
    class WindowReward(jc.FlowControl):
        def reward(self, x, force):
            return self.window + 0 * x[0]

    run = jc.no_control(make_linear_task(-1.0, WindowReward, max_steps=10))
    assert run.episode_return[0] == pytest.approx(10 * 0.05 * 2, rel=1e-3)


@pytest.mark.slow
def test_training_rejects_near_far_from_fixed_point():
    env = jc.FlowControl(lambda x, u: u - x, UNIT_FORCE, 0.1, [[-1, 1]], near=[0.5], window=0.05)
    with pytest.raises(ValueError, match=r"closest to near=\[0.5\] is \[0\];.*setpoint"):
        jc.train(jc.TabularQ(), jc.Binned(jc.Levels(env), jc.Partition.even(0, 1, 2)), KEY, steps=1)


@pytest.mark.slow
def test_near_selects_closest_fixed_point_unless_far():
    with pytest.raises(ValueError, match=r"is \[0, 0, 0\];.*setpoint"):
        make_lorenz_task(0.05, near=[5, 5, 9.375]).target()
    target = make_lorenz_task(0.05, near=[10, 10, 25]).target()
    np.testing.assert_allclose(target, [LORENZ_FIXED_POINT], rtol=1e-5)


@pytest.mark.slow
def test_fixed_point_has_tolerance_per_coordinate():
    def evaluate_field(x, u, drive):
        return [drive - jnp.sin(x[0]) + u[0], 101325 - x[1]]

    start = [[0, 1], [101300, 101350]]
    env = jc.FlowControl(evaluate_field, UNIT_FORCE, 0.1, start, parameters={"drive": 0.5})
    assert np.sin(np.array(env.target())[0, 0]) == pytest.approx(0.5, abs=1e-5)
    with pytest.raises(ValueError, match="no fixed point"):
        dataclasses.replace(env, parameters={"drive": 1.2}).target()


@pytest.mark.slow
def test_finds_stiff_orbit_with_period_of_about_an_episode():
    start = [[0.023, 0.024], [0.61, 0.62], [0.846, 0.847]]
    env = jc.FlowControl(evaluate_belousov_zhabotinsky, jc.Box(-1e-4, 1e-4), 5e-5, start, period=1)
    prepared = env.prepare()
    x0, duration = np.array(prepared.target(), float)[0], float(prepared.orbit.duration)
    assert duration > 0.9 * env.max_steps * env.dt
    with jax.enable_x64(True):
        field = jax.jit(lambda x: evaluate_belousov_zhabotinsky(x, 0))
        final_x = integrate_with_scipy(field, x0, duration, method="LSODA", atol=1e-10)
    np.testing.assert_allclose(final_x, x0, rtol=0.02)
    with pytest.raises(ValueError, match="stiff"):
        dataclasses.replace(env, dt=1e-3).target()


@pytest.mark.parametrize(
    "env",
    [
        pytest.param(make_rossler_task(), marks=pytest.mark.slow),
        jc.LogisticControl(),
        jc.MackeyGlass(),
    ],
    ids=["flow", "map", "delay"],
)
def test_traced_step_of_unprepared_task_omits_target_search(env):
    def count_operations(env):
        def take_first_step(draws):
            state = env.reset(draws[: env.spec.reset_draws])
            return env.step(state, env.spec.make_zero_action(), draws[: env.spec.step_draws])

        return str(jax.make_jaxpr(take_first_step)(np.zeros(8))).count(" = ")

    assert count_operations(env) < 1.5 * count_operations(env.prepare())


@pytest.mark.slow
def test_field_may_close_over_tracer():
    def find_target(setpoint):
        return jc.FlowControl(lambda x, u: setpoint - x + u, UNIT_FORCE, 0.1, [[0, 1]]).target()

    targets = jax.jit(jax.vmap(find_target))(np.array([0.25, 3]))
    np.testing.assert_allclose(np.ravel(targets), [0.25, 3], rtol=1e-6)
