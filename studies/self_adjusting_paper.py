"""Test Figure 1 and the claims of Der and Herrmann's "Self-adjusting reinforcement learning".

python -m studies.self_adjusting_paper
"""

import jax
import numpy as np

import jaxchaos as jc
from studies.report import (
    create_figure,
    format_estimate,
    format_summary,
    parse_options,
    print_row,
    save_figure,
)

LOGISTIC, STEPS = jc.LogisticControl(), 100_000
AGENTS = {
    "Fisher-Eigen": jc.FisherEigen(),
    "fixed Q": jc.TabularQ(),
    "cooled Q": jc.TabularQ(schedule=jc.PowerLaw(), exploration=jc.Boltzmann(schedule=jc.Linear())),
}
POLICIES = ("greedy", "exploring")


def make_grid(name, grid_size):
    if name == "Fisher-Eigen":
        return {"tau_v": np.geomspace(1, 1e3, grid_size), "tau_p": np.geomspace(1, 1e4, grid_size)}
    return {
        "learning_rate": np.geomspace(1e-3, 1, grid_size),
        "exploration.temperature": np.geomspace(3e-3, 10, grid_size),
    }


def measure_control_times(run):
    return {policy: jc.control_time(run, greedy=policy == "greedy") for policy in POLICIES}


def plot_figure_1(grid_size, output_directory):
    max_control_time = 1.1 * jc.least_control_time(LOGISTIC)
    figure, axes = create_figure(2, 3, 4.5, 3.5)
    print_row("Fraction of the grid within 10% of the minimum time", *POLICIES, is_header=True)
    for (name, agent), column in zip(AGENTS.items(), axes.T, strict=True):
        results = jc.sweep(
            agent,
            LOGISTIC,
            grid=make_grid(name, grid_size),
            seeds=8,
            steps=STEPS,
            measure=measure_control_times,
        )
        fractions = []
        for policy, ax in zip(POLICIES, column, strict=True):
            times = results[policy].fillna(np.inf).rename("control_time")  # Failed runs.
            jc.plot.heat_map(
                results, times, minimize=True, ax=ax, vmin=4, vmax=8, cmap="viridis_r"
            ).set_title(f"{name}, {policy}")
            is_near_optimal = times.median("seed") <= max_control_time
            ax.scatter(*np.nonzero(is_near_optimal.values)[::-1], 5, "black", linewidths=0)
            bootstrap_indices = np.random.default_rng(0).integers(8, size=(1000, 8))
            resampled = (
                np.median(times.values[..., bootstrap_indices], axis=-1) <= max_control_time
            ).mean(axis=(0, 1))
            fractions.append(
                "{:.2f} [{:.2f}, {:.2f}]".format(
                    is_near_optimal.mean(), *np.quantile(resampled, [0.025, 0.975])
                )
            )
        print_row(name, *fractions)
    save_figure(figure, output_directory, "control-regions")


