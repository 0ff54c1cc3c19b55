"""The overheads of a large study: checkpoints, a store of many seeds, and a search.

OPENBLAS_NUM_THREADS=1 python -m studies.benchmarks.studies [checkpoints seeds search]
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import optuna
from optuna.distributions import FloatDistribution

import jaxchaos as jc
from jaxchaos.sweeps import checkpoints
from studies.benchmarks.timing import run_in_new_process, time_call

ENV, TRIAL_COUNT = jc.GridWorld(), 200
RATE_SPACE = {
    "learning_rate": FloatDistribution(0.001, 0.03, log=True),
    "discount": FloatDistribution(0.7, 0.99),
}
SCALE_SPACE = {
    name: FloatDistribution(0.5, 2) for name in ("gain", "input_scale", "feedback_scale")
}
TABULAR_AGENT = jc.TabularQ(
    schedule=jc.PowerLaw(), exploration=jc.Boltzmann(schedule=jc.PowerLaw())
)
SCHEDULE_SPACE = {
    "learning_rate": FloatDistribution(0.01, 1, log=True),
    "exploration.temperature": FloatDistribution(0.01, 1, log=True),
    "schedule.exponent": FloatDistribution(0, 1),
    "schedule.time_scale": FloatDistribution(100, 1e5, log=True),
    "exploration.schedule.exponent": FloatDistribution(0, 1),
}
SEARCHES = {
    "ChaoticQ": (
        jc.ChaoticQ(),
        ENV,
        RATE_SPACE | SCALE_SPACE | {"optimism": FloatDistribution(0, 1)},
        {"episodes": 100},
    ),
    "TabularQ": (
        TABULAR_AGENT,
        jc.LogisticControl(),
        RATE_SPACE | SCHEDULE_SPACE,
        {"steps": 300_000},
    ),
}


def time_checkpoints():
    """Time the slowest checkpoint write, in runs of a few seconds with a short interval."""
    grid = {"gain": [1 + k / 16 for k in range(16)]}
    for name, agent, options in (
        ("a batch of 16 ChaoticQ runs", jc.ChaoticQ(), {"grid": grid, "steps": 150_000}),
        ("LeastSquaresQ", jc.LeastSquaresQ(), {"steps": 100_000}),
    ):
        writes, write_arrays = [], checkpoints.write_arrays

        def write_and_time(path, arrays, writes=writes, write_arrays=write_arrays):
            writes.append((time_call(lambda: write_arrays(path, arrays))[0], path.stat().st_size))

        with (
            mock.patch.multiple(checkpoints, SECONDS=0.2, write_arrays=write_and_time),
            tempfile.TemporaryDirectory(dir=".") as store,
        ):
            jc.sweep(agent, ENV, **options, store=store)
        seconds, size = max(writes)
        overhead = seconds / checkpoints.INTERVAL_SECONDS
        print(f"Checkpoint, {name}: {size / 1e6:.1f} MB, at most {seconds:.3f} s, {overhead:.2%}")


def time_large_store():
    with tempfile.TemporaryDirectory(dir=".") as store:
        options = {"seeds": 100_000, "episodes": 5, "store": store}
        sweep_seconds, _ = time_call(lambda: jc.sweep(jc.TabularQ(), jc.TMaze(), **options))
        load_seconds, _ = time_call(lambda: jc.load(store))
        file_count = sum(path.is_file() for path in Path(store).rglob("*"))
    print(
        f"100,000 seeds: swept in {sweep_seconds:.1f} s to {file_count} files, "
        f"loaded in {load_seconds:.2f} s"
    )


def run_tune(agent, env, space, budget):
    return jc.tune(agent, env, space=space, trials=TRIAL_COUNT, seeds=4, **budget).best


def run_optuna_loop(agent, env, space, budget):
    """Run `tune`'s sampler and its final evaluation of the best trial, in a plain Optuna loop."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=0, multivariate=True)
    study = optuna.create_study(sampler=sampler, direction="maximize")

    def score_point(point, seeds):
        results = jc.sweep(agent, env, points=[point], seeds=seeds, **budget)
        return jc.summary(results, "episode_return")["median"].item()

    for _ in range(TRIAL_COUNT):
        trial = study.ask(space)
        study.tell(trial, score_point(trial.params, 4))
    return score_point(study.best_params, range(4, 20))


def time_search(search_fn, name):
    return time_call(lambda: search_fn(*SEARCHES[name]))[0]


def time_searches():
    for name in SEARCHES:
        tune_seconds, loop_seconds = (
            run_in_new_process(time_search, search_fn, name)
            for search_fn in (run_tune, run_optuna_loop)
        )
        print(
            f"{TRIAL_COUNT} trials of {name}: tune {tune_seconds:.1f} s, "
            f"loop {loop_seconds:.1f} s, {tune_seconds / loop_seconds:.2f}"
        )


if __name__ == "__main__":
    parts = {"checkpoints": time_checkpoints, "seeds": time_large_store, "search": time_searches}
    for part in sys.argv[1:] or parts:
        parts[part]()
