"""Time `sweep` on an accelerator, against the plain JAX scan on the same device.

python -m studies.benchmarks.gpu
"""

import time

import jax
import jax.numpy as jnp
from scipy import stats

import jaxchaos as jc
from studies.benchmarks import usual_scan
from studies.benchmarks.jobs import FISHER_EIGEN_GRID, GRID_64, Q_LEARNING_GRID
from studies.report import print_row


def time_two_calls(name, run_count, run_job):
    """Time `run_job`, which returns its useful step count, with and then without compilation."""
    seconds = []
    for _ in range(2):
        start_time = time.perf_counter()
        steps = run_job()
        seconds.append(time.perf_counter() - start_time)
    print_row(
        name,
        f"{run_count:,}",
        f"{seconds[0]:.1f}",
        f"{seconds[1]:.2f}",
        f"{steps / seconds[1] / 1e6:,.1f}",
    )


def time_sweep(name, point_count, *args, seeds, **options):
    time_two_calls(
        name,
        point_count * seeds,
        lambda: float(jc.sweep(*args, seeds=seeds, **options)["steps"].sum()),
    )


def time_plain_scan(run_count, steps=2000):
    """Time the baseline, which is favoured: it excludes construction, and all its steps count."""
    distinct_networks = [usual_scan.sample_network(seed) for seed in range(8)]
    networks = jax.tree.map(
        lambda *x: jnp.concatenate([jnp.stack(x)] * (run_count // 8)), *distinct_networks
    )
    keys, arrays = (
        jax.random.split(jax.random.key(0), run_count),
        usual_scan.to_grid_arrays(jc.GridWorld()),
    )

    def run_job():
        usual_scan.train(networks, keys, arrays, steps).block_until_ready()
        return run_count * steps

    time_two_calls("Plain JAX scan", run_count, run_job)


def main():
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\n")
    print_row("Job", "Runs", "First call, s", "Second call, s", "M steps/s", is_header=True)
    reservoir, logistic = (jc.ChaoticQ(), jc.GridWorld()), jc.LogisticControl()
    time_plain_scan(8192)
    for name, budget in (("20,000 steps", {"steps": 20_000}), ("500 episodes", {"episodes": 500})):
        time_sweep(f"Reservoir, seeds alone, {name}", 1, *reservoir, seeds=8192, **budget)
        time_sweep(
            f"Reservoir, 64 points, {name}", 64, *reservoir, grid=GRID_64, seeds=256, **budget
        )
    for name, agent, grid in (
        ("Fisher-Eigen", jc.FisherEigen(), FISHER_EIGEN_GRID),
        ("Q-learning", jc.TabularQ(), Q_LEARNING_GRID),
    ):
        time_sweep(f"{name}, 256 points", 256, agent, logistic, grid=grid, seeds=256, steps=100_000)

    accelerator_results = jc.sweep(*reservoir, seeds=8192, steps=20_000)
    with jax.default_device(jax.devices("cpu")[0]):
        cpu_results = jc.sweep(*reservoir, seeds=range(10_000, 11_024), steps=20_000)
    lengths = [x["episode_length"].mean("window") for x in (accelerator_results, cpu_results)]
    print(
        "\nMedian over seeds of the mean episode length:",
        f"{lengths[0].median():.1f} on the accelerator and",
        f"{lengths[1].median():.1f} on the CPU;",
        f"Kolmogorov-Smirnov p = {stats.ks_2samp(*lengths).pvalue:.2f}",
    )


if __name__ == "__main__":
    main()
