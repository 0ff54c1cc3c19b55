"""`sweep`: training over many seeds and configurations, on all cores or devices."""

import os
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any

from jaxchaos.backend.tracing import ensure_fresh_traces
from jaxchaos.core.interfaces import Agent, Task
from jaxchaos.core.interrupts import ensure_interruptible
from jaxchaos.sweeps.arguments import read_seeds, read_table
from jaxchaos.sweeps.incremental import plan_experiment
from jaxchaos.sweeps.outcomes import Measure
from jaxchaos.sweeps.planning import SweepArguments, check_configs
from jaxchaos.sweeps.replay import cache_probes
from jaxchaos.sweeps.results import Results, require_result_memory
from jaxchaos.sweeps.scheduler import run_groups
from jaxchaos.sweeps.store import Store
from jaxchaos.sweeps.workers import check_executor
from jaxchaos.training.budget import Budget
from jaxchaos.training.probes import as_probes

if TYPE_CHECKING:
    import xarray


class AllRunsFaultedError(ValueError):
    """Every run of a sweep had a fault. `tune` catches this and continues with `results`."""

    results: "xarray.Dataset"


@ensure_interruptible()
def sweep(
    agent: Agent | Mapping[str, Agent],
    env: Task,
    *,
    seeds: int | Iterable[int] = 1,
    episodes: int | None = None,
    steps: int | None = None,
    grid: Mapping[str, Any] | None = None,
    points: Any = None,
    record: Mapping[str, Any] | None = None,
    measure: Measure = None,
    store: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> "xarray.Dataset":
    """Train every hyperparameter configuration with every seed, and return labelled results.

    A configuration is called a point. Points that differ only in floating-point fields share one
    compiled program, and run as a `vmap` batch where that is faster. An agent that lacks a swept
    field runs once, and its results are repeated at each value of that field.

    A run that diverges or has a fault (a runtime error) stops without affecting the others, and
    has missing values from then on. Faults also cause a warning.

    Args:
        agent: An agent, or a dict of agents by name, which adds the dimension "agent".
        env: The environment.
        seeds: The number of seeds, counted from 0, or the seeds themselves. Seed `s` uses
            `jax.random.key(s)`. Default: 1.
        episodes: The number of episodes in each run. Give either this or `steps`.
        steps: The number of environment steps in each run, recorded in at most 100 windows.
        grid: The values of each swept field, as a list or as `{label: value}`. A key is the name
            or dotted path of a field of the agent or environment, with the prefix "agent." or
            "env." if both have it. The points are the Cartesian product, and each key is a
            dimension.
        points: Instead of `grid`, a list of dicts from fields to values, or a DataFrame with a
            column for each field. They lie along the dimension "point".
        record: Probes, or functions of a `Step`, by name. Each gives one value per episode or
            window.
        measure: A pure function from a finished `Run` to an array or a dict of arrays. It is
            traced, and runs on the device. A single array is named "measure".
        store: A directory for finished runs and checkpoints. A later call executes only the runs
            that it lacks. By default nothing is written.
        executor: An executor for the batches, such as Dask's `client.get_executor()`. By default
            they run on this machine's cores or accelerators.
        progress: Whether to show a progress bar. By default it is shown in terminals and notebooks.

    Returns:
        A Dataset whose variables have the dimensions of the points, then "seed". `steps`,
        `diverged`, `fault` (an error message, or empty) and `finished` have no others.
        `episode_length`, `episode_return` and each record also have "episode" or "window". Each
        measure has its own trailing dimensions.

    Raises:
        ValueError: If an argument is invalid, the results would not fit in memory, `store` holds
            a different experiment, or every run has a fault.

    Examples:
        >>> import jaxchaos as jc
        >>> results = jc.sweep(jc.TabularQ(), jc.GridWorld(), seeds=6, episodes=20)
        >>> dict(results["episode_length"].sizes)
        {'seed': 6, 'episode': 20}
        >>> grid = {"learning_rate": [0.1, 0.5]}
        >>> results = jc.sweep(jc.TabularQ(), jc.GridWorld(), grid=grid, seeds=6, episodes=20)
        >>> results["episode_length"].dims
        ('learning_rate', 'seed', 'episode')
    """
    table, objects = read_table(agent, env, grid, points)
    budget, seeds = Budget(episodes, steps), read_seeds(seeds)
    probes = as_probes(record, budget)
    if measure is not None and not callable(measure):
        raise TypeError(f"measure must be a function of a finished run, not {measure!r}")
    check_executor(executor)
    require_result_memory(len(table), len(seeds), 8 * budget.record_count)
    check_configs(table, objects)

    arguments = SweepArguments(objects, budget, probes, measure)
    storage = None if store is None else Store(store)
    with ensure_fresh_traces(objects.base, list(objects.by_label.values()), probes, measure):
        # A manifest is stored before its runs start. If another process adds one first, replan.
        while True:
            experiment, groups = plan_experiment(arguments, table, storage)
            results, manifests = Results(experiment, seeds), experiment.manifests
            if (
                not storage
                or len(manifests) == len(storage.manifests)
                or storage.add_manifest(manifests[-1])
            ):
                break
    cache_probes(manifests, probes)
    if storage:
        storage.resume(results)
    try:
        run_groups(groups, results, storage, executor, progress)
    except KeyboardInterrupt as interrupt:
        if storage:
            interrupt.add_note(
                f"{storage.path} holds {results.is_finished.sum():,} of {results.run_count:,} "
                "runs. Repeat the call to resume."
            )
        raise

    if not results.fault_free_count:
        if storage:
            storage.roll_back()
        error = AllRunsFaultedError(results.format_first_fault())
        error.results = results.to_dataset()
        raise error
    if fault_count := results.run_count - results.fault_free_count:
        warnings.warn(
            f"{fault_count:,} of {results.run_count:,} runs met a fault, such as: "
            + results.format_first_fault(),
            stacklevel=3,
        )
    return results.to_dataset()
