"""Time `sweep` against baseline implementations, per useful step, interleaved on the same cores.

    OPENBLAS_NUM_THREADS=1 python -m studies.benchmarks.cpu

Each figure is the best of three repetitions. It excludes compilation, but not network construction.
"""

import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import jax
import numpy as np

import jaxchaos as jc
from studies.benchmarks import peers, usual_scan
from studies.benchmarks.jobs import (
    FISHER_EIGEN_GRID,
    GRID_16,
    GRID_64,
    Q_LEARNING_GRID,
    UNBALANCED_GRID_64,
)
from studies.benchmarks.timing import time_call
from studies.report import format_number, parse_options, print_row

CORE_COUNT, EPISODES, STEPS = os.cpu_count(), 500, 100_000
ENV = jc.GridWorld(rotate_every=None)


def compare_implementations(job_name, implementations):
    """Time functions that return their useful step count. The first one calls `sweep`."""
    best_nanoseconds = dict.fromkeys(implementations, np.inf)
    for repetition in range(4):  # The first compiles.
        for name, run_implementation in implementations.items():
            seconds, steps = time_call(run_implementation)
            if repetition:
                best_nanoseconds[name] = min(best_nanoseconds[name], seconds / steps * 1e9)
    (_, sweep_time), *baselines = best_nanoseconds.items()
    for name, baseline_time in baselines:
        print_row(
            job_name,
            name,
            format_number(baseline_time),
            format_number(sweep_time),
            f"{baseline_time / sweep_time:.2f}",
        )


def map_on_threads(function, items):
    with ThreadPoolExecutor(CORE_COUNT) as threads:
        return list(threads.map(function, items))


def make_sweep_implementation(*args, **options):
    def run_implementation():
        results = jc.sweep(*args, progress=False, **options)
        return float(results["steps"].where(~results["diverged"]).sum())

    return {"jaxchaos": run_implementation}


def make_numba_implementation(seeds, grid, units=200, episodes=10**9, steps=-1):
    arrays = usual_scan.to_grid_arrays(ENV)

    def sample_network(seed):
        return usual_scan.sample_network(seed, len(arrays[0]), units)

    def run_implementation():
        networks = map_on_threads(sample_network, range(seeds))
        runs = itertools.product(range(seeds), *grid.values())
        return sum(
            map_on_threads(
                lambda x: peers.train_numba_reservoir(networks[x[0]], arrays, episodes, steps, *x),
                runs,
            )
        )

    return {"Numba": run_implementation}


def scan_over_seeds(seed_count=32, steps=10_000):
    """Run the plain JAX baseline. Every step counts as useful, although run lengths differ."""
    networks = jax.tree.map(
        lambda *x: np.stack(x), *map_on_threads(usual_scan.sample_network, range(seed_count))
    )
    keys = jax.random.split(jax.random.key(0), seed_count)
    usual_scan.train(networks, keys, usual_scan.to_grid_arrays(ENV), steps).block_until_ready()
    return seed_count * steps


def run_numpy(arrays, seed):
    return peers.train_numpy_reservoir(usual_scan.sample_network(seed), arrays, EPISODES, seed)


def run_reservoirpy(arrays, seed):
    return peers.train_reservoirpy(arrays, EPISODES, seed)


def time_reservoirs():
    for name, grid, seeds, units, budget in (
        ("64 seeds alone", {}, 64, 200, {"episodes": 1000}),
        ("64 points x 4 seeds", GRID_64, 4, 200, {"episodes": 300}),
        ("64 points x 4 seeds, by steps", GRID_64, 4, 200, {"steps": 20_000}),
        ("64 unbalanced points x 4 seeds", UNBALANCED_GRID_64, 4, 200, {"episodes": 300}),
        ("16 points x 8 seeds", GRID_16, 8, 200, {"episodes": EPISODES}),
        ("50 units, 64 points x 4 seeds", GRID_64, 4, 50, {"episodes": EPISODES}),
        ("1,000 units, 64 points x 2 seeds", GRID_64, 2, 1000, {"episodes": 10}),
    ):
        grid = grid and grid | {"learning_rate": np.multiply(grid["learning_rate"], 200 / units)}
        implementations = make_sweep_implementation(
            jc.ChaoticQ(units), ENV, grid=grid or None, seeds=seeds, **budget
        )
        compare_implementations(
            f"Reservoir, {name}",
            implementations | make_numba_implementation(seeds, grid, units, **budget),
        )


def time_tabular_agents():
    for name, agent, grid, train_fn in (
        ("Fisher-Eigen", jc.FisherEigen(), FISHER_EIGEN_GRID, peers.train_numba_fisher_eigen),
        ("Q-learning", jc.TabularQ(), Q_LEARNING_GRID, peers.train_numba_q_learning),
    ):
        runs = list(itertools.product(range(4), *grid.values()))
        implementations = make_sweep_implementation(
            agent, jc.LogisticControl(), grid=grid, seeds=4, steps=STEPS
        ) | {
            "Numba": lambda train_fn=train_fn, runs=runs: sum(
                map_on_threads(lambda x: train_fn(STEPS, *x), runs)
            )
        }
        compare_implementations(f"{name}, 16 x 16 points x 4 seeds", implementations)


def time_other_baselines():
    arrays = usual_scan.to_grid_arrays(ENV)
    with ProcessPoolExecutor(CORE_COUNT, multiprocessing.get_context("spawn")) as processes:

        def make_process_implementation(run):
            return lambda: sum(processes.map(run, itertools.repeat(arrays), range(4 * CORE_COUNT)))

        implementations = make_sweep_implementation(
            jc.ChaoticQ(), ENV, seeds=64, episodes=EPISODES
        ) | {
            "plain JAX scan": scan_over_seeds,
            "NumPy": make_process_implementation(run_numpy),
            "reservoirpy with Gymnasium": make_process_implementation(run_reservoirpy),
        }
        compare_implementations("Reservoir, 64 seeds alone", implementations)


def main():
    parts = {
        "reservoirs": time_reservoirs,
        "tables": time_tabular_agents,
        "others": time_other_baselines,
    }
    part_names = parse_options(__doc__, parts=parts).parts
    print(f"{CORE_COUNT} cores, jax {jax.__version__}")
    print_row("Job", "Peer", "Peer, ns a step", "jaxchaos, ns a step", "Speed-up", is_header=True)
    for part in part_names:
        parts[part]()


if __name__ == "__main__":
    main()
