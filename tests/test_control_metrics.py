"""The control metrics against closed forms."""

import dataclasses
import functools

import numpy as np
import pytest
from helpers import KEY, ConstantAgent, ConstantForceAgent

import jaxchaos as jc

# From x = 1, a constant force u gives x(t) = u + (1 - u) exp(-t).
DECAY = jc.FlowControl(lambda x, u: u - x, jc.Box(-2, 1), 0.1, [[1, 1]], window=0.1, max_steps=40)


@functools.cache
def get_prepared_task(**fields):
    """Return a variant of `DECAY` whose programs do not contain the search for the target."""
    return dataclasses.replace(DECAY, **fields).prepare()


def compute_expected_metrics(force, start=1.0):
    x = force + (start - force) * np.exp(-0.1 * np.arange(41))
    is_on_target = abs(x) < 0.1
    return {
        "time_to_target": is_on_target.argmax() if is_on_target.any() else 40,
        "fraction_on_target": is_on_target[21:].mean(),
        "rms_distance": np.sqrt(np.mean(x[21:] ** 2)),
        "mean_force": abs(force) / 2,
    }


@pytest.mark.parametrize("force", [0.0, -0.2, 0.5])
def test_metrics_match_closed_form(force):
    run = jc.train(ConstantForceAgent(force), get_prepared_task(), KEY, steps=1)
    metrics = jc.evaluate_control(run)
    assert dict(metrics) == pytest.approx(compute_expected_metrics(force), rel=1e-4)
    assert metrics.mean_force == metrics["mean_force"]


@pytest.mark.slow
def test_no_control_from_start_on_target_has_zero_force_and_time():
    metrics = jc.evaluate_control(jc.no_control(get_prepared_task(start=((0.05, 0.05),))))
    assert dict(metrics) == pytest.approx(compute_expected_metrics(0, start=0.05), rel=1e-4)
    assert repr(metrics).startswith("ControlMetrics(time_to_target=0, fraction_on_target=1, ")


@pytest.mark.slow
def test_metrics_are_sweep_measure_and_convert_discrete_actions_to_forces():
    grid = {"env.window": [0.1, 3.0]}
    env = jc.Levels(dataclasses.replace(DECAY, window=None), 4)  # The forces are -2, -1, 0 and 1.
    results = jc.sweep(ConstantAgent(1), env, grid=grid, steps=1, measure=jc.evaluate_control)
    results = results.squeeze()
    for name, expected in compute_expected_metrics(-1).items():
        assert results[name][0].item() == pytest.approx(expected, rel=1e-4)
    assert results["fraction_on_target"][1] == 1


@pytest.mark.slow
def test_mean_force_of_map_is_fraction_of_largest_control():
    run = jc.train(ConstantAgent(1), jc.LogisticControl().prepare(), KEY, steps=1)
    assert jc.evaluate_control(run).mean_force == pytest.approx(0.05 / 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("max_steps", [400, 14_000])
def test_trial_metrics_exclude_unfinished_trial(max_steps):
    run = jc.no_control(get_prepared_task(max_steps=max_steps))
    assert jc.share_held(run) == 1
    assert jc.control_time(run) == compute_expected_metrics(0)["time_to_target"]
