"""The gain of each hand-written optimisation over plain JAX, on a job that uses it.

python -m studies.benchmarks.optimizations
"""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import jaxchaos as jc
from jaxchaos.backend import packing, threefry
from jaxchaos.learning import features
from studies.benchmarks.timing import time_call
from studies.report import print_row

ROUND_COUNT = 20


def train_tabular_agent():
    return jc.train(jc.TabularQ(), jc.GridWorld(), jax.random.key(0), steps=2_000_000)


def train_least_squares_agent():
    return jc.train(jc.LeastSquaresQ(), jc.CartPole(), jax.random.key(0), steps=15_000)


@functools.cache
def get_controller():
    return jc.Controller(jc.ChaoticQ(), jc.Spec(actions=4, states=20), jax.random.key(0))


def step_controller():
    controller = get_controller()
    controller.reset(0)
    return [controller.step(3, 0.5, False, False) for _ in range(1000)][-1]


def compute_exact_sine(cycles):
    return jnp.sin(2 * jnp.pi * cycles)


# For each optimisation: its job, and the arguments of the `setattr` that disables it.
CASES = {
    "Inlined Threefry": (train_tabular_agent, threefry, "_uses_default_prng", lambda key: False),
    "Polynomial sine": (
        train_least_squares_agent,
        features,
        "_approximate_sine",
        compute_exact_sine,
    ),
    "Packed leaves": (step_controller, packing, "_MAX_PACKED_SIZE", -1),
}


def time_job(name, is_enabled):
    job, *replacement = CASES[name]
    if not is_enabled:
        setattr(*replacement)
    return time_call(job)[0]


def measure_speedups(name):
    """Alternate between two processes, so that both meet the same load on the machine."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as plain, ProcessPoolExecutor(1, context) as optimized:
        speedups = [
            plain.submit(time_job, name, False).result()
            / optimized.submit(time_job, name, True).result()
            for _ in range(1 + ROUND_COUNT)
        ]
    return speedups[1:]  # The first round compiles.


def main():
    print_row("Optimisation", "Median speedup", "Quartiles", is_header=True)
    for name in CASES:
        low, median, high = np.percentile(measure_speedups(name), [25, 50, 75])
        print_row(name, f"{median:.2f}", f"{low:.2f}, {high:.2f}")


if __name__ == "__main__":
    main()
