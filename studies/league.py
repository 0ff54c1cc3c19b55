"""Every agent on every task, with default and with tuned hyperparameters.

python -m studies.league
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import jaxchaos as jc
from studies.classic_tasks import TUNING_TASKS
from studies.report import format_estimate, parse_options, print_row

SEEDS, TUNING_SEEDS = range(16), range(100, 103)


class Benchmark(NamedTuple):
    make_env: Callable[[], jc.Task]
    budget: dict
    score_fn: Callable  # Maps a results dataset to one score per run.
    minimize: bool = False


def make_maze_benchmark(make_env, episodes):
    budget = {"episodes": episodes, "record": {"excess": jc.ExcessSteps()}}
    return Benchmark(make_env, budget, lambda results: results["excess"].sum("episode"), True)


def make_t_maze_benchmark(length):
    return Benchmark(
        lambda: jc.TMaze(length),
        {"episodes": 2000},
        lambda results: (results["episode_return"][..., -200:] > 0.5).mean("episode"),
    )


BUILTIN_BENCHMARKS = {
    "grid": make_maze_benchmark(jc.GridWorld, 2000),
    "blocking": make_maze_benchmark(jc.blocking_maze, 1000),
    "shortcut": make_maze_benchmark(jc.shortcut_maze, 1000),
    "t-maze": make_t_maze_benchmark(10),
    "cart-pole": Benchmark(
        jc.CartPole,
        {"episodes": 1000},
        lambda results: results["episode_length"][..., -100:].mean("episode"),
    ),
    "logistic": Benchmark(
        jc.LogisticControl,
        {"steps": 100_000},
        lambda results: results["episode_return"][..., -10:].mean("window") / 50,
    ),
}
STANDARD_BENCHMARKS = {
    name: Benchmark(
        config.make_env,
        config.budget | {"measure": config.score_fn},
        lambda results: results["measure"],
    )
    for name, config in TUNING_TASKS.items()
    if name not in ("LogisticControl", "changing-grid")
}

SELF_TUNING = jc.SelfTuningChaoticQ()
TABULAR_RATES = {"learning_rate": [0.05, 0.2, 0.5, 1.0]}
READOUT_RATES = {"learning_rate": [0.001, 0.003, 0.006, 0.01]}
# Each agent is tuned over 4 step sizes, 3 exploration settings and 2 discounts.
AGENTS_AND_GRIDS = {
    "`SelfTuningChaoticQ`": (
        SELF_TUNING,
        {"learning_rate": [0.0002, 0.0004, 0.0008, 0.0016], "gain": [1.4, 1.7, 2.0]},
    ),
    "`ChaoticQ`": (jc.ChaoticQ(), READOUT_RATES | {"gain": [1.2, 1.4, 1.7]}),
    "`RandomVectorQ`": (jc.RandomVectorQ(), READOUT_RATES | {"readout_scale": [0.001, 0.01, 0.1]}),
    "`NetworkQ`": (
        jc.NetworkQ(),
        {"learning_rate": [0.003, 0.01, 0.03, 0.1], "exploration.epsilon": [0.01, 0.05, 0.2]},
    ),
    "`FisherEigen`": (jc.FisherEigen(), {"tau_v": [2, 5, 15, 50], "tau_p": [0.3, 2, 15]}),
    "table, `Boltzmann`": (
        jc.TabularQ(),
        TABULAR_RATES | {"exploration.temperature": [0.003, 0.03, 0.3]},
    ),
    **{
        f"table, `{type(rule).__name__}`": (
            jc.TabularQ(exploration=rule),
            TABULAR_RATES | {f"exploration.{name}": values},
        )
        for rule, name, values in (
            (jc.EpsilonGreedy(), "epsilon", [0.01, 0.05, 0.2]),
            (jc.Optimistic(), "value", [0.0, 1.0, 10.0]),
            (jc.VDBE(), "sensitivity", [0.03, 0.2, 1.5]),
            (jc.CountBonus(), "bonus", [0.03, 0.3, 3.0]),
        )
    },
}
# The reservoir paper's agent and its baseline are compared on the built-in tasks only.
BUILTIN_ONLY_AGENTS = ("`ChaoticQ`", "`RandomVectorQ`")


def run_benchmark(agent, benchmark, seeds, grid=None):
    """Run a sweep and add its score. For a tabular agent, cart-pole is discretised to 162 bins."""
    env = benchmark.make_env()
    env = env.boxed() if env.spec.features and is_tabular(agent) else env
    results = jc.sweep(agent, env, grid=grid, seeds=seeds, **benchmark.budget)
    return results.assign(score=benchmark.score_fn(results)).assign_attrs(
        minimize=benchmark.minimize
    )


def is_tabular(agent):
    return not hasattr(agent, "units")


def format_score(results):
    return format_estimate(results, "score", minimize=results.attrs["minimize"])


def select_best_configuration(agent, benchmark, seeds, grid):
    """Return the grid values with the fewest failed runs, breaking ties by the mean score."""
    results = run_benchmark(agent, benchmark, seeds, grid)
    ranking = jc.summary(results, "score", minimize=benchmark.minimize, statistic="mean")
    ranking["failed"] = ranking.loc[:, "diverged":].sum(axis=1)
    return ranking.sort_values(["failed", "mean"], ascending=[True, benchmark.minimize]).index[0]


def main():
    args = parse_options(__doc__, parts=BUILTIN_BENCHMARKS | STANDARD_BENCHMARKS)
    seeds, tuning_seeds = (range(2), range(100, 102)) if args.quick else (SEEDS, TUNING_SEEDS)
    for title in args.parts:
        benchmark = (BUILTIN_BENCHMARKS | STANDARD_BENCHMARKS)[title]
        print_row(title, "Defaults", "Tuned", "Tuned to", is_header=True)
        if title in BUILTIN_BENCHMARKS:  # `studies.untuned` covers the standard tasks.
            print_row(
                "`LeastSquaresQ`",
                format_score(run_benchmark(jc.LeastSquaresQ(), benchmark, seeds)),
                "",
                "",
            )
        for name, (agent, grid) in AGENTS_AND_GRIDS.items():
            is_incompatible = is_tabular(agent) and benchmark.make_env().spec.features
            if title in STANDARD_BENCHMARKS and (is_incompatible or name in BUILTIN_ONLY_AGENTS):
                continue
            grid = grid | {"discount": [agent.discount, 0.99]}
            grid = {key: x[:1] for key, x in grid.items()} if args.quick else grid
            default_values = [functools.reduce(getattr, key.split("."), agent) for key in grid]
            best_values = select_best_configuration(agent, benchmark, tuning_seeds, grid)
            grids = (
                {k: np.array([x]) for k, x in zip(grid, values, strict=True)}
                for values in (default_values, best_values)
            )
            cells = (
                format_score(run_benchmark(agent, benchmark, seeds, single_grid))
                for single_grid in grids
            )
            print_row(name, *cells, ", ".join(f"{x:g}" for x in best_values))


if __name__ == "__main__":
    main()
