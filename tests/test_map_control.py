"""Control of maps: the target orbit, the OGY controller, and the trial metrics."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, ConstantAgent

import jaxchaos as jc

LOGISTIC = jc.LogisticControl()
LOGISTIC_FIXED_POINT = 1 - 1 / 3.8


def make_tent_task(controls=(0, -0.03, 0.03)):
    return jc.MapControl(
        lambda x, slope: slope * jnp.minimum(x, 1 - x), 1.8, controls, [[0, 1]], [[0.1, 0.9]]
    )


def measure_trials(run):
    return {"control_time": jc.control_time(run), "share_held": jc.share_held(run)}


def compute_sorted_target(env):
    return np.sort(env.inner.env.target(), axis=0)


@pytest.mark.slow
def test_targets_match_closed_forms():
    np.testing.assert_allclose(compute_sorted_target(LOGISTIC), [[LOGISTIC_FIXED_POINT]], rtol=1e-6)
    expected = (4.8 + np.sqrt(0.8 * 4.8) * np.array([[-1], [1]])) / 7.6
    target = compute_sorted_target(jc.LogisticControl(period=2))
    np.testing.assert_allclose(target, expected, rtol=1e-5)
    x = (-0.7 + np.sqrt(0.49 + 4 * 1.35)) / 2.7
    np.testing.assert_allclose(compute_sorted_target(jc.HenonControl()), [[x, 0.3 * x]], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("rate", [2.8, 3.3, 4.5])
def test_default_target_lies_within_attractor(rate):
    # The attractor comes very close to the other fixed point, 0.
    ricker = jc.MapControl(lambda x, r: x * jnp.exp(r - x), rate, [0], [[0, 40]], [[0.1, 10]])
    np.testing.assert_allclose(ricker.target(), [[rate]], rtol=1e-5)


def test_least_control_time_of_logistic_map():
    assert jc.least_control_time(LOGISTIC) == pytest.approx(3.91, abs=0.01)


@pytest.mark.slow
def test_least_control_time_retraces_jitted_map_after_edit():
    settings = {"scale": 0.97}
    jitted_map = jax.jit(lambda x, r: settings["scale"] * r * x * (1 - x))
    env = jc.MapControl(jitted_map, 3.8, LOGISTIC.controls, [[0, 1]], [[0.05, 0.95]])
    assert jc.least_control_time(env) != pytest.approx(3.91, abs=0.01)
    settings["scale"] = 1.0
    assert jc.least_control_time(env) == pytest.approx(3.91, abs=0.01)


@pytest.mark.slow
def test_fisher_eigen_approaches_least_control_time_and_holds_target():
    results = jc.sweep(jc.FisherEigen(), LOGISTIC, seeds=16, steps=100_000, measure=measure_trials)
    medians, min_time = results.median("seed"), jc.least_control_time(LOGISTIC)
    assert min_time < medians["control_time"] < 1.1 * min_time
    assert medians["share_held"] >= 0.8


def simulate_trials(policy, start_count=20_001):
    """Return `control_time` and `share_held` on the logistic map, from their definitions."""
    x, is_on_target = np.linspace(0.05, 0.95, start_count), np.zeros((251, start_count), bool)
    for step_index in range(251):
        is_on_target[step_index] = np.abs(x - LOGISTIC_FIXED_POINT) < 0.005
        x = (3.8 + policy(x)) * x * (1 - x)
    times = np.where(is_on_target[:200].any(axis=0), is_on_target.argmax(axis=0), 200)
    hold_indices = times + np.arange(1, 51)[:, None]
    return times.mean(), is_on_target[hold_indices, np.arange(start_count)].mean()


@pytest.mark.slow
def test_control_time_without_control_matches_definition():
    run = jc.train(ConstantAgent(0), LOGISTIC.prepare(), KEY, steps=1)
    expected, _ = simulate_trials(lambda x: 0)
    assert jc.control_time(run, steps=1_000_000) == pytest.approx(expected, rel=0.02)


def test_trial_metrics_of_ogy_match_definitions():
    def compute_ogy_control(x, point=LOGISTIC_FIXED_POINT):
        control = (3.8 - 2) * (x - point) / (point * (1 - point))
        return np.where(np.abs(control) <= 0.1, control, 0)

    run = jc.ogy(LOGISTIC)
    expected_time, expected_fraction = simulate_trials(compute_ogy_control)
    assert jc.control_time(run, steps=300_000) == pytest.approx(expected_time, rel=0.04)
    assert jc.share_held(run, steps=300_000) == pytest.approx(expected_fraction, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "steps"),
    [
        (jc.LogisticControl(period=2, bins=400), 300_000),
        (jc.HenonControl(), 1_000_000),
        (make_tent_task().binned(400), 300_000),
    ],
    ids=["period 2", "henon", "tent"],
)
def test_fisher_eigen_and_ogy_stabilize_other_maps(env, steps):
    assert jc.share_held(jc.train(jc.FisherEigen(), env.prepare(), KEY, steps=steps)) > 0.7
    assert jc.share_held(jc.ogy(env)) > 0.5  # Many of its trials time out before arrival.


@pytest.mark.slow
def test_lqr_stabilizes_map_with_continuous_control():
    env = jc.MapControl(
        lambda x, r: r * x * (1 - x), 3.8, jc.Box(-0.1, 0.1), [[0, 1]], [[0.1, 0.9]]
    ).prepare()
    state, _, _ = env.step((jnp.float32(0.5),), jnp.array([0.04]), jnp.zeros(0))
    assert state[0] == pytest.approx(3.84 / 4)
    assert jc.share_held(jc.lqr(env)) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "message"),
    [
        (make_tent_task(controls=(0, 0.9)).binned(10), "moved the state out of the range"),
        (jc.LogisticControl(r=3.7, period=3), "no orbit of period 3"),
        (jc.LogisticControl(r=2.8), "is stable"),
    ],
    ids=["out of bounds", "missing orbit", "stable orbit"],
)
def test_training_reports_fault_of_map(env, message):
    with pytest.raises(ValueError, match=message):
        jc.train(ConstantAgent(1), env.prepare(), KEY, steps=200)


@pytest.mark.slow
def test_target_follows_batched_and_changing_parameter():
    def record_targets(r):
        env = jc.Changing.of(LOGISTIC, "r", [r, r - 0.1], after=[1], unit="steps")
        record = {"x": lambda step: step.env.inner.inner.orbit.points[0, 0]}
        return jc.train(ConstantAgent(0), env, KEY, steps=2, record=record).records["x"]

    targets = jax.vmap(record_targets)(jnp.array([3.8, 3.9]))
    np.testing.assert_allclose(targets, 1 - 1 / np.array([[3.8, 3.7], [3.9, 3.8]]), rtol=1e-6)


@pytest.mark.slow
def test_traced_target_is_nan_if_stable():
    compute_targets = jax.jit(jax.vmap(lambda r: jc.LogisticControl(r).inner.env.target()))
    targets = compute_targets(np.array([3.8, 2.8]))
    np.testing.assert_allclose(targets, [[[LOGISTIC_FIXED_POINT]], [[np.nan]]], rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, r: x * np.exp(r * (1 - x)), "MapControl.map cannot be traced.*NumPy"),
        (lambda x, r: jnp.array([r * x[1]]), "MapControl.map indexes an array out of bounds"),
    ],
    ids=["numpy", "out of bounds"],
)
def test_rejects_invalid_map(function, message):
    with pytest.raises(ValueError, match=message):
        jc.MapControl(function, 3, [0], [[0, 4]], [[0.5, 1]])


@pytest.mark.parametrize("function", [jc.ogy, jc.least_control_time])
def test_rejects_flow_where_map_is_required(function):
    with pytest.raises(TypeError, match="env must be a task that controls a map, such as"):
        function(jc.LorenzControl())
