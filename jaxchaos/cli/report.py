"""The command's text report and its table of runs."""

from collections.abc import Sequence

import numpy as np
import pandas

from jaxchaos.analysis.scores import get_score_variable
from jaxchaos.analysis.statistics import compute_losses, summary
from jaxchaos.cli.ranking import Ranking
from jaxchaos.plot.style import format_configurations, format_field

_MAX_ROWS = 20
_MAX_FAULTS = 5


def format_table(ranking: Ranking) -> str:
    """Tabulate the medians over seeds for the start, the end and all of training, best first."""
    results, time_dim = ranking.results, ranking.time_dim
    columns = {}
    unscored_counts = 0
    for title, name, time_slice in _list_columns(ranking):
        minimize = ranking.minimize if name == ranking.score.name else None
        table = summary(results.isel({time_dim: time_slice}), name, minimize=minimize)
        columns[title] = _format_estimates(table)
        unscored_counts = np.maximum(unscored_counts, table.get("unscored", 0))
    columns[_get_training_title(ranking)] = _format_estimates(ranking.summarize_training())
    counts = table.assign(unscored=unscored_counts).loc[:, "diverged":].reset_index(drop=True)
    counts = counts.loc[:, counts.any() | (counts.columns == "diverged")]
    fields = ranking.configurations.apply(
        lambda x: format_field(x).reindex(x.index, fill_value="-")
    )
    frame = pandas.concat([fields, pandas.DataFrame(columns), counts], axis=1, join="inner").loc[
        list(ranking.rank_rows())
    ]
    lines = [
        f"Mean over {time_dim}s; median of {results.sizes['seed']} seeds"
        + ("; a 95% interval needs 6" if table["low"].isna().all() else " [95% interval]")
        + (f"; best {ranking.score.of} first" if len(frame) > 1 else ""),
        "",
        frame.head(_MAX_ROWS).to_string(index=False),
    ]
    if len(frame) > _MAX_ROWS:
        lines.append(f"These are the best {_MAX_ROWS} of {len(frame):,} configurations.")
    if omitted_count := results.sizes[time_dim] - ranking.final_slice.stop:
        lines.append(f"The last {omitted_count} windows are omitted: their episodes never ended.")
    if counts.filter(["diverged", "faulted"]).any(axis=None):
        lines.append(
            "A failed run counts as the worst. Configurations with fewer failures rank first."
        )
    faults = [fault for fault in np.unique(results.get("fault", "")) if fault]
    return "\n".join([*lines, *(f"Fault: {fault}" for fault in faults[:_MAX_FAULTS])])


def format_summary(ranking: Ranking, best_rows: list[int], tuning_seeds: Sequence[int]) -> str:
    """Name each agent's best configuration, with its final score on the held-out seeds."""
    if not best_rows:
        return "No configuration is best: in each one, too many runs failed or have no score."
    seeds = ranking.results["seed"]
    if len(ranking.configurations) == 1 and set(tuning_seeds) <= set(seeds.values):
        return ""
    names = format_configurations(ranking.configurations.loc[best_rows])
    if not len(held_out := np.flatnonzero(~seeds.isin(tuning_seeds))):
        return f"Best: {names[0]}\n  selected on its only seed, so its score is biased: raise seeds"
    cells = _format_estimates(ranking.summarize_final(held_out).iloc[best_rows])
    return "\n".join(
        [
            f"Best: {names[0]}",
            f"  selected on {_format_seed_count(len(tuning_seeds))}; "
            f"on {_format_seed_count(len(held_out), 'other ')}, "
            f"its {ranking.format_criterion()} is {cells[0]}",
            *(f"  against {x} for {name}" for x, name in zip(cells[1:], names[1:], strict=True)),
        ]
    )


