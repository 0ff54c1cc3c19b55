"""The self-tuning agent at its defaults, on seeds and maps held out from their tuning.

python -m studies.self_tuning
"""

import dataclasses

import numpy as np

import jaxchaos as jc
from studies.classic_tasks import TUNING_TASKS, ModifiedTask
from studies.league import (
    BUILTIN_BENCHMARKS,
    SELF_TUNING,
    format_score,
    make_maze_benchmark,
    make_t_maze_benchmark,
    run_benchmark,
)
from studies.mazes import generate_held_out_maps
from studies.report import compute_median, format_estimate, format_number, parse_options, print_row

AGENTS = (SELF_TUNING, jc.ChaoticQ())
BUDGETS = {
    "CliffWalking": {"steps": 50_000},
    "Taxi": {"steps": 300_000},
    "CartPole": {"episodes": 1000},
    "Acrobot": {"steps": 300_000},
}


def run_builtin_tasks(seed_count, is_quick):
    print_row("Measure", "`SelfTuningChaoticQ()`", "`ChaoticQ()`", is_header=True)
    all_results = [run_benchmark(agent, BUILTIN_BENCHMARKS["grid"], seed_count) for agent in AGENTS]
    print_row("Default map: excess steps", *map(format_score, all_results))
    print_row(
        "Default map: length of the last 50",
        *(format_estimate(r, r["episode_length"][:, -50:], minimize=True) for r in all_results),
    )
    benchmarks = [
        make_maze_benchmark(lambda x=x: x, 2000)
        for x in generate_held_out_maps()[: 1 if is_quick else None]
    ]
    excess_steps = np.array(
        [
            [
                compute_median(run_benchmark(agent, x, min(seed_count, 2)), "score", True)
                for agent in AGENTS
            ]
            for x in benchmarks
        ]
    )
    print_row(
        "Generated maps: excess steps, median map",
        *(
            "{} [{}, {}]".format(*map(format_number, jc.interval(column)))
            for column in excess_steps.T
        ),
    )
    print_row(
        "Cart-pole: length of the last 100",
        *(
            format_score(run_benchmark(agent, BUILTIN_BENCHMARKS["cart-pole"], seed_count))
            for agent in AGENTS
        ),
    )

    lengths = (10,) if is_quick else (10, 20, 30)
    print_row("T-maze length", *lengths, is_header=True)
    maze_results = (
        run_benchmark(SELF_TUNING, make_t_maze_benchmark(n), min(seed_count, 32)) for n in lengths
    )
    success_rates = (((r["score"] >= 0.9) & ~r["diverged"]).mean() for r in maze_results)
    print_row("Seeds that solve it", *(f"{rate:.0%}" for rate in success_rates))

    factors = (0.1, 0.3, 1, 3, 10)
    print_row("Learning rate over its default", *factors, is_header=True)
    rates = (factor * SELF_TUNING.learning_rate for factor in factors)
    agents = (dataclasses.replace(SELF_TUNING, learning_rate=rate) for rate in rates)
    print_row(
        "Excess steps",
        *(
            format_score(run_benchmark(agent, BUILTIN_BENCHMARKS["grid"], min(seed_count, 16)))
            for agent in agents
        ),
    )


def run_standard_tasks(seed_count, is_quick):
    """Print the unscaled training return over the last tenth of training."""
    scales, seed_count = (1.0, 0.001, 1000.0), min(seed_count, 16)
    print_row(
        "Task", "Budget", *(f"Rewards times {x:g}" for x in scales), "Twice as long", is_header=True
    )
    for name, budget in BUDGETS.items():
        ((unit, count),), cells = budget.items(), []
        env = ModifiedTask(TUNING_TASKS[name].make_env())
        grid, doubled_budget = {"reward_scale": list(scales[1:])}, {unit: 2 * count}
        unscaled = jc.sweep(SELF_TUNING, env, seeds=seed_count, **doubled_budget)
        scaled = jc.sweep(SELF_TUNING, env, grid=grid, seeds=seed_count, **budget)
        half = unscaled["episode_return"].shape[-1] // 2
        all_results = [unscaled, *(scaled.sel(reward_scale=x) for x in scales[1:]), unscaled]
        for results, scale, end in zip(
            all_results, (*scales, 1), (half, None, None, None), strict=True
        ):
            returns = results["episode_return"][:, :end] / scale
            final_return = returns[:, -returns.shape[1] // 10 :].mean(returns.dims[1])
            cells.append(
                format_estimate(
                    results.assign(final_return=final_return), "final_return", minimize=False
                )
            )
        print_row(name, f"{count:,} {unit}", *cells)


def main():
    parts = {"ours": run_builtin_tasks, "standard": run_standard_tasks}
    args = parse_options(__doc__, parts=parts)
    for part in args.parts:
        parts[part](2 if args.quick else 64, args.quick)


if __name__ == "__main__":
    main()
