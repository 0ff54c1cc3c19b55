"""`tune`: a batched ask-and-tell search with Optuna, in which each batch of trials is one sweep."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxchaos.analysis.estimates import estimate
from jaxchaos.analysis.statistics import compute_losses, summary
from jaxchaos.backend.tracing import ensure_fresh_traces
from jaxchaos.core.components import check_integer
from jaxchaos.core.interfaces import Agent, Task
from jaxchaos.search.spaces import SearchSpace, create_study, filter_optuna_output, report_trial
from jaxchaos.sweeps.arguments import MAX_SEEDS, read_seeds
from jaxchaos.sweeps.manifests import hash_json
from jaxchaos.sweeps.outcomes import Measure
from jaxchaos.sweeps.sweep import AllRunsFaultedError, sweep
from jaxchaos.sweeps.tables import POINT
from jaxchaos.training.progress import make_progress_bar

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import DataArray, Dataset

MAX_TRIALS = 100_000


@dataclasses.dataclass(frozen=True)
class Search:
    """The result of `tune`.

    Attributes:
        best: The fields and values of the best configuration. For a dict of agents, a dict of
            those by agent name.
        summary: The best configuration's score on the held-out seeds, as `summary` gives it.
        results: The best configuration's runs on the held-out seeds.
        trials: A row for each trial, with its number, its fields, its "score" and its count of
            "failed" runs.
        study: The Optuna study. For a dict of agents, a dict of studies by agent name.
        seeds: The seeds on which the trials were scored.
        minimize: Whether a lower score is better.
    """

    best: dict[str, Any]
    summary: "DataFrame"
    results: "Dataset" = dataclasses.field(repr=False)
    trials: "DataFrame" = dataclasses.field(repr=False)
    study: Any = dataclasses.field(repr=False)
    seeds: Sequence[int] = dataclasses.field(repr=False)
    minimize: bool


def tune(
    agent: Agent | Mapping[str, Agent],
    env: Task,
    *,
    space: Mapping[str, Any],
    trials: int = 100,
    score: "str | Callable[[Dataset], DataArray]" = "episode_return",
    minimize: bool | None = None,
    statistic: str = "median",
    seeds: int | Iterable[int] = 4,
    fresh_seeds: int | Iterable[int] = 16,
    episodes: int | None = None,
    steps: int | None = None,
    batch: int = 16,
    sampler: Any = None,
    record: Mapping[str, Any] | None = None,
    measure: Measure = None,
    store: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> Search:
    """Search for the best hyperparameters with Optuna, and evaluate them on held-out seeds.

    Optuna proposes `batch` configurations, one sweep runs them all, and their scores are reported
    back. A trial with a run that diverges, has a fault or has no score ranks below all trials
    without one. The best trial's score is biased by its selection, so it is run again on
    `fresh_seeds`.

    Args:
        agent: An agent, or a dict of agents by name. Each has its own search, over the fields of
            `space` that it has.
        env: The environment.
        space: For each field's name or dotted path, an Optuna distribution, a list of choices, or
            `{label: value}`.
        trials: The number of configurations to try. An exhaustive sampler, such as `GridSampler`,
            ends the search once it has tried them all. Default: 100.
        score: The name of a variable of the results, or a function from the results to an array.
            It is averaged over episodes or windows. Default: "episode_return".
        minimize: Whether a lower score is better. It is required unless `score` is
            "episode_return", which is maximised by default.
        statistic: The statistic of the score over seeds: "median", "iqm" (the interquartile mean)
            or "mean". Default: "median".
        seeds: The seeds of every trial, as a count or a list. Default: 4.
        fresh_seeds: The held-out seeds, as a list or as a count of those that follow `seeds`.
            Default: 16.
        episodes: The number of episodes in each run. Give either this or `steps`.
        steps: The number of environment steps in each run.
        batch: The number of trials in each sweep. Default: 16.
        sampler: An Optuna sampler, which needs a seed for the search to be resumable. By default
            it is a seeded multivariate tree-structured Parzen estimator (TPE).
        record: Probes by name, as in `sweep`.
        measure: A function of each finished `Run`, as in `sweep`.
        store: A directory for finished runs. Repeating the call resumes the search, also with
            more `trials`. By default nothing is written.
        executor: An executor for the runs, as in `sweep`.
        progress: Whether to show a progress bar. By default it is shown in terminals and notebooks.

    Returns:
        An object with `best` (the best fields and values), `summary` and `results` (their score
        and runs on `fresh_seeds`), `trials` (a DataFrame with each trial's fields, "score" and
        count of "failed" runs) and `study` (the Optuna study). For a dict of agents, `best` and
        `study` are dicts by agent name, and `results` has the dimension "agent".

    Raises:
        ImportError: If Optuna is not installed.
        ValueError: If an argument is invalid, or no trial has a finite score.

    Examples:
        >>> import jaxchaos as jc
        >>> space = {"learning_rate": [0.1, 0.5]}
        >>> search = jc.tune(jc.TabularQ(), jc.GridWorld(), space=space, trials=1, episodes=20)
        >>> list(search.best), search.results.sizes["seed"]
        (['learning_rate'], 16)
    """
    import pandas

    search_space = SearchSpace(space, agent, env)
    trials, batch = check_integer("trials", trials, 1, MAX_TRIALS), check_integer("batch", batch)
    if not isinstance(score, str) and not callable(score):
        raise TypeError(f"score must be a variable's name or a function of results, not {score!r}")
    if minimize is None and score != "episode_return":
        raise ValueError("specify whether a lower score is better, with minimize=True or False")
    minimize = bool(minimize)
    estimate(np.zeros((1, 1)), statistic)  # This validates `statistic` before any run starts.
    seeds, fresh_seeds = _read_seed_sets(seeds, fresh_seeds)
    fault_messages: list[str] = []

    def score_configs(
        configs: list[dict[str, Any]], **options: Any
    ) -> tuple["Dataset", "DataFrame"]:
        try:
            results = sweep(
                agent,
                env,
                points=list(map(search_space.to_point, configs)),
                episodes=episodes,
                steps=steps,
                record=record,
                measure=measure,
                executor=executor,
                **options,
            )
        except AllRunsFaultedError as error:
            results = error.results
        fault_messages.extend(filter(None, np.unique(results["fault"])))
        scores = score if isinstance(score, str) else score(results)
        table = summary(results, scores, minimize=minimize, statistic=statistic)
        if len(table) != len(configs):
            raise ValueError("score must be one number for each run, or for each episode")
        return results, table

    # A configuration's key is the tuple of its (field, label) pairs.
    scores_by_key: dict[Any, dict[str, Any]] = {}
    trial_entries: list[tuple[Any, int, Any]] = []  # (agent name, trial number, key)
    exhausted_agents: set[Any] = set()
    with (
        filter_optuna_output(),
        ensure_fresh_traces(agent, env, search_space.choices, record, measure),
        make_progress_bar(progress, trials, 0, "trial") as bar,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".* runs met a fault")
        studies = {x: create_study(sampler, minimize) for x in search_space.distributions_by_agent}
        for start in range(0, trials, batch):
            # An agent that has none of the fields gets one trial in total.
            proposals = [
                (name, trial, tuple(search_space.get_labels(name, trial.params).items()))
                for name, distributions in search_space.distributions_by_agent.items()
                if name not in exhausted_agents
                for _ in range(start, min(start + batch, trials if distributions else 1))
                for trial in [studies[name].ask(distributions)]
            ]
            if keys := list(
                dict.fromkeys(key for *_, key in proposals if key not in scores_by_key)
            ):
                _, table = score_configs(
                    [*map(dict, keys)], seeds=seeds, store=store, progress=False
                )
                losses = compute_losses(table, minimize)
                for key, value, loss in zip(keys, table[statistic], losses, strict=True):
                    scores_by_key[key] = {
                        "score": value,
                        "failed": loss.failure_count,
                        "loss": loss,
                    }
            for name, trial, key in proposals:
                value = np.inf if scores_by_key[key]["failed"] else scores_by_key[key]["loss"].value
                if report_trial(studies[name], trial, value if minimize else -value):
                    exhausted_agents.add(name)
                trial_entries.append((name, trial.number, key))
            bar.update(min(batch, trials - start))

        # An exhaustive sampler fills its last batch with duplicates, which are omitted.
        first_numbers = {key: number for _, number, key in reversed(trial_entries)}
        rows = [
            {"trial": number, **dict(key), **scores_by_key[key]}
            for name, number, key in trial_entries
            if name not in exhausted_agents or number == first_numbers[key]
        ]
        best_rows = [_select_best_trial(rows, name, fault_messages) for name in studies]
        best_configs = [{x: row[x] for x in row if x in (*space, "agent")} for row in best_rows]
        directory = store and Path(store, "winners", hash_json(repr(best_configs)))
        results, table = score_configs(
            best_configs, seeds=fresh_seeds, store=directory, progress=progress
        )

    best: Any = [
        {name: value for name, value in search_space.to_point(config).items() if name != "agent"}
        for config in best_configs
    ]
    history = pandas.DataFrame(rows)
    history = history[[*history.columns.drop(["score", "failed", "loss"]), "score", "failed"]]
    if not isinstance(agent, Mapping):
        return Search(best[0], table, results, history, studies[None], seeds, minimize)
    best = dict(zip(agent, best, strict=True))
    return Search(
        best, table, results.swap_dims({POINT: "agent"}), history, studies, seeds, minimize
    )


def _read_seed_sets(seeds: Any, fresh_seeds: Any) -> tuple[Any, Any]:
    """Validate the search seeds and the held-out seeds, which must be disjoint."""
    seeds = read_seeds(seeds)
    if np.isscalar(fresh_seeds):
        count = check_integer("fresh_seeds", fresh_seeds, at_most=MAX_SEEDS)
        fresh_seeds = range(max(seeds) + 1, max(seeds) + 1 + count)
    if overlap := set(seeds) & set(fresh_seeds := read_seeds(fresh_seeds)):
        raise ValueError(f"fresh_seeds must be held out, but {min(overlap)} is in seeds")
    return seeds, fresh_seeds


def _select_best_trial(
    rows: list[dict[str, Any]], agent_name: Any, fault_messages: list[str]
) -> dict[str, Any]:
    best_row = min((x for x in rows if x.get("agent") == agent_name), key=lambda x: x["loss"])
    if best_row["loss"].is_invalid:
        raise ValueError(
            ("no trial" if agent_name is None else f"no trial of {agent_name!r}")
            + " is best: in each, too many runs diverged, had a fault or have no finite score"
            + (f" ({fault_messages[0]})" if fault_messages else "")
        )
    return best_row