def report_time_scales(seed_count):
    def measure(run):
        return measure_control_times(run) | {"fraction_on_target": jc.share_held(run)}

    print_row(
        "Controller",
        "Control time, greedy",
        "Exploring",
        "Fraction on target, greedy",
        is_header=True,
    )
    print_row("minimum possible", f"{jc.least_control_time(LOGISTIC):.2f}", "", "")
    uncontrolled = jc.train(
        jc.TabularQ(), jc.LogisticControl(controls=[0]), jax.random.key(0), steps=1
    )
    for name, run in (("none", uncontrolled), ("OGY", jc.ogy(LOGISTIC))):
        control_time, fraction_on_target = (
            metric(run, steps=10**6) for metric in (jc.control_time, jc.share_held)
        )
        print_row(name, f"{control_time:.1f}", "", f"{fraction_on_target:.2f}")

    defaults = {"floor": 0.01, "tau_p": 30, "tau_v": 30}
    grid = {"floor": [0, 0.01], "tau_p": [0.1, 1, 30, 1e4], "tau_v": [1, 30, 1000]}
    zero_floor_points = [{"floor": 0, "tau_p": tau_p} for tau_p in (1, 30)]
    for steps, points in (
        (
            STEPS,
            [
                {},
                {"tau_v": 1},
                {"tau_v": 1000},
                *({"tau_p": x} for x in (0.1, 1, 1e4)),
                *zero_floor_points,
            ],
        ),
        (STEPS // 5, [{}, {"tau_p": 1}, *zero_floor_points]),
    ):
        results = jc.sweep(
            jc.FisherEigen(), LOGISTIC, grid=grid, seeds=seed_count, steps=steps, measure=measure
        )
        for point in points:
            name = ", ".join([f"{steps:,} steps", *(f"`{k}={x:g}`" for k, x in point.items())])
            point_results = results.sel(defaults | point)
            print_row(
                name,
                *(
                    format_estimate(point_results, x, minimize=x != "fraction_on_target")
                    for x in (*POLICIES, "fraction_on_target")
                ),
            )


def report_nonstationary_tasks(grid_size, seed_count):
    """Tune every agent on the non-stationary task itself, with 8 seeds that are not reported."""
    schedule = {"every": STEPS // 4, "unit": "steps"}
    tasks = {
        "the rewarded state moves": jc.Changing.of(jc.Centering(), "offset", [-3, 3], **schedule),
        "the logistic map's r changes": jc.Changing.of(LOGISTIC, "r", [3.8, 3.7], **schedule),
    }
    print_row("Return after the first change", *AGENTS, is_header=True)
    for title, env in tasks.items():
        cells = []
        for name, agent in AGENTS.items():
            results = jc.sweep(
                agent, env, grid=make_grid(name, grid_size), seeds=8 + seed_count, steps=STEPS
            )
            score = results["episode_return"].isel(window=slice(25, None))
            best = jc.select_best(results, score, minimize=False, tuning_seeds=range(8))
            cells.append(format_summary(best))
        print_row(title, *cells)


def report_other_tasks(seed_count, output_directory):
    figure, ((top_left, top_right), (left, right)) = create_figure(2, 2, 5.6, 3.2)
    agent = jc.FisherEigen()
    results = jc.sweep(agent, LOGISTIC, steps=STEPS)
    trace = jc.replay(agent, LOGISTIC, results.sel(seed=0), episodes=[0, 1998, 1999])
    jc.plot.orbit(trace, ax=top_left).set_title("Logistic map: the first and the last two episodes")

    agents = {
        "Fisher-Eigen": agent,
        "Q-learning": jc.TabularQ(exploration=jc.EpsilonGreedy(0.02)),
    }
    results = jc.sweep(agents, jc.Centering(), seeds=seed_count, steps=20_000)
    jc.plot.learning_curves(results, "episode_return", ax=top_right).set_title("Centering")

    print_row("Task", "Result", is_header=True)
    for name in agents:
        print_row(
            f"Centering, {name}: final return",
            format_estimate(
                results.sel(agent=name).isel(window=slice(-10, None)), "episode_return"
            ),
        )
    scales = {"tau_p": [1, 3, 10, 30], "tau_v": [10, 30, 100, 300]}
    results = jc.sweep(
        jc.FisherEigen(discount=0.99),
        jc.CartPole().boxed(),
        grid=scales,
        seeds=8 + seed_count,
        steps=500_000,
    )
    final_lengths = results["episode_length"].isel(window=slice(-10, None))
    best = jc.select_best(
        results, final_lengths, minimize=False, tuning_seeds=range(8), statistic="mean"
    )
    tau_p, tau_v = best.index[0]
    print_row(f"Cart-pole, tau_p {tau_p}, tau_v {tau_v}: mean final length", format_summary(best))
    jc.plot.learning_curves(
        results.sel(tau_p=tau_p, tau_v=tau_v, seed=slice(8, None)), minimize=False, ax=left
    ).set_title("Discretised cart-pole")

    def measure_period(run):
        evaluation = jc.evaluate(
            run, steps=100, record={"cycle": lambda step: step.next_env_state.cycle}
        )
        periods = evaluation.records["cycle"][50:]
        return {"period": periods.mean(), "period_std": periods.std()}

    results = jc.sweep(
        agent, jc.MackeyGlassControl(), seeds=seed_count, steps=20_000, measure=measure_period
    )
    uncontrolled = jc.MackeyGlass().starts.cycle
    print_row(
        "Mackey-Glass, uncontrolled: period and its standard deviation",
        f"{uncontrolled.mean():.1f} and {uncontrolled.std():.1f}",
    )
    print_row(
        "Mackey-Glass, controlled",
        f"{format_estimate(results, 'period', digits=4)} and "
        f"{format_estimate(results, 'period_std')}",
    )
    jc.plot.learning_curves(results, "episode_return", ax=right).set_title(
        "Mackey-Glass: repeated crossings in 200"
    )
    save_figure(figure, output_directory, "control-tasks")


def main():
    args = parse_options(__doc__)
    seed_count = 4 if args.quick else 32
    plot_figure_1(4 if args.quick else 24, args.out)
    report_time_scales(seed_count)
    report_nonstationary_tasks(2 if args.quick else 8, seed_count // 2)
    report_other_tasks(seed_count // 2, args.out)


if __name__ == "__main__":
    main()
