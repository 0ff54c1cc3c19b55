"""Summaries and comparisons of a sweep's results, with confidence intervals over seeds."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxchaos.analysis.configurations import find_label_index, list_coordinates
from jaxchaos.analysis.estimates import compute_bounds, compute_p_value, estimate
from jaxchaos.analysis.scores import (
    IMPUTATION_DIM,
    OPPOSITE_IMPUTATIONS,
    Score,
    compute_imputations,
    compute_scores,
    flatten_configurations,
    get_score_variable,
    has_failed,
    join_with_status,
)
from jaxchaos.core.components import check_integer
from jaxchaos.sweeps.experiments import get_experiment_metadata
from jaxchaos.sweeps.tables import POINT

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import DataArray, Dataset


def interval(
    values: Any,
    statistic: str = "median",
    confidence: float = 0.95,
    *,
    minimize: bool | None = None,
) -> tuple[float, float, float]:
    """Compute a statistic of `values` and its confidence interval, by the methods of `summary`.

    Args:
        values: One score per run, in any shape. NaN marks a failed run.
        statistic: `"median"`, `"iqm"` (interquartile mean) or `"mean"`. Default: "median".
        confidence: The confidence level, between 0 and 1. Default: 0.95.
        minimize: Whether lower is better. A failed run counts as the worst score. With None, the
            interval covers both directions.

    Returns:
        The estimate, the lower bound and the upper bound. With too few values the bounds are NaN.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.interval([1, 2, 3, 4, 5, 6, 50])
        (4.0, 1.0, 50.0)
        >>> jc.interval([1, 2, 3, 4, 5, 6, float("nan")], minimize=True)
        (4.0, 1.0, inf)
    """
    import xarray

    scores = xarray.DataArray(np.asarray(values, float).ravel(), dims="seed")
    if not scores.size:
        raise ValueError("an interval needs at least one value")
    imputed = compute_imputations(scores, scores.isnull(), scores.isnull(), minimize).values
    point_estimate = estimate(imputed, statistic)
    low, high = compute_bounds(imputed, statistic, confidence)
    return float(point_estimate), float(low), float(high)


def summary(
    results: "Dataset",
    score: Score = None,
    *,
    minimize: bool | None = None,
    statistic: str = "median",
    confidence: float = 0.95,
) -> "DataFrame":
    """Summarise a score over seeds, with a confidence interval, for each agent and configuration.

    The median's interval is a pair of order statistics, and needs 6 seeds at 95%. That of the
    interquartile mean averages such bounds. That of the mean is Student's t interval, widened for
    skewness by Hall's transformation. Both need 10 seeds. With fewer, the bounds are NaN.

    No run is dropped. A diverged or faulted run counts as the worst score. An unfinished or
    unscored run, or a failed run when the direction is unknown, is imputed as both -inf and +inf.
    The interval then covers both imputations, and the estimate is midway between them, or NaN if
    over a quarter of the runs are imputed in that way.

    Args:
        results: The results of `sweep`, or a selection from them.
        score: The name of a variable, or an array derived from `results`. It is averaged over
            time. None selects the episode length or, if that is constant, the return.
        minimize: Whether lower is better. None means False for `"episode_return"`, and unknown
            for any other score.
        statistic: `"median"`, `"iqm"` (interquartile mean) or `"mean"`. Default: "median".
        confidence: The confidence level, between 0 and 1. Default: 0.95.

    Returns:
        A row per agent and configuration. The columns are the statistic, `low`, `high`, `seeds`,
        and the run counts `diverged` and, if they occur, `faulted`, `unfinished` and `unscored`.

    Examples:
        >>> import jaxchaos as jc
        >>> results = jc.sweep(jc.TabularQ(), jc.GridWorld(), seeds=6, episodes=20)
        >>> list(jc.summary(results, "episode_length", minimize=True))
        ['median', 'low', 'high', 'seeds', 'diverged']
    """
    return _build_table(*compute_scores(results, score, minimize), statistic, confidence)


def compare(
    results: "Dataset",
    first: Any,
    second: Any,
    score: Score = None,
    *,
    along: str = "agent",
    minimize: bool | None = None,
    statistic: str = "median",
    confidence: float = 0.95,
) -> "DataFrame":
    """Summarise and test the difference `first - second` of a score, paired by seed.

    The test is Wilcoxon's two-sided signed-rank test. It drops ties, and is exact for up to 300
    other pairs. Two failed runs are a tie. A pair has a failure flag if either run does.

    Args:
        results: The results of `sweep`, or a selection from them.
        first: A label of the dimension `along`.
        second: Another label of that dimension.
        score: A variable's name, an array or None, as in `summary`.
        along: The dimension that has both labels. Default: "agent".
        minimize: Whether lower is better, as in `summary`.
        statistic: `"median"`, `"iqm"` (interquartile mean) or `"mean"`. Default: "median".
        confidence: The confidence level, between 0 and 1. Default: 0.95.

    Returns:
        A row per configuration of the other dimensions, with the columns of `summary`, `p_value`,
        and `first_higher`, the fraction of seeds on which `first` has the higher score.

    Examples:
        >>> import jaxchaos as jc
        >>> agents = {"slow": jc.TabularQ(0.1), "fast": jc.TabularQ(0.5)}
        >>> results = jc.sweep(agents, jc.GridWorld(), seeds=6, episodes=20)
        >>> list(jc.compare(results, "fast", "slow", minimize=True))
        ['median', 'low', 'high', 'seeds', 'diverged', 'first_higher', 'p_value']
    """
    imputed, flags = compute_scores(results, score, minimize)
    if along not in imputed.dims[1:-1]:
        dims = ", ".join(map(str, imputed.dims[1:-1])) or "a sweep's axes"
        raise ValueError(f"the results have no dimension {along!r}: set along= to one of {dims}")
    indices = [find_label_index(imputed[along], label) for label in (first, second)]
    first_scores = imputed.isel({along: indices[0]}, drop=True)
    second_scores = imputed.isel(
        {along: indices[1], IMPUTATION_DIM: OPPOSITE_IMPUTATIONS}, drop=True
    )
    differences = (first_scores - second_scores).where(first_scores != second_scores, 0)
    table = _build_table(
        differences, flags.isel({along: indices}).any(along), statistic, confidence
    )
    rows = flatten_configurations(differences)
    return table.assign(
        first_higher=estimate(rows > 0, "mean"),
        p_value=[compute_p_value(row) for row in rows.swapaxes(0, 1)],
    )


def select_best(
    results: "Dataset",
    score: Score,
    *,
    minimize: bool,
    tuning_seeds: Iterable[int] | None = None,
    statistic: str = "median",
    confidence: float = 0.95,
) -> "DataFrame":
    """Select each agent's best configuration on tuning seeds, and summarise it on held-out seeds.

    Configurations are ranked by their number of failed or unscored runs, then by the statistic.

    Args:
        results: The results of `sweep`, or a selection from them.
        score: A variable's name, an array or None, as in `summary`.
        minimize: Whether lower is better.
        tuning_seeds: The seeds used for the selection. None means the first half.
        statistic: `"median"`, `"iqm"` (interquartile mean) or `"mean"`. Default: "median".
        confidence: The confidence level, between 0 and 1. Default: 0.95.

    Returns:
        A row per agent, with the columns of `summary`, computed on the held-out seeds.

    Raises:
        ValueError: If a run is unfinished, or no configuration of an agent has a usable score.

    Examples:
        >>> import jaxchaos as jc
        >>> grid = {"discount": [0.8, 0.9], "learning_rate": [0.1, 0.5]}
        >>> results = jc.sweep(jc.TabularQ(), jc.GridWorld(), grid=grid, seeds=3, episodes=20)
        >>> jc.select_best(results, "episode_length", minimize=True)["seeds"].tolist()
        [2]
    """
    imputed, flags = compute_scores(results, score, minimize)
    if unfinished_count := int(flags["unfinished"].sum()):
        raise ValueError(
            f"{unfinished_count:,} of {flags['unfinished'].size:,} runs are unfinished: "
            "finish the sweep, or select seeds that every point has finished"
        )
    seeds = imputed["seed"].values.tolist()
    tuning_seeds = seeds[: len(seeds) // 2] if tuning_seeds is None else list(tuning_seeds)
    if not set() < set(tuning_seeds) < set(seeds):
        raise ValueError("tuning_seeds must be some of the results' seeds, and not all of them")
    is_tuning = np.isin(seeds, tuning_seeds)
    tuning, held_out = (
        _build_table(imputed.isel(seed=mask), flags.isel(seed=mask), statistic, confidence)
        for mask in (is_tuning, ~is_tuning)
    )
    losses = compute_losses(tuning, minimize)
    best_rows: dict[Any, int] = {}
    for row, agent in enumerate(tuning.index.to_frame().get("agent", [None] * len(tuning))):
        best_rows[agent] = min(best_rows.get(agent, row), row, key=losses.__getitem__)
    for agent, row in best_rows.items():
        if losses[row].is_invalid:
            raise ValueError(
                f"no grid point{f' of {agent!r}' if agent else ''} is best: at each one, too many "
                f"of the tuning runs failed or have no finite score to give a {statistic}"
            )
    return held_out.iloc[list(best_rows.values())]


class Loss(NamedTuple):
    """The sort key of a configuration. The smallest is the best."""

    is_invalid: bool  # Whether the estimate is NaN, or infinite in the worse direction.
    failure_count: int  # The number of runs that failed or have no score.
    value: float  # The estimate, negated if higher is better.


def compute_losses(table: "DataFrame", minimize: bool) -> list[Loss]:
    """Return the `Loss` of each row of a `summary` table."""
    values = (table.iloc[:, 0] * (1 if minimize else -1)).fillna(np.inf).tolist()
    failure_counts = table.loc[:, "diverged":].sum(axis=1).tolist()
    return [Loss(x == np.inf, count, x) for count, x in zip(failure_counts, values, strict=True)]


def recovery(
    results: "Dataset", *, window: int = 10, factor: float = 1.5, level: float | None = None
) -> "DataArray":
    """Count the episodes that each run takes to recover from each change of its task.

    A run has recovered at the start of the first `window` consecutive episodes whose mean length
    is at most `level`.

    Args:
        results: The results of `sweep` under a budget of episodes, on a non-stationary task.
        window: The number of episodes in the moving average. Default: 10.
        factor: The multiple of the earlier episode length that counts as recovered. Default: 1.5.
        level: The threshold on the mean episode length, in steps. None means `factor` times the
            mean length of the 50 episodes before the change.

    Returns:
        Episode counts, with the dimension `change` in place of `episode`. A count is infinite if
        the run failed, or did not recover before the next change or the end of training. It is
        NaN if the run is unfinished.

    Examples:
        >>> import jaxchaos as jc
        >>> results = jc.sweep(jc.TabularQ(), jc.GridWorld(rotate_every=10), seeds=6, episodes=20)
        >>> jc.recovery(results, window=3)["change"].values.tolist()
        [10]
    """
    import xarray

    changes = get_experiment_metadata(results)["changes"]
    window = check_integer("window", window)
    lengths, status = join_with_status(results, get_score_variable(results, "episode_length"))
    episodes = lengths.indexes.get("episode", ())
    delays = {}
    for change, end in zip(changes, [*changes[1:], np.inf], strict=False):
        if change in episodes and (change - 1 in episodes or level is not None):
            baseline = lengths.sel(episode=slice(change - 50, change - 1)).mean("episode")
            after = lengths.sel(episode=slice(change, end - 1))
            means = after.rolling(episode=min(window, after.sizes["episode"])).mean()
            is_recovered = means <= (factor * baseline if level is None else level)
            starts = (
                (means["episode"] - change - window + 1).clip(min=0).where(is_recovered, np.inf)
            )
            delays[change] = starts.min("episode").where(after.notnull().all("episode"))
    if not delays:
        raise ValueError("recovery needs a budget of episodes, on a task that changes within it")
    counts = xarray.concat(list(delays.values()), "change").assign_coords(change=list(delays))
    counts = counts.where(~has_failed(status), np.inf)
    return counts.transpose(*lengths.isel(episode=0).dims, "change").rename("recovery")


def _build_table(
    imputed: "DataArray", failure_flags: "Dataset", statistic: str, confidence: float
) -> "DataFrame":
    import pandas

    index = None
    if dims := imputed.dims[1:-1]:
        labels = list_coordinates(imputed, dims)
        index = pandas.MultiIndex.from_frame(labels if POINT in labels else labels[list(dims)])
        index = index.get_level_values(0) if index.nlevels == 1 else index
    rows = flatten_configurations(imputed)
    table = pandas.DataFrame({statistic: estimate(rows, statistic)}, index)
    table["low"], table["high"] = compute_bounds(rows, statistic, confidence)
    table["seeds"] = imputed.sizes["seed"]
    for name, flags in failure_flags.items():
        if name == "diverged" or flags.any():  # pandas truncates a wide table when printing it.
            table[name] = flags.sum("seed").transpose(*dims).values.ravel()
    return table.rename_axis(columns=imputed.name)
