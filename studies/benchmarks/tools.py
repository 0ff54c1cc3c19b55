"""Time the first call of every analysis, loader and plot, at a typical size and at ten times it.

python -m studies.benchmarks.tools
"""

import io
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxchaos as jc
from studies.benchmarks.timing import get_peak_megabytes, run_in_new_process, time_call
from studies.report import format_number, print_row

KEY = jax.random.key(0)


def run_cli(*arguments):
    command = [sys.executable, "-m", "jaxchaos", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True)


def time_tools(scale):
    """Return the seconds of each function's first call, at `scale` times a typical size."""
    temporary_directory = tempfile.TemporaryDirectory()
    seconds, directory = {}, Path(temporary_directory.name)

    def record_time(name, function):
        seconds[name], result = time_call(function)
        return result

    def time_plot(name, *args, **options):
        ax = Figure().subplots()
        record_time(
            f"`plot.{name}`",
            lambda: getattr(jc.plot, name)(*args, ax=ax, **options).figure.savefig(io.BytesIO()),
        )

    side, agent, env = round(316 * scale**0.5), jc.ChaoticQ(), jc.GridWorld()
    (directory / "map").write_text("\n".join(["." * side] * side))
    large_env = record_time(
        "`from_file`, 100,000 cells",
        lambda: jc.GridWorld.from_file(directory / "map", start=(0, 0), goal=(9, 9)),
    )
    record_time("`optimal_values` of that map", lambda: jc.optimal_values(large_env, 0.9))
    record_time(
        "`from_arrays`, 300 states",
        lambda: jc.FiniteMDP.from_arrays(np.eye(300 * scale)[:, None].repeat(4, 1), 0),
    )
    record_time(
        "`lyapunov_spectrum`, 100,000 steps",
        lambda: jc.lyapunov_spectrum(lambda x: 4 * x * (1 - x), 0.3, 10**5 * scale),
    )
    record_time(
        "`averaged_fisher_eigen`, 10,000 steps",
        lambda: jc.averaged_fisher_eigen(jc.FisherEigen(), env, 10**4 * scale),
    )
    record_time(
        "`least_control_time` (fixed size)", lambda: jc.least_control_time(jc.LogisticControl())
    )
    record_time("`check` (fixed size)", lambda: jc.check(agent, env))

    grid = {"learning_rate": np.linspace(0.1, 1, 10), "discount": np.linspace(0.8, 0.95, 10)}
    tabular_agent = jc.TabularQ(exploration=jc.EpsilonGreedy())
    results = record_time(
        "`sweep` to a store, 100 points x 16 seeds",
        lambda: jc.sweep(
            tabular_agent,
            env,
            grid=grid,
            seeds=16 * scale,
            episodes=1000,
            store=directory / "store",
        ),
    )
    record_time("`load` of that store", lambda: jc.load(directory / "store"))
    record_time("`summary`", lambda: jc.summary(results))
    record_time("`compare`", lambda: jc.compare(results, 0.1, 1, along="learning_rate"))
    record_time("`select_best`", lambda: jc.select_best(results, "steps", minimize=True))
    record_time("`recovery`", lambda: jc.recovery(results))
    time_plot("learning_curves", results.isel(discount=0))
    time_plot("heat_map", results)

    record = {
        "visits": jc.Visits(),
        "entropy": jc.ActionEntropy(),
        "coverage": jc.Coverage(),
        "exponent": jc.DrivenExponent(),
    }
    single_result = record_time(
        "`sweep` with four probes, 500 episodes",
        lambda: jc.sweep(agent, env, episodes=500 * scale, record=record),
    )
    trace = record_time("`replay` of all of it", lambda: jc.replay(agent, env, single_result))
    trained_run = record_time(
        "`trained`, the same run", lambda: jc.trained(agent, env, single_result)
    )
    evaluation_trace = record_time(
        "`trace`, 100 episodes", lambda: jc.trace(trained_run, episodes=100 * scale)
    )
    record_time(
        "`plot.animate`",
        lambda: jc.plot.animate(evaluation_trace, env).save(directory / "maze.gif"),
    )
    time_plot("visits", trace, env)
    time_plot("action_values", trace)
    time_plot("activity", trace)
    run = jc.train(tabular_agent, large_env, KEY, episodes=10)
    record_time(
        "`save_run` and `load_run`, the large map",
        lambda: (jc.save_run(run, directory / "run"), jc.load_run(directory / "run")),
    )
    time_plot("policy", run)
    time_plot("bifurcation", lambda x, r: r * x * (1 - x), np.linspace(2.8, 4, 1000 * scale), 0.3)

    flow = jc.LorenzControl(rho=35, max_steps=400 * scale)
    record_time("A flow's `target`", flow.target)
    lqr_run = record_time("`lqr`, episodes of 400 steps", lambda: jc.lqr(flow))
    record_time("`pyragas`, the same", lambda: jc.pyragas(flow))
    record_time("`share_held`, the same", lambda: jc.share_held(lqr_run))
    record_time(
        "`save_csv`, 160,000 rows", lambda: jc.save_csv(results.isel(discount=0), directory / "csv")
    )

    (directory / "main.toml").write_text(
        run_cli("starter").stdout.replace("seeds = 32", f"seeds = {32 * scale}")
    )
    record_time("`jaxchaos run`, 32 seeds", lambda: run_cli("run", directory / "main.toml"))
    return seconds | {"Peak MB": get_peak_megabytes()}


def main():
    base_seconds, tenfold_seconds = (run_in_new_process(time_tools, scale) for scale in (1, 10))
    print_row("Call", "Seconds", "At ten times the size", is_header=True)
    for name in base_seconds:
        print_row(
            name, format_number(base_seconds[name], 2), format_number(tenfold_seconds[name], 2)
        )


if __name__ == "__main__":
    main()
