"""Time every agent on every task through `train`, `sweep` and the CLI, at two sizes.

python -m studies.benchmarks.pairs
"""

import contextlib
import io
import json
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxchaos as jc
from jaxchaos.cli import command
from studies.benchmarks.timing import get_peak_megabytes, run_in_new_process, time_call
from studies.report import format_number, parse_options, print_row

SMALL_STEP_COUNT, LARGE_STEP_COUNT, SEED_COUNT = 1_000, 200_000, 2
DISCOUNTS = np.linspace(0.8, 0.95, 12).tolist()
AGENTS = {  # A diverged run takes no steps to time, hence the low rates.
    "ChaoticQ": {"learning_rate": 0.002},
    "SelfTuningChaoticQ": {},
    "RandomVectorQ": {},
    "NetworkQ": {"learning_rate": 0.002},
    "FisherEigen": {},
    "TabularQ": {},
}
TASKS = {
    "shortcut maze": ("ShortcutMaze", {"slip": 0.1}),
    "FrozenLake": ("Gymnasium", {"name": "FrozenLake8x8-v1"}),
    "T-maze": ("TMaze", {"length": 25}),
    "centering": ("Centering", {"radius": 40}),
    "cart-pole": ("CartPole", {"gravity": 5}),
    "logistic": ("LogisticControl", {"r": 3.7, "bins": 500}),
    "Hénon": ("HenonControl", {}),
    "Mackey-Glass": ("MackeyGlassControl", {}),
}
CONSTRUCTORS = vars(jc) | {
    "ShortcutMaze": jc.shortcut_maze,
    "Gymnasium": lambda name: jc.FiniteMDP.from_gymnasium(name),
    "BoxedCartPole": lambda **fields: jc.CartPole(**fields).boxed(),
}


def run_train(agent, env, steps):
    return jc.train(agent, env, jax.random.key(0), steps=steps).steps


def run_sweep(agent, env, steps):
    results = jc.sweep(agent, env, grid={"discount": DISCOUNTS}, seeds=SEED_COUNT, steps=steps)
    return results["steps"].sum().item()


def time_python_interface(interface, *pair):
    """Return the seconds of a small first call, the ns per step of a large one, and the peak MB."""
    agent, env = (CONSTRUCTORS[type_name](**fields) for type_name, fields in pair)
    first_call_seconds, _ = time_call(lambda: interface(agent, env, SMALL_STEP_COUNT))
    interface(agent, env, LARGE_STEP_COUNT)
    seconds, steps = time_call(lambda: interface(agent, env, LARGE_STEP_COUNT))
    return first_call_seconds, seconds / int(steps) * 1e9, get_peak_megabytes()


def time_cli(steps, *pair):
    lines = [f"seeds = {SEED_COUNT}", f"steps = {steps}", f"grid.discount = {DISCOUNTS}"]
    for table, (type_name, fields) in zip(("agents.one", "task"), pair, strict=True):
        lines += [
            f"{table}.{k} = {json.dumps(x)}" for k, x in (fields | {"type": type_name}).items()
        ]
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        (file := Path(directory, "pair.toml")).write_text("\n".join(lines))
        seconds, status = time_call(lambda: command.main(["run", str(file)]))
    assert status == 0
    return seconds, get_peak_megabytes()


def time_cli_at_both_sizes(*pair):
    """Return the seconds of a small and of a large experiment, and the large one's peak MB."""
    small, large = (
        run_in_new_process(time_cli, steps, *pair) for steps in (SMALL_STEP_COUNT, LARGE_STEP_COUNT)
    )
    return small[0], *large


INTERFACES = {
    "train": lambda *pair: run_in_new_process(time_python_interface, run_train, *pair),
    "sweep": lambda *pair: run_in_new_process(time_python_interface, run_sweep, *pair),
    "command": time_cli_at_both_sizes,
}


def format_measurements(interface, agent, task):
    type_name, fields = TASKS[task]
    type_name = (
        "BoxedCartPole"
        if type_name == "CartPole" and not hasattr(CONSTRUCTORS[agent], "units")
        else type_name
    )
    measurements = INTERFACES[interface]((agent, AGENTS[agent]), (type_name, fields))
    return " / ".join(format_number(x, 2) for x in measurements)


def main():
    for interface in parse_options(__doc__, parts=INTERFACES).parts:
        print_row(f"`{interface}`", *AGENTS, is_header=True)
        for task in TASKS:
            print_row(task, *(format_measurements(interface, agent, task) for agent in AGENTS))


if __name__ == "__main__":
    main()
