"""Continuous batching, and the batch layouts for accelerators and AVX-512, on any device."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from helpers import ConstantAgent, assert_same_results

import jaxchaos as jc
from jaxchaos.backend.batching import update_where
from jaxchaos.backend.jobs import JobRunner
from jaxchaos.core import resources
from jaxchaos.sweeps import planning, workers
from jaxchaos.sweeps.layout import BatchLayout

AGENT = jc.ChaoticQ(units=30, density=0.3, gain=2)
ENV = jc.GridWorld.from_text("S....\n.##..\n....G")
EPISODE_COUNT, SEED_COUNT = 150, 32


def set_accelerator_layout(monkeypatch, seed_count):
    def choose_layout(loop, row_count, device):
        layout = planning.choose_accelerator_layout(loop, row_count, 1, 1, device)
        return dataclasses.replace(layout, seed_count=seed_count)

    monkeypatch.setattr(planning, "_choose_layout", choose_layout)


@pytest.mark.slow
@pytest.mark.parametrize(
    "grid",
    [None, {"learning_rate": np.geomspace(0.01, 0.04, 4), "slip": [0, 0.1, 0.2, 0.3]}],
    ids=["seeds only", "grid"],
)
def test_continuous_batching_has_high_utilization_and_is_reproducible(grid, monkeypatch):
    executed_iterations = []

    class CountingRunner(JobRunner):
        def advance(self, chunk_count, *args):
            start, layout = np.array(self.state.iteration), self.setup.batch.layout
            progress = super().advance(min(chunk_count, 4), *args)
            iteration_count = int((np.array(self.state.iteration) - start).max())
            executed_iterations.append(iteration_count * layout.row_count * layout.lane_count)
            return progress

    set_accelerator_layout(monkeypatch, SEED_COUNT)
    monkeypatch.setattr(workers, "JobRunner", CountingRunner)
    results = jc.sweep(AGENT, ENV, grid=grid, seeds=SEED_COUNT, episodes=EPISODE_COUNT)
    required_iterations = results["steps"].values + EPISODE_COUNT
    static_utilization = required_iterations.mean() / required_iterations.max()
    assert static_utilization < 0.6
    assert 0.8 < required_iterations.sum() / sum(executed_iterations) <= 1

    subset = jc.sweep(AGENT, ENV, grid=grid, seeds=[11, 2, 99], episodes=EPISODE_COUNT)
    assert_same_results(subset.sel(seed=[2, 11]), results.sel(seed=[2, 11]))
    last_run = results.isel(dict.fromkeys(results["steps"].dims, -1))
    reproduced = jc.trained(AGENT, ENV, last_run)
    np.testing.assert_array_equal(reproduced.episode_length, last_run["episode_length"])


@pytest.mark.slow
def test_update_skips_branches_that_no_run_in_the_batch_takes(on_the_cpu, monkeypatch):
    executed_branches = []

    def record_branch(name):
        jax.debug.callback(lambda: executed_branches.append(name))
        return 0

    @jc.component
    class BranchingAgent(ConstantAgent):
        def step(self, weights, state, now, draws):
            return state, 1, True

        def update(self, weights, state, turn):
            jax.lax.cond(turn == 256, lambda: record_branch("on iteration"), lambda: 0)
            return 1 + update_where(state == 2, lambda: state + record_branch("on state"), state)

    set_accelerator_layout(monkeypatch, seed_count=8)
    results = jc.sweep(BranchingAgent(), jc.GridWorld(), seeds=8, episodes=5)
    assert (results["steps"] > 5 * 128).all()
    assert executed_branches == ["on iteration", "on state"]


@pytest.mark.parametrize(
    ("instruction_set", "expected"),
    [
        ("AVX512_ICL", True),
        ("X86_V4 --xla_cpu_max_isa=AVX512", True),
        ("X86_V4 --xla_cpu_max_isa=AVX2", False),
        ("X86_V3", False),
        ("ASIMDHP", False),
    ],
)
def test_avx512_is_detected_unless_an_xla_flag_disables_it(instruction_set, expected, monkeypatch):
    monkeypatch.setattr(resources, "get_instruction_set", lambda: instruction_set)
    assert resources.has_avx512() == expected


@pytest.mark.slow
def test_avx512_layout_matches_separate_training_runs(on_the_cpu, monkeypatch):
    def get_activity(run):
        return run.agent_state.activity

    monkeypatch.setattr(planning, "has_avx512", lambda: True)
    gains = np.linspace(0.3, 0.9, 64)  # Below 1 the reservoir does not amplify rounding errors.
    env = jc.GridWorld()
    results = jc.sweep(jc.ChaoticQ(), env, grid={"gain": gains}, steps=500, measure=get_activity)
    (group,) = json.loads(results.attrs["experiment"])["plans"][0]["groups"]
    assert BatchLayout(*group["shape"]).lane_count == 16
    for index in (0, 15, 24, 63):
        run = jc.train(jc.ChaoticQ(gain=gains[index]), env, jax.random.key(0), steps=500)
        np.testing.assert_allclose(results["measure"][index, 0], get_activity(run), atol=1e-4)
