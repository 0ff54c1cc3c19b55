"""The utilisation of an accelerator's batch under a budget of episodes. It runs on any device.

    python -m studies.benchmarks.lanes

A batch with an accelerator's layout, but fewer seeds, runs on the default device. A batch element
is utilised in a loop iteration if its run takes a step or a reset.
"""

import dataclasses
from unittest import mock

import jax
import numpy as np

import jaxchaos as jc
from jaxchaos.backend.jobs import CHUNK_LENGTH, JobRunner
from jaxchaos.sweeps import planning, workers
from studies.benchmarks.jobs import GRID_16, GRID_64, UNBALANCED_GRID_64
from studies.report import print_row

CHUNKS_PER_CALL = 16  # About as many as an accelerator runs in a call of 0.2 s.


def measure_utilization(agent, env, seeds, episodes, grid=None):
    """Return one batch's utilisation with and without continuous batching, and the results."""
    layouts, iteration_counts = [], []

    def choose_layout(loop, points, device):
        layout = planning.choose_accelerator_layout(loop, points, 1, 1, device)
        layouts.append(dataclasses.replace(layout, seed_count=seeds))
        return layouts[-1]

    class CountingRunner(JobRunner):
        def advance(self, chunk_count, chunk_length=CHUNK_LENGTH):
            previous_iteration = np.array(self.state.iteration)
            progress = super().advance(CHUNKS_PER_CALL, chunk_length)
            iteration_counts.append((self.state.iteration - previous_iteration).max())
            return progress

    with (
        mock.patch.object(planning, "_choose_layout", choose_layout),
        mock.patch.object(workers, "JobRunner", CountingRunner),
    ):
        results = jc.sweep(agent, env, grid=grid, seeds=seeds, episodes=episodes, progress=False)
    required_iterations, (layout,) = results["steps"].values + episodes, layouts
    executed_iterations = float(sum(iteration_counts)) * layout.row_count * layout.lane_count
    return (
        required_iterations.sum() / executed_iterations,
        required_iterations.mean() / required_iterations.max(),
        results,
    )


def main():
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    print_row(
        "Reservoir, 500 episodes", "Utilisation", "Without continuous batching", is_header=True
    )
    for name, seeds, grid in (
        ("Seeds alone", 256, None),
        ("16 points", 16, GRID_16),
        ("64 points", 16, GRID_64),
        ("64 unbalanced points", 8, UNBALANCED_GRID_64),
    ):
        *utilizations, _ = measure_utilization(
            jc.ChaoticQ(), jc.GridWorld(rotate_every=None), seeds, 500, grid
        )
        print_row(f"{name}, {seeds} seeds", *(f"{utilization:.0%}" for utilization in utilizations))


if __name__ == "__main__":
    main()
