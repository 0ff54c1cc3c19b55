"""The progress bar and the callback of `train`, and the score that a `Run` prints."""

import dataclasses
import sys
import threading

import jax
import numpy as np
import pytest
from helpers import (
    KEY,
    ConstantAgent,
    PointMass,
    record_compilations,
    skip_llvm_optimization,
    wait_until,
)

import jaxchaos as jc
from jaxchaos.backend.fingerprints import compute_fingerprint
from jaxchaos.training import progress

AGENT, ENV, EPISODES = jc.TabularQ(), jc.GridWorld(), 500


def train_agent(**options):
    return jc.train(AGENT, ENV, KEY, episodes=EPISODES, **options)


def get_bar_threads():
    return [x for x in threading.enumerate() if isinstance(x, progress._TrainingBar)]


def assert_same_run(actual, expected):
    for name in ("agent_state", "episode_return", "episode_length", "steps"):
        jax.tree.map(np.testing.assert_array_equal, getattr(actual, name), getattr(expected, name))


def assert_metrics_match_curves(history, run):
    """Compare each report with the episodes that ended since the previous one."""
    boundaries = [0, *(metrics["episode"] for metrics in history)]
    for name in ("episode_return", "episode_length"):
        curve, expected = np.asarray(getattr(run, name), float), np.nan
        for metrics, start, stop in zip(history, boundaries, boundaries[1:], strict=False):
            expected = curve[start:stop].mean() if stop > start else expected
            assert metrics[name] == pytest.approx(expected, abs=1e-4, nan_ok=True)
    assert (history[-1]["step"], history[-1]["episode"]) == (run.steps, run.episodes)
    assert [metrics["progress"] for metrics in history].count(1) == 1


@pytest.fixture(scope="module")
def run():
    return train_agent()


def test_monitoring_changes_no_result_and_compiles_nothing(run, capsys):
    history = []
    with record_compilations() as compilations:
        monitored_run = train_agent(progress=True, callback=history.append)
    assert not compilations
    assert_same_run(monitored_run, run)
    assert_metrics_match_curves(history, run)
    assert len(history) > 50
    assert {type(value) for metrics in history for value in metrics.values()} == {int, float}
    stdout, stderr = capsys.readouterr()
    assert not stdout
    assert "500/500" in stderr
    assert f"return={history[-1]['episode_return']:.4g}]" in stderr


def test_default_bar_needs_a_terminal_and_a_long_run(run, capsys, monkeypatch):
    def get_output(**options):
        train_agent(**options)
        return capsys.readouterr().err

    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(progress, "_BAR_DELAY_SECONDS", 0)
    assert not get_output()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "500/500" in get_output()
    assert not get_output(progress=False)
    monkeypatch.setattr(progress, "_BAR_DELAY_SECONDS", 3600)
    assert not get_output()


def test_bar_is_shown_during_compilation(capsys):
    outputs = []

    def has_drawn_bar():
        outputs.append(capsys.readouterr().err)
        return "compiling" in "".join(outputs)

    def raise_interrupt(step):
        wait_until(has_drawn_bar)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jc.train(ConstantAgent(), ENV, KEY, steps=9, record={"x": raise_interrupt}, progress=True)
    assert not get_bar_threads()


def test_exception_in_callback_propagates_and_closes_the_bar(run, capsys):
    with pytest.raises(KeyError, match="loss"):
        train_agent(progress=True, callback=lambda metrics: metrics["loss"])
    assert not get_bar_threads()
    assert capsys.readouterr().err.endswith("\n")


def test_options_are_ignored_under_a_trace(capsys):
    def hash_program(**options):
        trace = jax.make_jaxpr(lambda key: jc.train(ConstantAgent(), ENV, key, steps=9, **options))
        return compute_fingerprint(trace(KEY))

    history = []
    assert hash_program(progress=True, callback=history.append) == hash_program()
    assert not history
    assert not capsys.readouterr().err


def test_invalid_options_raise():
    with pytest.raises(TypeError, match="callback must be a function .* not 3"):
        train_agent(callback=3)
    with pytest.raises(TypeError, match="progress must be .* not 'yes'"):
        train_agent(progress="yes")


@pytest.mark.slow
def test_python_task_reports_metrics_without_changing_the_result():
    env, history = jc.PythonTask("FrozenLake-v1"), []
    expected = jc.train(ConstantAgent(), env, KEY, episodes=100)
    with record_compilations() as compilations:
        run = jc.train(ConstantAgent(), env, KEY, episodes=100, callback=history.append)
    assert not compilations
    assert_same_run(run, expected)
    assert_metrics_match_curves(history, run)
    assert len(history) > 3


@pytest.mark.slow
def test_resumed_run_with_windows_reports_cumulative_counts_and_exact_means(run):
    history = []
    resumed = jc.train(AGENT, ENV, KEY, steps=30_000, start=run, callback=history.append)
    assert (history[-1]["step"], history[-1]["episode"]) == resumed.trained
    episode_counts = np.diff([EPISODES, *(metrics["episode"] for metrics in history)])
    total_length = np.nansum(episode_counts * [metrics["episode_length"] for metrics in history])
    assert 30_000 - ENV.max_steps < total_length < 30_000.1


@pytest.mark.slow
def test_classical_controller_and_evaluation_show_no_bar(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_BAR_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "is_interactive", lambda: True)
    with skip_llvm_optimization():
        jc.evaluate(jc.no_control(PointMass(action_limit=2)), episodes=3)
    assert not capsys.readouterr().err


def test_run_prints_the_mean_of_its_last_tenth(run):
    score = np.mean(run.episode_return[-50:])
    assert repr(run).endswith(f"score={score:.4g} (mean return of the last 50 records))")


@pytest.mark.parametrize(
    ("returns", "status", "episodes", "expected"),
    [
        ([7.0], 0, 1, "7 (return of the only episode))"),
        ([1.0, 2.0], 0, 2, "2 (return of the last record))"),
        ([*range(18), np.nan, np.nan], 0, 18, "16.5 (mean return of the last 2 records))"),
        (
            [[0, 1], [0, 2], [9, np.nan]],
            [0, 0, 1],
            [2, 2, 1],
            "1.5 (return of the last record, averaged over 2 of 3 runs))",
        ),
        ([1.0, np.nan], 1, 1, ""),
        ([np.nan], 0, 0, ""),
        ([], 0, 0, ""),
    ],
)
def test_score_of_short_batched_diverged_and_empty_runs(run, returns, status, episodes, expected):
    fields = {"episode_return": returns, "status": status, "episodes": episodes}
    run = dataclasses.replace(run, **{name: np.array(x) for name, x in fields.items()})
    assert repr(run).partition("score=")[2] == expected


def test_traced_or_abstract_run_prints_no_score(run):
    run, texts = dataclasses.replace(run, env=jc.TMaze()), []
    texts.append(repr(jax.eval_shape(lambda x: texts.append(repr(x)) or x, run)))
    assert [text.startswith("Run(") and "score" not in text for text in texts] == [True, True]
