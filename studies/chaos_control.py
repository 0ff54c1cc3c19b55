"""Learned versus classical control of chaotic systems, and chaotic versus random exploration.

python -m studies.chaos_control
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxchaos as jc
from studies.report import (
    compute_median,
    create_figure,
    format_estimate,
    format_number,
    parse_options,
    print_row,
    save_figure,
)

SEED_COUNT, NOISE_SEED_COUNT = 16, 8
FIRST_SEED = 100  # The defaults were chosen on seeds from 1,000.
EVALUATION_KEY = jax.random.key(2**20)  # Every controller is scored on the same episodes.
NOISES = {"white": jc.Noise(), "correlated": jc.Noise(time_scale=10)}


def compute_rossler_rates(x, u):
    return jnp.array([-x[1] - x[2], x[0] + 0.2 * x[1] + u[0], 0.2 + x[2] * (x[0] - 5.7)])


def make_rossler_task():
    start = [[-8, 8], [-8, 8], [0, 1]]
    return jc.FlowControl(
        compute_rossler_rates, jc.Box(-0.5, 0.5), 0.2, start, period=1, window=0.5
    )


def count_episodes(run):
    return 20_000 // run.env.spec.max_steps


def measure_return(run):
    evaluation = jc.evaluate(run, episodes=count_episodes(run), key=EVALUATION_KEY)
    return {"score": evaluation.episode_return.mean()}


def measure_control(run):
    metrics = jc.evaluate_control(run, episodes=count_episodes(run), key=EVALUATION_KEY)
    return {"score": metrics.fraction_on_target, "force": metrics.mean_force}


def measure_return_and_force(run):
    return measure_control(run) | measure_return(run)


class TaskConfig(NamedTuple):
    make_env: Callable
    steps: int
    measure: Callable = measure_return_and_force

    @property
    def has_target(self):
        return self.measure is not measure_return


TASKS = {
    "Rössler": TaskConfig(make_rossler_task, 50_000, measure_control),
    "LorenzControl": TaskConfig(jc.LorenzControl, 200_000, measure_control),
    "LorenzWing": TaskConfig(jc.LorenzWing, 500_000),
    "KS-8": TaskConfig(jc.KuramotoSivashinsky, 200_000),
    "KS-5": TaskConfig(lambda: jc.KuramotoSivashinsky(sensors=5), 200_000),
    "Pendulum": TaskConfig(
        lambda: jc.GymnaxTask.make("Pendulum-v1"), 20_000, measure=measure_return
    ),
    "MountainCar": TaskConfig(
        lambda: jc.GymnaxTask.make("MountainCarContinuous-v0"), 50_000, measure=measure_return
    ),
}


def run_sweep(config, agent, seeds, is_quick):
    steps, seeds = (config.steps // 5, 2) if is_quick else (config.steps, seeds)
    seeds = range(FIRST_SEED, FIRST_SEED + seeds)
    return jc.sweep(agent, config.make_env(), seeds=seeds, steps=steps, measure=config.measure)


def format_scores(results):
    """Format the median score and its interval, with the median force in brackets if measured."""
    force = (
        f" ({compute_median(results, 'force', minimize=True):.2f})" if "force" in results else ""
    )
    return format_estimate(results, "score", minimize=False) + force


def print_classical_row(name, config, is_quick):
    runs = (
        make_controller(config.make_env())
        for make_controller in (jc.no_control, jc.pyragas, jc.lqr)
    )
    scores = map(config.measure, runs)
    print_row(name, *(f"{format_number(float(x['score']))} ({x['force']:.2f})" for x in scores))


def print_learned_row(name, config, is_quick):
    agent = jc.ChaoticActorCritic() if config.make_env().spec.box else jc.LeastSquaresQ()
    results = run_sweep(config, agent, SEED_COUNT, is_quick)
    worst_score, first_seeds = (
        format_number(results["score"].min().item()),
        results.isel(seed=slice(NOISE_SEED_COUNT)),
    )
    print_row(
        name, f"{config.steps:,}", format_scores(results), worst_score, format_scores(first_seeds)
    )


def print_noise_row(name, config, is_quick):
    if config.make_env().spec.box and name != "KS-5":  # No agent learns KS-5.
        agents = (jc.ChaoticActorCritic(exploration=noise) for noise in NOISES.values())
        print_row(
            name,
            *(
                format_scores(run_sweep(config, agent, NOISE_SEED_COUNT, is_quick))
                for agent in agents
            ),
        )


def plot_trajectories(output_directory, is_quick):
    """Plot the controlled trajectory of seed 0 on two systems, starting on the attractor."""
    figure, (left, right) = create_figure(1, 2, 5.0, 3.6)
    for ax, config in ((left, TASKS["Rössler"]), (right, TASKS["KS-8"])):
        env, steps = config.make_env(), config.steps // (5 if is_quick else 1)
        trace = jc.trace(jc.train(jc.ChaoticActorCritic(), env, jax.random.key(0), steps=steps))
        if ax is left:
            jc.plot.phase_portrait(trace, env, ax=ax).set_title("Rössler's period-1 orbit")
        else:
            jc.plot.space_time(trace.isel(step=np.s_[:400]), ax=ax).set_title(
                "Stabilised Kuramoto-Sivashinsky field"
            )
    save_figure(figure, output_directory, "chaos-control")


TABLES = {
    "classical": (print_classical_row, "`no_control`", "`pyragas`", "`lqr`"),
    "learned": (
        print_learned_row,
        "Steps",
        f"{SEED_COUNT} seeds",
        "Worst seed",
        f"First {NOISE_SEED_COUNT} seeds",
    ),
    "noise": (print_noise_row, *NOISES),
}


def main():
    args = parse_options(__doc__, parts=[*TABLES, "picture", *TASKS])
    names = [name for name in TASKS if name in args.parts] or list(TASKS)
    for part in [part for part in (*TABLES, "picture") if part in args.parts] or TABLES:
        if part == "picture":
            plot_trajectories(args.out, args.quick)
            continue
        print_task_row, *columns = TABLES[part]
        print_row(part.capitalize(), *columns, is_header=True)
        for name in names:
            if TASKS[name].has_target or part != "classical":
                print_task_row(name, TASKS[name], args.quick)


if __name__ == "__main__":
    main()
