"""Time 16 seeds to reach a target return, against rejax, each in a new process on all cores.

python -m studies.benchmarks.deep_rl --rejax peer/bin/python

The other parts find how many steps rejax needs, evaluate it on the league's tasks, and time a step
of `LeastSquaresQ` in short and long runs. `rejax_peer.py` describes rejax's virtual environment.
"""

import argparse
import functools

import jax
import numpy as np

import jaxchaos as jc
from studies.benchmarks import rejax_peer
from studies.benchmarks.timing import get_peak_megabytes, run_in_new_process, time_call
from studies.classic_tasks import TUNING_TASKS, measure_greedy_return
from studies.report import format_number, print_row

KEY, SEEDS, TUNING_SEEDS = jax.random.key(0), list(range(16)), [100, 101]
# The task, the target return, our agent and its steps, and rejax's algorithm, its steps, and a
# multiple of its learning rate. PPO's are the fastest found, and SAC's are its authors'.
COMPARISONS = [
    ("CartPole-v1", 495, "LeastSquaresQ", 10_000, "ppo", 30_000, 3),
    ("Acrobot-v1", -85, "LeastSquaresQ", 50_000, "ppo", 70_000, 1),
    ("Pendulum-v1", -165, "ChaoticActorCritic", 20_000, "sac", 10_000, 1),
]
RATE_MULTIPLIERS = [1, 3]
LEAGUE_TASKS = {
    "CartPole": {"task": "CartPole-v1"},
    "Acrobot": {"task": "Acrobot-v1"},
    "MountainCar": {"task": "MountainCar-v0"},
    "CartPole-no-velocities": {"task": "CartPole-v1", "observed_indices": [0, 2]},
}


def run_sweep(agent_name, task, steps):
    agent, env = getattr(jc, agent_name)(), jc.GymnaxTask.make(task)
    results = jc.sweep(agent, env, seeds=SEEDS, steps=steps, measure=measure_greedy_return)
    return results["measure"].values


def time_comparisons(run_rejax):
    print_row("Task", "Target", "Learner", "Steps", "Median return", "Seconds", is_header=True)
    for task, target, agent, steps, algorithm, rejax_steps, rate_multiplier in COMPARISONS:
        seconds, returns = time_call(
            functools.partial(run_in_new_process, run_sweep, agent, task, steps)
        )
        print_row(
            task,
            target,
            f"`{agent}`",
            f"{steps:,}",
            format_number(np.median(returns)),
            f"{seconds:.1f}",
        )
        job = {
            "algorithm": algorithm,
            "task": task,
            "steps": rejax_steps,
            "rate_multipliers": [rate_multiplier],
        }
        seconds, returns = time_call(functools.partial(run_rejax, **job, seeds=SEEDS))
        name = f"rejax {algorithm.upper()}"
        print_row(
            "", "", name, f"{rejax_steps:,}", format_number(np.median(returns)), f"{seconds:.1f}"
        )


def report_league_tasks(run_rejax):
    """Evaluate rejax at its authors' settings, and at the tuning seeds' best learning rate."""
    print_row("Task", "Learner", "Defaults", "Tuned", "Learning rate multiplier", is_header=True)
    for name, task in LEAGUE_TASKS.items():
        for algorithm in ("ppo", "dqn"):
            job = {
                "algorithm": algorithm,
                **task,
                **TUNING_TASKS[name].budget,
                "rate_multipliers": RATE_MULTIPLIERS,
            }
            returns = np.array(run_rejax(**job, seeds=TUNING_SEEDS + SEEDS[:6]))[..., 0]
            best_index = returns[:, :2].mean(1).argmax()
            cells = (
                "{} [{}, {}]".format(*map(format_number, jc.interval(x)))
                for x in returns[[0, best_index], 2:]
            )
            print_row(name, f"rejax {algorithm.upper()}", *cells, RATE_MULTIPLIERS[best_index])


def report_learning_curves(run_rejax):
    """Print rejax's median learning curves on separate seeds, which selected PPO's settings."""
    print_row("Task", "Learner", "Learning rate multiplier", "Steps: return", is_header=True)
    for task, _, _, _, algorithm, steps, _ in COMPARISONS:
        job = {
            "algorithm": algorithm,
            "task": task,
            "steps": 2 * steps,
            "rate_multipliers": RATE_MULTIPLIERS,
        }
        curves = np.median(run_rejax(**job, evaluation_count=10, seeds=list(range(1000, 1006))), 1)
        for rate_multiplier, curve in zip(RATE_MULTIPLIERS, curves, strict=True):
            evaluations = (
                f"{(k + 1) * steps // 5:,}: {format_number(x)}" for k, x in enumerate(curve)
            )
            print_row(task, f"rejax {algorithm.upper()}", rate_multiplier, "; ".join(evaluations))


def measure_run(task, steps):
    agent, env = jc.LeastSquaresQ(), getattr(jc, task)()
    jc.train(agent, env, KEY, steps=steps)  # To compile.
    seconds, run = time_call(lambda: jc.train(agent, env, KEY, steps=steps))
    byte_count = sum(x.nbytes for x in jax.tree.leaves((run.weights, run.agent_state)))
    return seconds / steps * 1e6, byte_count / 1e6, get_peak_megabytes()


def report_scaling(_):
    print_row(
        "Task", "Steps", "Microseconds a step", "A run, MB", "The process, MB", is_header=True
    )
    for task in ("CartPole", "GridWorld"):
        for steps in (100_000, 1_000_000):
            print_row(
                task,
                f"{steps:,}",
                *map(format_number, run_in_new_process(measure_run, task, steps)),
            )


def main():
    parts = {
        "races": time_comparisons,
        "search": report_learning_curves,
        "league": report_league_tasks,
        "growth": report_scaling,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rejax", help="a Python interpreter with rejax installed")
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    args = parser.parse_args()
    for part in args.parts:
        parts[part](functools.partial(rejax_peer.run_in_interpreter, args.rejax))


if __name__ == "__main__":
    main()
