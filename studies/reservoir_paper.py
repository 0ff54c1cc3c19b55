"""Reproduce Figures 2 to 10 of Matsuki, Inoue and Shibata (2020), and test their claims.

python -m studies.reservoir_paper
"""

import jax
import jax.numpy as jnp

import jaxchaos as jc
from studies.report import (
    create_figure,
    format_estimate,
    format_summary,
    parse_options,
    print_row,
    save_figure,
)

AGENTS = {
    "reservoir": jc.ChaoticQ(),
    "epsilon-greedy": jc.NetworkQ(),
    "random vector": jc.RandomVectorQ(),
}
ENV = jc.GridWorld()


@jc.component
class OutputIncreaseRate(jc.Average):
    """The fraction of steps at which the maximum output increases. It is 1 for optimal values."""

    def value(self, step):
        return step.next_agent_state.outputs.max() > step.agent_state.outputs.max()

    def counts(self, step):
        return step.moved & ~step.now.terminal


def measure_weight_ratio(run):
    """Return the RMS readout weight from the hidden units, divided by that from the input."""
    from_input, from_hidden = run.agent_state.readout
    return jnp.sqrt(jnp.mean(from_hidden**2) / jnp.mean(from_input**2))


def print_claims(results, seed_count):
    def format_episode_range(name, first, last, agent="reservoir", minimize=None):
        episode_range = results.sel(agent=agent, episode=slice(first - 1, last - 1))
        return format_estimate(episode_range, name, minimize=minimize)

    print_row("Measure", "Median over seeds", is_header=True)
    for first, last in ((1, 20), (191, 210), (451, 500), (501, 520), (951, 1000), (1951, 2000)):
        lengths = (
            f"{name} {format_episode_range('episode_length', first, last, name, minimize=True)}"
            for name in AGENTS
        )
        print_row(f"Length, episodes {first}-{last}", "; ".join(lengths))
    for name in ("output_increase_rate", "entropy", "coverage"):
        for first, last in (
            (1, 5),
            (451, 500),
            (501, 505),
            (951, 1000),
            (1001, 1005),
            (1451, 1500),
            (1501, 1505),
        ):
            print_row(
                f"Reservoir's {name}, episodes {first}-{last}",
                format_episode_range(name, first, last),
            )

    is_truncated = (results["episode_length"].sel(agent="reservoir")[:, -20:] == 200).any("episode")
    print_row(
        "Seeds that reach the time limit in their last 20 episodes", f"{is_truncated.mean():.0%}"
    )
    late_lengths = results["episode_length"].sel(episode=slice(400, 499))
    print_row(
        "Fraction of episodes 401-500 on a shortest path",
        format_estimate(results.sel(agent="reservoir"), late_lengths == 8, minimize=False),
    )
    for name in AGENTS:
        agent_results, excess_steps = results.sel(agent=name), results["steps"] - 8 * 2000
        length_std = format_estimate(agent_results, late_lengths.std("episode"), minimize=True)
        print_row(f"Standard deviation of length in 401-500, {name}", length_std)
        print_row(
            f"Excess steps, {name}", format_estimate(agent_results, excess_steps, minimize=True)
        )
    for title, baseline, score in (
        ("Standard deviation of length", "epsilon-greedy", late_lengths.std("episode")),
        ("Length in 401-500", "random vector", late_lengths),
    ):
        difference = jc.compare(results, "reservoir", baseline, score, minimize=True)
        print_row(
            f"{title}, reservoir minus {baseline}",
            f"{format_summary(difference)}, higher on {difference['first_higher'].item():.0%}, "
            f"p = {difference['p_value'].item():.1g}",
        )

    readouts = {name: AGENTS[name] for name in ("reservoir", "random vector")}
    weights = jc.sweep(readouts, ENV, seeds=seed_count, episodes=500, measure=measure_weight_ratio)
    for name in readouts:
        print_row(
            f"Hidden over input weights, {name}",
            format_estimate(weights.sel(agent=name), "measure"),
        )


def plot_figures(results, output_directory):
    figure, (left, right) = create_figure(1, 2, 5.6, 4.0)
    jc.plot.grid_map(ENV, ax=left).set_title("Fig. 2: the map", pad=22)
    jc.plot.learning_curves(results, smooth=10, minimize=True, ax=right).set_title(
        "Fig. 8: three rule changes"
    )
    save_figure(figure, output_directory, "reservoir-learning")

    figure, axes = create_figure(2, 3, 4.2, 3.0)
    for name, ax, lower_ax in zip(AGENTS, *axes, strict=True):
        early_results = results.sel(agent=name, episode=slice(0, 499))
        jc.plot.learning_curves(early_results.sel(seed=0), ax=ax).set_title(
            f"Fig. 3: {name}, seed 0"
        )
        if name == "epsilon-greedy":
            jc.plot.learning_curves(
                results.sel(episode=slice(0, 499)), smooth=5, minimize=True, ax=lower_ax
            ).set_title("Fig. 3: all seeds")
        else:
            run = jc.train(AGENTS[name], ENV, jax.random.key(0), episodes=500)
            jc.plot.readout_weights(run, names="NESW", ax=lower_ax).set_title(f"Fig. 7: {name}")
    save_figure(figure, output_directory, "reservoir-agents")

    episodes = {0: (4, 5), 499: (4, 5), 500: (9, 10), 1999: (9, 10)}
    trace = jc.replay(AGENTS, ENV, results.sel(agent="reservoir", seed=0), episodes=episodes)
    figure, axes = create_figure(3, 4, 3.6, 3.1)
    for (episode, figure_numbers), (top, middle, bottom) in zip(
        episodes.items(), axes.T, strict=True
    ):
        title = f"episode {episode + 1}"
        first_steps = trace.isel(step=(trace["episode"] == episode).values).isel(step=slice(40))
        jc.plot.action_values(first_steps, names="1234", ax=top).set_title(
            f"Fig. {figure_numbers[0]}: {title}"
        )
        jc.plot.visits(trace, ENV, episode, ax=middle).set_title(
            f"Fig. {figure_numbers[1]}: {title}", pad=20
        )
        jc.plot.activity(first_steps, ax=bottom).set_title(f"Fig. 6: {title}")
    save_figure(figure, output_directory, "reservoir-episodes")


def main():
    args = parse_options(__doc__)
    seed_count = 4 if args.quick else 128
    record = {
        "output_increase_rate": OutputIncreaseRate(),
        "entropy": jc.ActionEntropy(),
        "coverage": jc.Coverage(),
    }
    results = jc.sweep(AGENTS, ENV, seeds=seed_count, episodes=2000, record=record)
    print_claims(results, seed_count)
    plot_figures(results, args.out)


if __name__ == "__main__":
    main()
