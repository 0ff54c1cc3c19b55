"""How a sweep's time and memory change with cores, runs, units and the map.

    OPENBLAS_NUM_THREADS=1 python -m studies.benchmarks.scaling

Each line is measured in a new process, after a first call that compiles. It needs Linux.
"""

import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np

import jaxchaos as jc
from studies.benchmarks.timing import get_peak_megabytes, run_in_new_process, time_call
from studies.report import format_number, print_row

FIRST_RESULT_SCRIPT = """
import time
start_time = time.perf_counter()
import jaxchaos as jc
jc.sweep(jc.ChaoticQ(), jc.GridWorld(), seeds=4, episodes=100)
print(time.perf_counter() - start_time)
"""


@jc.component
class PlainQ(jc.Agent):
    """Tabular Q-learning in plain JAX, as a user would write it."""

    discount: float = 0.9

    def init(self, weights, spec):
        return jnp.ones((spec.states, spec.actions)), 0, 0

    def step(self, weights, state, now, draws):
        q, previous_observation, previous_action = state
        next_value = jnp.where(now.terminal, 0, self.discount * q[now.observation].max())
        error = jnp.where(
            now.learn, now.reward + next_value - q[previous_observation, previous_action], 0
        )
        q = q.at[previous_observation, previous_action].add(0.5 * error)
        action = q[now.observation].argmax()
        return (q, now.observation, action), action, jnp.isfinite(error)


def time_sweep(
    agent=None, seeds=8, points=64, units=200, side=11, cores=2, episodes=100, steps=None
):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    env = jc.GridWorld()
    if side != 11:
        env = jc.GridWorld.from_text(["." * side] * side, start=(50, 50), goal=(54, 54))
    agent = agent or jc.ChaoticQ(units=units, learning_rate=0.01 * 200 / units)
    grid = {"discount": np.linspace(0.85, 0.95, points)} if points > 1 else None
    options = {
        "grid": grid,
        "episodes": None if steps else episodes,
        "steps": steps,
        "progress": False,
    }
    jc.sweep(agent, env, **options)
    seconds, results = time_call(lambda: jc.sweep(agent, env, seeds=seeds, **options))
    useful_steps = float(results["steps"].where(~results["diverged"]).sum())
    return (
        format_number(seconds / useful_steps * 1e9),
        int(results["diverged"].sum()),
        format_number(get_peak_megabytes()),
    )


def main():
    seeds_only = {"points": 1, "seeds": 24, "steps": 500_000}
    tabular = {"agent": jc.TabularQ(), "points": 1, "steps": 1_000_000}
    print_row("Sweep", "ns a step", "Diverged", "Peak MB", is_header=True)
    for name, options in {
        "64 points x 8 seeds": {},
        "the same on one core": {"cores": 1},
        "64 points x 157 seeds": {"seeds": 157},
        "50 units": {"units": 50},
        "1,000 units, 2 seeds": {"units": 1000, "seeds": 2, "episodes": 30},
        "100 x 100 map": {"side": 100},
        "24 seeds alone": seeds_only,
        "those on one core": seeds_only | {"cores": 1},
        "those on a 100 x 100 map": seeds_only | {"side": 100},
        "`TabularQ`, 64 points x 8 seeds": tabular | {"points": 64, "steps": 200_000},
        "64 seeds of it alone": tabular | {"seeds": 64},
        "one seed of it": tabular | {"seeds": 1},
        "user-defined table, 64 points x 8 seeds": {"agent": PlainQ(), "steps": 200_000},
    }.items():
        print_row(name, *run_in_new_process(time_sweep, **options))
    seconds = subprocess.run(
        [sys.executable, "-c", FIRST_RESULT_SCRIPT], capture_output=True, check=True
    )
    print(f"\nFrom import to the first result: {float(seconds.stdout):.1f} s")


if __name__ == "__main__":
    main()