def format_training_comparison(
    ranking: Ranking, best_rows: list[int], tuning_seeds: Sequence[int]
) -> str:
    """Rank each agent's best configuration by its score over all of training, on held-out seeds.

    The last episodes alone do not show how quickly an agent learns, or recovers from a change.
    """
    if not best_rows or len(ranking.configurations) == 1:
        return ""
    is_held_out = ~ranking.results["seed"].isin(tuning_seeds).values
    seed_indices = np.flatnonzero(is_held_out if is_held_out.any() else ~is_held_out)
    totals = ranking.summarize_training(seed_indices)
    rows = sorted(best_rows, key=compute_losses(totals, ranking.minimize).__getitem__)
    names = format_configurations(ranking.configurations.loc[rows])
    cells = _format_estimates(totals.iloc[rows])
    statistic = "Total" if ranking.time_dim == "episode" else "Mean"
    seeds = _format_seed_count(len(seed_indices), "other " if is_held_out.any() else "")
    heading = f"{statistic} {ranking.score.of} over all of training, on the {seeds}"
    lines = [f"  {cell} for {name}" for cell, name in zip(cells, names, strict=True)]
    return "\n".join([heading + (", best first:" if len(rows) > 1 else ":"), *lines])


def build_run_table(ranking: Ranking) -> pandas.DataFrame:
    """Return a row per run, best configuration first, with the scores of `format_table`."""
    results = ranking.results
    is_failed = results["diverged"] | (results["fault"] != "")
    scores = {
        title: results[name].isel({ranking.time_dim: time_slice}).mean(ranking.time_dim)
        for title, name, time_slice in _list_columns(ranking)
    } | {_get_training_title(ranking): ranking.compute_training_score()}
    columns = {
        title.replace(",", "").replace(" ", "_"): score.where(~is_failed)
        for title, score in scores.items()
    } | {name: results[name] for name in ("steps", "diverged", "fault")}
    rows = list(ranking.rank_rows())
    seeds = results["seed"].values
    frame = ranking.configurations.loc[np.repeat(rows, len(seeds))].reset_index(drop=True)
    frame.insert(0, "rank", np.repeat(np.arange(len(rows)) + 1, len(seeds)))
    values = {name: x.values.reshape(-1, len(seeds))[rows].ravel() for name, x in columns.items()}
    return frame.assign(seed=np.tile(seeds, len(rows)), **values)


def list_reported_variables(ranking: Ranking) -> list[str]:
    """Return the names of the episode length, unless it is constant, the score and the return."""
    default_name = str(get_score_variable(ranking.results, None).name)
    return list(dict.fromkeys([default_name, ranking.score.name, "episode_return"]))


def _list_columns(ranking: Ranking) -> list[tuple[str, str, slice]]:
    """Return the title, the variable name and the time slice of each column of scores."""
    names = list_reported_variables(ranking)
    size = ranking.results.sizes[ranking.time_dim]
    initial_slice = slice(0, min(max(size // 40, min(size // 10, 5), 1), ranking.final_slice.stop))
    columns = [
        (names[0], "first", initial_slice),
        *((x, "last", ranking.final_slice) for x in names),
    ]
    return [
        (f"{name.removeprefix('episode_')}, {label} {times.stop - times.start}", name, times)
        for name, label, times in columns
    ]


def _get_training_title(ranking: Ranking) -> str:
    extent = "total" if ranking.time_dim == "episode" else f"all {ranking.final_slice.stop}"
    return f"{ranking.score.of}, {extent}"


def _format_estimates(table: pandas.DataFrame) -> list[str]:
    """Format each row of a `summary` as "median [low, high]", omitting an unavailable interval."""
    return [
        ("?" if np.isnan(median) else _format_number(median))
        + ("" if np.isnan(low) else f" [{_format_number(low)}, {_format_number(high)}]")
        for median, low, high in table[["median", "low", "high"]].values
    ]


def _format_number(value: float) -> str:
    """Use three significant digits, or an integer where that is no longer than an exponent."""
    return f"{value:.0f}" if 100 <= abs(value) < 1e8 else f"{value:.3g}"


def _format_seed_count(count: int, adjective: str = "") -> str:
    return f"{count} {adjective}seed{'s' if count > 1 else ''}"
