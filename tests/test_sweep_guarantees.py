"""The six guarantees in docs/how-to/sweeps.md, for each kind of batch layout.

The environment is a user-defined chaotic flow, in which a rounding difference soon changes the run.
"""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import xarray
from helpers import Lorenz, assert_same_results, record_compilations, run_python

import jaxchaos as jc
from jaxchaos.backend.jobs import CompiledJob
from jaxchaos.sweeps import replay

pytestmark = pytest.mark.slow

DIVERGENT_RATE = 1e20
GRID = {"rho": [28, 29, 30, 31, 32], "learning_rate": [0.001, 0.002, DIVERGENT_RATE]}
RECORD = {"height": lambda step: step.next_env_state[2] * step.now.reward + step.env_state[0]}


class Case(NamedTuple):
    agent: jc.Agent
    env: jc.Task
    options: dict

    def run_sweep(self, **options):
        return jc.sweep(self.agent, self.env, **self.options | {"seeds": 3} | options)

    def get_stable_points(self):
        if "grid" not in self.options:
            return [{}]
        return [{"rho": rho, "learning_rate": 0.002} for rho in (28, 30, 32)]


CASES = {
    "single run": Case(
        jc.SelfTuningChaoticQ(units=40, density=0.3), Lorenz(), {"episodes": 8, "record": RECORD}
    ),
    "batched configurations": Case(
        jc.ChaoticQ(units=40, density=0.3, gain=2), Lorenz(), {"steps": 1200, "grid": GRID}
    ),
    "continuous batching": Case(
        jc.ChaoticQ(units=100, density=0.1, gain=2),
        Lorenz(),
        {"episodes": 8, "grid": GRID, "record": RECORD},
    ),
    "batched seeds": Case(
        jc.TabularQ(),
        jc.Binned(Lorenz(), jc.Partition.even([-1, -1, 0], [1, 1, 2], 4)),
        {"episodes": 8, "measure": lambda run: run.agent_state.action},
    ),
}


def get_start_states(trajectory):
    return trajectory["x"].groupby(trajectory["episode"]).first()[:7]


@functools.cache
def compute_reference_start_states():
    case = CASES["batched seeds"]
    return get_start_states(jc.replay(case.agent, case.env, case.run_sweep(seeds=[2])))


def check_budget_and_divergence(case, results):
    """Check guarantees 1 and 5."""
    should_diverge = results.get("learning_rate", 0) == DIVERGENT_RATE
    assert (results["diverged"] == should_diverge).all()
    assert (results["episode_return"][..., -1].isnull() | ~results["diverged"]).all()
    if "episodes" in case.options:
        is_complete = results["episode_length"].count("episode") == case.options["episodes"]
    else:
        is_complete = results["steps"] == case.options["steps"]
    assert (is_complete != should_diverge).all()


def check_replay_and_start_states(case, results, expected_start_states):
    """Check guarantees 2 and 4."""
    for point in case.get_stable_points():
        run = results.sel(seed=2, **point)
        trajectory = jc.replay(case.agent, case.env, run)  # It raises on any difference.
        assert trajectory.sizes["step"] == run["steps"]
        np.testing.assert_array_equal(get_start_states(trajectory), expected_start_states)
        if "episode" in results.dims:
            returns = trajectory["reward"].astype(float).groupby(trajectory["episode"]).sum()
            np.testing.assert_allclose(returns, run["episode_return"], rtol=1e-6)
    subset = jc.replay(case.agent, case.env, run, episodes=[1, 5, 6])
    expected = trajectory.isel(step=trajectory["episode"].isin([1, 5, 6]))
    xarray.testing.assert_identical(subset, expected)


def check_trained_run(case, results, path):
    """Check guarantee 4 for `trained`, whose run must be in its state at the last step."""
    expected = results.sel(seed=2, **case.get_stable_points()[-1])
    run = jc.trained(case.agent, case.env, expected)
    for name in ("episode_length", "episode_return", "steps"):
        np.testing.assert_array_equal(getattr(run, name), expected[name])
    for name, values in run.records.items():
        np.testing.assert_array_equal(values, expected[name])
    if "grid" in case.options:
        assert (run.env.rho, run.agent.learning_rate) == (32, 0.002)
    if "measure" in case.options:
        assert run.agent_state.action == expected["measure"]
    jc.save_run(run, path)
    assert jc.load_run(path).trained.step == expected["steps"]


def check_seed_and_executor_independence(case, results):
    """Check guarantee 3."""
    with ThreadPoolExecutor(1) as executor:
        assert_same_results(case.run_sweep(seeds=[2], executor=executor), results.sel(seed=[2]))


def check_store(case, results, store):
    """Check guarantee 6."""
    xarray.testing.assert_identical(jc.load(store), results)
    with pytest.raises(ValueError, match="another experiment: agent.discount"):
        case._replace(agent=dataclasses.replace(case.agent, discount=0.5)).run_sweep(store=store)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_guarantees_hold(case, tmp_path, monkeypatch):
    results = case.run_sweep(store=tmp_path / "store")
    check_budget_and_divergence(case, results)
    check_seed_and_executor_independence(case, results)
    check_store(case, results, tmp_path / "store")

    expected_start_states, compiled_jobs = compute_reference_start_states(), []

    def trace_once(batch):
        """Share one trace between replays, each of which would trace the user code again."""
        if not compiled_jobs:
            compiled_jobs.append(CompiledJob(batch))
        return compiled_jobs[0]

    with monkeypatch.context() as patch:
        patch.setattr(replay, "CompiledJob", trace_once)
        check_replay_and_start_states(case, results, expected_start_states)
        check_trained_run(case, results, tmp_path / "run.npz")

    # A new trace reuses the executables, for any seed and configuration.
    with record_compilations() as compilations:
        run = results.sel(seed=1, **case.get_stable_points()[0])
        jc.replay(case.agent, case.env, run, episodes=0)
    assert not compilations


def test_another_process_replays_or_reports_a_different_instruction_set(tmp_path):
    run = CASES["single run"].run_sweep(store=tmp_path).sel(seed=1)
    code = """
        import sys, jaxchaos as jc
        from test_sweep_guarantees import CASES, RECORD
        case, run = CASES["single run"], jc.load(sys.argv[1]).sel(seed=1)
        try:
            print(jc.replay(case.agent, case.env, run, record=RECORD).sizes["step"])
        except RuntimeError as error:
            print(error)
    """
    assert int(run_python(code, tmp_path)) == run["steps"]
    if "X86" in run.attrs["experiment"] or "AVX" in run.attrs["experiment"]:
        output = run_python(code, tmp_path, XLA_FLAGS="--xla_cpu_max_isa=SSE4_2")
        assert "differs from the record: instruction set was" in output
