"""The cost of each reservoir topology in `ChaoticQ`, for one seed: to build, and per step.

taskset -c 0 python -m studies.benchmarks.wirings
"""

import jax

import jaxchaos as jc
from studies.benchmarks.timing import time_call
from studies.report import format_number, print_row

CASES = [
    (200, {}),
    (200, {"wiring": jc.Diagonals()}),
    (200, {"wiring": jc.Ring()}),
    (5000, {"density": 0.004}),
    (5000, {"wiring": jc.Diagonals()}),
    (5000, {"wiring": jc.SmallWorld(rewiring=1)}),
]


def time_best_of_three(function):
    function()  # To compile.
    return min(time_call(function)[0] for _ in range(3))


def measure_costs(units, fields):
    """Return the milliseconds to build, and the marginal ns per step in `train` and `sweep`."""
    agent, env = jc.ChaoticQ(units, learning_rate=1 / units, **fields), jc.GridWorld()
    key, steps = jax.random.key(0), 40_000_000 // units
    build = jax.jit(lambda key: agent.build(key, env.spec))

    def run_train(steps):
        return jc.train(agent, env, key, steps=steps).steps

    def run_sweep(steps):
        return jc.sweep(agent, env, seeds=1, steps=steps, progress=False)["steps"].item()

    def time_marginal_step(interface):
        assert interface(2 * steps) == 2 * steps, "a run that diverges cannot be timed"
        short_seconds, long_seconds = (
            time_best_of_three(lambda n=n: interface(n)) for n in (steps, 2 * steps)
        )
        return (long_seconds - short_seconds) / steps * 1e9

    return (
        time_best_of_three(lambda: build(key)) * 1e3,
        time_marginal_step(run_train),
        time_marginal_step(run_sweep),
    )


def main():
    print_row(
        "Units", "Wiring", "Milliseconds to build", "`train`, ns", "`sweep`, ns", is_header=True
    )
    for units, fields in CASES:
        name = fields.get("wiring") or f"Random(), density={fields.get('density', 0.1)}"
        print_row(f"{units:,}", f"`{name}`", *map(format_number, measure_costs(units, fields)))


if __name__ == "__main__":
    main()
