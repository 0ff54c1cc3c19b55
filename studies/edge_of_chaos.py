"""Test whether the reservoir agent performs best at the edge of chaos, and explores by chaos.

python -m studies.edge_of_chaos
"""

import jaxchaos as jc
from studies.report import (
    compute_median,
    create_figure,
    format_estimate,
    parse_options,
    print_row,
    save_figure,
)

ENV = jc.GridWorld()
EXPONENTS = {
    "free": jc.FreeExponent(),
    "driven": jc.DrivenExponent(),
    "closed_loop": jc.ClosedLoopExponent(),
}
GRID = {
    "learning_rate": [0.0025, 0.005, 0.01, 0.015, 0.02, 0.04],
    "gain": [0, 0.5, 0.9, 1.2, 1.4, 1.55, 1.7, 2.0],
}
QUICK_GRID = {"learning_rate": [0.01, 0.04], "gain": [1.2, 1.4]}


def report_grid_sweep(grid, seed_count, output_directory):
    """Report each gain at its best learning rate, selected on the first third of the seeds."""
    record = EXPONENTS | {"coverage": jc.Coverage(cumulative=True)}
    results = jc.sweep(
        jc.ChaoticQ(), ENV, grid=grid, seeds=3 * seed_count, episodes=2000, record=record
    )
    results["excess_steps"] = results["steps"] - 8 * 2000

    figure, axes = create_figure(2, 2, 5.6, 3.4)
    jc.plot.heat_map(
        results, "excess_steps", minimize=True, ax=axes[0, 0], cmap="viridis_r"
    ).set_title("Excess steps")
    for name, ax in zip(EXPONENTS, axes.flat[1:], strict=True):
        score = results[name].rename("exponent")
        jc.plot.heat_map(results, score, ax=ax, cmap="RdBu_r", vmin=-0.2, vmax=0.2).set_title(
            name.replace("_", " ").capitalize()
        )
    save_figure(figure, output_directory, "chaos-grid")

    print_row(
        "Gain",
        "Learning rate",
        "Excess steps",
        *EXPONENTS,
        "Cells visited in 5 episodes",
        is_header=True,
    )
    for gain in grid["gain"]:
        best = jc.select_best(
            results.sel(gain=gain), "excess_steps", minimize=True, tuning_seeds=range(seed_count)
        )
        test_results = results.sel(
            gain=gain, learning_rate=best.index[0], seed=slice(seed_count, None)
        )
        exponents = (f"{compute_median(test_results, name):.3f}" for name in EXPONENTS)
        visited_cells = format_estimate(test_results, 121 * test_results["coverage"].sel(episode=4))
        print_row(
            gain,
            best.index[0],
            format_estimate(test_results, "excess_steps", minimize=True),
            *exponents,
            visited_cells,
        )
    print_row("Learning rate", "Diverged at gain 1.4", is_header=True)
    for rate in grid["learning_rate"]:
        print_row(rate, f"{results['diverged'].sel(gain=1.4, learning_rate=rate).mean():.0%}")


def report_learning_curves(seed_count, output_directory):
    results = jc.sweep(jc.ChaoticQ(), ENV, seeds=seed_count, episodes=2000, record=EXPONENTS)
    figure, axes = create_figure(2, 2, 5.6, 2.8)
    for name, ax in zip(["episode_length", *EXPONENTS], axes.flat, strict=True):
        jc.plot.learning_curves(results, name, smooth=10, ax=ax)
        if name in EXPONENTS:
            ax.set(ylabel=f"{name.replace('_', ' ')} exponent")
    save_figure(figure, output_directory, "chaos-learning")
    print_row("Episodes", *EXPONENTS, is_header=True)
    for first, last in ((1, 20), (451, 500), (501, 520), (951, 1000), (1001, 1020), (1951, 2000)):
        episode_range = results.sel(episode=slice(first - 1, last - 1))
        print_row(
            f"{first}-{last}",
            *(format_estimate(episode_range, name, digits=2) for name in EXPONENTS),
        )


def main():
    args = parse_options(__doc__)
    grid, seed_count = (QUICK_GRID, 1) if args.quick else (GRID, 12)
    report_grid_sweep(grid, seed_count, args.out)
    report_learning_curves(4 if args.quick else 128, args.out)


if __name__ == "__main__":
    main()
