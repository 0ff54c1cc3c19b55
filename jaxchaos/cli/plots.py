"""The command's figures."""

import functools
import math
from collections.abc import Callable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from xarray import DataArray

from jaxchaos import plot
from jaxchaos.cli.ranking import Ranking
from jaxchaos.cli.report import list_reported_variables
from jaxchaos.plot.legends import get_legend_height
from jaxchaos.plot.style import MAX_LINES, format_configurations, sanitize_label
from jaxchaos.search.tuning import Search
from jaxchaos.sweeps.tables import POINT

_DEFAULT_CURVE_COUNT = 6  # Exceeded if there are more agents.
_MAX_PANELS = 12
_BIN_COUNT = 60


def plot_curves(ranking: Ranking, best_rows: list[int]) -> Figure:
    """Plot the learning curves of each agent's best configuration, then of the next best."""
    rows = list(dict.fromkeys([*best_rows, *ranking.rank_rows()]))
    rows = rows[: min(max(len(best_rows), _DEFAULT_CURVE_COUNT), MAX_LINES)]
    indexers = {dim: DataArray(x, dims="curve") for dim, x in ranking.get_indexers(rows).items()}
    results = (
        ranking.results.isel(indexers)
        .drop_vars(POINT, errors="ignore")
        .rename(curve=POINT)
        .assign_coords({POINT: rows})
    )
    names = list_reported_variables(ranking)
    bin_size = math.ceil(results.sizes[ranking.time_dim] / _BIN_COUNT)
    figure = Figure((9, 1.5 + 2.7 * len(names)), layout="constrained")
    axes = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    for ax, name in zip(axes, names, strict=True):
        minimize = ranking.minimize if name == ranking.score.name else None
        plot.learning_curves(results, name, smooth=bin_size, minimize=minimize, ax=ax)
    for ax in axes[:-1]:
        ax.legend_.remove()
        ax.set_xlabel("")
    _resize_for_legends(figure, [[axes[-1]]])
    heading = [
        f"Best: {name} (by {ranking.format_criterion()})"
        for name in format_configurations(ranking.configurations.loc[best_rows])[:1]
    ]
    total_count = len(ranking.configurations)
    notes = [f"{len(rows)} of {total_count:,} configurations"] if len(rows) < total_count else []
    notes += [f"means over up to {bin_size} {ranking.time_dim}s"] if bin_size > 1 else []
    title = "\n".join([*heading, ", ".join(notes)]).strip()
    figure.suptitle(sanitize_label(title), fontsize="medium", wrap=True)
    return figure


def plot_scores(ranking: Ranking, best_rows: list[int]) -> Figure:
    """Plot the score against each field, with a grid's other fields at each agent's best values."""
    results = ranking.final_results
    options: dict[str, Any] = {"score": ranking.score.name, "minimize": ranking.minimize}
    fields = [name for name in ranking.configurations if name not in ("agent", POINT)]
    best_rows = best_rows or list(ranking.rank_rows())[:1]
    best_indexers = ranking.get_indexers(best_rows[:MAX_LINES])
    best_values = ranking.configurations.loc[best_rows[0]].dropna()
    map_fields = [name for name in fields if name in best_values][:2]
    panels: list[Callable[..., Any]] = []
    if POINT not in results.dims and len(map_fields) == 2:
        plane = results.isel(
            {dim: x[0] for dim, x in best_indexers.items() if dim not in map_fields}
        )
        title = sanitize_label(format_configurations(best_values.drop(map_fields).to_frame().T)[0])
        panels.append(lambda ax: plot.heat_map(plane, **options, ax=ax).set_title(title))
    for name in fields or ["agent"]:
        indexers = {
            dim: DataArray(x, dims="agent") for dim, x in best_indexers.items() if dim != name
        }
        section = results.isel(indexers) if name in results.dims and name != "agent" else results
        panels.append(functools.partial(plot.sensitivity, section, name, **options))
    return _draw_panels(panels, ranking)


def plot_trials(search: Search, ranking: Ranking) -> Figure:
    """Plot the scores of a search against the trial number, and against each field."""
    fields = search.trials.columns.drop(["trial", "agent", "score", "failed"])
    return _draw_panels(
        [functools.partial(plot.trials, search, x) for x in (None, *fields)], ranking
    )


def _draw_panels(panels: list[Callable[..., Any]], ranking: Ranking) -> Figure:
    """Create a grid of axes, and call each of `panels` with one of them as `ax`."""
    panel_count = min(len(panels), _MAX_PANELS)
    column_count = min(panel_count, 2 if panel_count == 4 else 3)
    row_count = math.ceil(panel_count / column_count)
    figure = Figure((5 * column_count + 1, 4 * row_count + 0.4), layout="constrained")
    axes = [figure.add_subplot(row_count, column_count, k + 1) for k in range(panel_count)]
    for ax, draw_panel in zip(axes, panels, strict=False):
        draw_panel(ax=ax)
    _resize_for_legends(
        figure, [axes[k : k + column_count] for k in range(0, panel_count, column_count)]
    )
    figure.suptitle(f"Mean {ranking.format_criterion()}")
    return figure


def _resize_for_legends(figure: Figure, axes_rows: list[list[Axes]]) -> None:
    legend_height = sum(max(map(get_legend_height, row)) for row in axes_rows)
    figure.set_figheight(figure.get_figheight() + legend_height)
