"""Plots of scores against one field, over two fields, and over the trials of a search."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from pandas import DataFrame
from xarray import DataArray, Dataset

from jaxchaos.analysis.configurations import list_configurations, list_coordinates
from jaxchaos.analysis.estimates import compute_bounds, estimate
from jaxchaos.analysis.scores import Score, compute_scores, flatten_configurations, infer_minimize
from jaxchaos.core.components import suggest_name
from jaxchaos.plot.legends import add_legend_below
from jaxchaos.plot.style import (
    COLORS,
    MAX_LINES,
    ensure_axes,
    format_configurations,
    format_labels,
    format_variable_name,
    get_color,
    get_line_style,
    sanitize_label,
    set_integer_ticks,
)
from jaxchaos.sweeps.tables import POINT

if TYPE_CHECKING:
    from jaxchaos.search.tuning import Search

_FAILURE_MARKERS = {"diverged": "x", "faulted": "+", "unfinished": "2", "unscored": "."}
_FAILURE_STYLE: dict[str, Any] = {"s": 18, "c": COLORS[1], "clip_on": False}
# Three standard deviations of a normal distribution, in median absolute deviations (MAD).
_OUTLIER_THRESHOLD = 3 * 1.4826


def sensitivity(
    results: Dataset,
    field: str | None = None,
    score: Score = None,
    *,
    minimize: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the median score against one hyperparameter, with the 95% interval of `summary`.

    There is a line for each agent and each combination of a grid's other axes. Points that also
    differ in other fields are not joined, and an agent that lacks the field is a horizontal line.
    An infinite bound extends to the axis limit. Markers show configurations with a failed run.

    Args:
        results: The results of `sweep`, or a selection from them.
        field: The field on the x axis. None is allowed if the results vary only one.
        score: A variable's name, an array or None, as in `summary`.
        minimize: Whether lower is better, as in `summary`.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Examples:
        >>> import matplotlib.pyplot as plt
        >>> import jaxchaos as jc
        >>> grid = {"discount": [0.8, 0.9], "learning_rate": [0.1, 0.5]}
        >>> results = jc.sweep(jc.TabularQ(), jc.GridWorld(), grid=grid, seeds=3, episodes=20)
        >>> jc.plot.sensitivity(results, "learning_rate", minimize=True).get_xlabel()
        'learning_rate'
        >>> plt.close()
    """
    imputed, flags = compute_scores(results, score, minimize)
    frame = list_configurations(results, imputed, imputed.dims[1:-1])
    field = _resolve_field(imputed, field)
    scores = flatten_configurations(imputed)
    estimates = np.array([estimate(scores), *compute_bounds(scores, "median", 0.95)])
    # The fields along the dimension of `field`. On a grid, that is `field` alone.
    covariates = [x for x in frame if x != "agent" and imputed[x].dims == imputed[field].dims]
    is_joined = frame[covariates].nunique().drop(field, errors="ignore").le(1).all()
    row_names = np.array(format_configurations(frame.drop(columns=[field, *covariates])), object)
    if len(line_names := dict.fromkeys(row_names)) > MAX_LINES:
        raise ValueError(
            f"{len(line_names)} lines exceed the limit of {MAX_LINES}: select fewer "
            "configurations, or use heat_map"
        )

    ax = ensure_axes(ax)
    x = np.full(scores.shape[1], np.nan)
    x[frame.index] = _map_to_axis(ax, ax.xaxis, frame[field])
    bottom, top = _set_y_limits(ax, estimates)
    median, low, high = estimates.clip(bottom, top)
    finite_median = np.where(np.isfinite(estimates[0]), median, np.nan)
    handles = []
    for index, name in enumerate(line_names):
        style = get_line_style(index)
        rows = frame.index[row_names == name].to_numpy()
        for row in rows[np.isnan(x[rows])]:  # The agent lacks the field.
            handle = ax.axhline(median[row], linewidth=1, **style)
            ax.axhspan(low[row], high[row], color=style["color"], alpha=0.12, linewidth=0)
        rows = rows[np.argsort(x[rows])]
        if len(rows := rows[~np.isnan(x[rows])]):
            style |= {} if is_joined else {"linestyle": "none"}
            (handle,) = ax.plot(x[rows], finite_median[rows], marker="o", markersize=4, **style)
            ax.vlines(x[rows], low[rows], high[rows], color=style["color"], alpha=0.5)
        handles.append(handle)
    markers = _mark_failures(ax, flags, x, np.where(np.isnan(median), top, median))
    add_legend_below(
        ax,
        [*handles, *markers.values()],
        [*(sanitize_label(name) or "median" for name in line_names), *markers],
        f"median of {imputed.sizes['seed']} seeds{_format_interval_note(low)}",
    )
    ax.set_ylabel(format_variable_name(imputed.name or "score"))
    return ax


def heat_map(
    results: Dataset,
    score: Score = None,
    *,
    x: str | None = None,
    y: str | None = None,
    minimize: bool | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Plot the median score of `summary` in colour, over two hyperparameters.

    A grid is drawn as cells, and a list of points as dots. A median that is not finite has no
    colour. Markers show configurations with a diverged, faulted, unfinished or unscored run. The
    colour range excludes outliers at the worse end, which an arrow on the colour bar indicates.

    Args:
        results: The results of `sweep` on a grid of two axes, or on a list of points.
        score: A variable's name, an array or None, as in `summary`.
        x: The field on the x axis. None infers it, if the results vary exactly two fields.
        y: The field on the y axis. None infers it in the same way.
        minimize: Whether lower is better, as in `summary`.
        ax: The axes to draw on. None creates a figure.
        **style: Options for matplotlib's `pcolormesh` or `scatter`, such as `vmin` and `cmap`.

    Returns:
        The axes.

    Examples:
        >>> import matplotlib.pyplot as plt
        >>> import jaxchaos as jc
        >>> grid = {"discount": [0.8, 0.9], "learning_rate": [0.1, 0.5]}
        >>> results = jc.sweep(jc.TabularQ(), jc.GridWorld(), grid=grid, seeds=3, episodes=20)
        >>> jc.plot.heat_map(results, minimize=True).get_xlabel()
        'learning_rate'
        >>> plt.close()
    """
    imputed, flags = compute_scores(results, score, minimize)
    dims = imputed.dims[1:-1]
    is_point_list = dims == (POINT,)
    frame = list_coordinates(imputed, dims)
    given = [_resolve_field(imputed, name) for name in (x, y) if name]
    remaining = [
        name for name in (frame.columns.drop(POINT) if is_point_list else dims) if name not in given
    ]
    if len(given) + len(remaining) != 2 and not (is_point_list and len(given) == 2):
        raise ValueError(
            f"a heat map needs two axes, but the score has {[*given, *remaining]}: "
            + ("pass x and y" if is_point_list else "select labels of the others")
        )
    y_field, x_field = y or remaining.pop(0), x or remaining.pop(0)
    medians = estimate(imputed.values)
    finite_medians = medians[np.isfinite(medians)]

    ax = ensure_axes(ax, (5.4, 4.0))
    axis_fields = {ax.xaxis: x_field, ax.yaxis: y_field}
    style.setdefault("cmap", "viridis")
    if is_point_list:
        positions = [_map_to_axis(ax, axis, frame[name]) for axis, name in axis_fields.items()]
        mappable: Any = ax.scatter(positions[0], positions[1], style.pop("s", 60), medians, **style)
    else:
        positions = [imputed.indexes[dim].get_indexer(frame[dim]) for dim in (x_field, y_field)]
        edges = (np.arange(imputed.sizes[dim] + 1) - 0.5 for dim in (x_field, y_field))
        mappable = ax.pcolormesh(*edges, medians if dims[0] == y_field else medians.T, **style)
        for axis, dim in axis_fields.items():
            labels = format_labels(imputed[dim].values)
            max_ticks = 12 if dim == y_field else 6 if len(labels) <= 6 else 4
            ticks = np.arange(0, len(labels), math.ceil(len(labels) / max_ticks))
            axis.set_ticks(ticks, [sanitize_label(labels[tick]) for tick in ticks])
            axis.set_label_text(sanitize_label(dim))
    if style.get("norm") is None and style.get("colorizer") is None:
        minimize = infer_minimize(results, score, minimize)
        mappable.set_clim(
            _compute_color_limits(finite_medians, minimize, style.get("vmin"), style.get("vmax"))
        )
    ax.figure.colorbar(
        mappable,
        ax=ax,
        label=format_variable_name(imputed.name or "score"),
        extend=_get_colorbar_extension(finite_medians, *mappable.get_clim()),
    )
    if markers := _mark_failures(ax, flags, *positions):
        add_legend_below(ax, list(markers.values()), list(markers))
    return ax


def trials(search: "Search", field: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot the score of each trial of a hyperparameter search.

    The dashed line and its band are the best trial's score on the held-out `fresh_seeds`, with its
    95% interval. A cross is a trial with a failed run. It is at the axis limit if it has no score.

    Args:
        search: The result of `tune`.
        field: The field on the x axis. None uses the trial number, and adds the running best score.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Examples:
        >>> import matplotlib.pyplot as plt
        >>> import jaxchaos as jc
        >>> space = {"learning_rate": [0.1, 0.5]}
        >>> budget = {"trials": 2, "seeds": 6, "fresh_seeds": 6, "episodes": 20}
        >>> search = jc.tune(jc.TabularQ(), jc.GridWorld(), space=space, **budget)
        >>> jc.plot.trials(search).get_xlabel()
        'trial'
        >>> plt.close()
    """
    if not isinstance(frame := getattr(search, "trials", None), DataFrame):
        raise TypeError("search must be a result of tune")
    if field is not None and field not in (fields := frame.columns.drop(["score", "failed"])):
        raise ValueError(f"the search has no field {field!r}: {suggest_name(field, fields)}")
    ax = ensure_axes(ax)
    held_out_estimates = search.summary.iloc[:, :3].to_numpy()
    bottom, top = _set_y_limits(ax, np.append(frame["score"], held_out_estimates))
    frame = frame.assign(
        x=_map_to_axis(ax, ax.xaxis, frame[field or "trial"], is_linear=not field),
        y=frame["score"].fillna(top if search.minimize else bottom).clip(bottom, top),
    )
    handles, labels = list[Any](), []
    groups = frame.groupby("agent", sort=False) if "agent" in frame else [("trials", frame)]
    for index, (name, group) in enumerate(groups):
        color = get_color(index)
        valid = group[group["failed"] == 0]
        handles.append(ax.scatter(valid["x"], valid["y"], 12, color))
        if not field:
            running_best = valid["y"].cummin() if search.minimize else valid["y"].cummax()
            ax.step(valid["x"], running_best, where="post", color=color, linewidth=1)
        score, low, high = held_out_estimates[index].clip(bottom, top)
        handles.append(ax.axhline(score, color=color, linestyle="--", linewidth=1))
        ax.axhspan(low, high, color=color, alpha=0.15, linewidth=0)
        labels += [sanitize_label(name), f"best trial on fresh seeds{_format_interval_note(low)}"]
    if len(failed := frame[frame["failed"] > 0]):
        handles.append(ax.scatter(failed["x"], failed["y"], marker="x", **_FAILURE_STYLE))
        labels.append("a run failed")
    add_legend_below(ax, handles, labels)
    ax.set_ylabel(format_variable_name(search.summary.columns.name or "score"))
    return ax


def _resolve_field(imputed: DataArray, name: str | None) -> str:
    """Check that the results vary the field `name`. None selects the only one that they vary."""
    fields = [str(x) for x in list_coordinates(imputed, imputed.dims[1:-1]) if x != POINT]
    if name is None and len(candidates := [x for x in fields if x != "agent"] or fields) == 1:
        return candidates[0]
    if name not in fields:
        hint = suggest_name(str(name), fields) if fields else "they have a single configuration"
        raise ValueError(f"name a field that the results vary, not {name!r}: {hint}")
    return name


def _map_to_axis(ax: Axes, axis: Axis, column: Any, is_linear: bool = False) -> np.ndarray:
    """Label and scale `axis` for `column`, and return each value's position, or NaN if it is empty.

    Unless `is_linear`, positive values that span a factor of 30 get a logarithmic scale.
    """
    axis.set_label_text(sanitize_label(column.name))
    column = column.where(column != "").infer_objects()
    if column.dtype.kind not in "fiu":
        codes, categories = column.factorize()
        axis.set_ticks(range(len(categories)), list(map(sanitize_label, categories)))
        return np.where(codes < 0, np.nan, codes)
    if not is_linear and 0 < 30 * column.min() <= column.max():
        ax.set(**{"xscale" if axis is ax.xaxis else "yscale": "log"})
    elif (column.dropna() % 1 == 0).all():
        set_integer_ticks(axis)
    return column.to_numpy(float)


def _set_y_limits(ax: Axes, values: np.ndarray) -> tuple[float, float]:
    """Set the y limits to include the finite `values`, and return them."""
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    margin = 0.06 * ((high - low) or abs(high) or 1)
    return ax.set_ylim(low - margin, high + margin)


def _mark_failures(ax: Axes, flags: Dataset, x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    """Mark each configuration that has a flagged run, and return the artists by legend label."""
    return {
        f"a run {kind}": ax.scatter(x[mask], y[mask], marker=marker, zorder=3, **_FAILURE_STYLE)
        for kind, marker in _FAILURE_MARKERS.items()
        if (mask := flags[kind].any("seed").values.ravel()).any()
    }


def _format_interval_note(lower_bounds: Any) -> str:
    return "" if np.isnan(lower_bounds).all() else ", 95% interval"


def _compute_color_limits(
    finite_scores: np.ndarray, minimize: bool | None, vmin: float | None, vmax: float | None
) -> tuple[float | None, float | None]:
    """Return `vmin` and `vmax`, with a robust value in place of each that is None.

    The range excludes outliers by the MAD rule, but always includes the quartiles. If `minimize`
    is not None, it also includes the best score. A limit that stays None is left to matplotlib.
    """
    if not finite_scores.size:
        return vmin, vmax
    lowest, lower_quartile, median, upper_quartile, highest = np.percentile(
        finite_scores, range(0, 101, 25)
    )
    radius = _OUTLIER_THRESHOLD * np.median(np.abs(finite_scores - median))
    low = lowest if minimize else np.clip(median - radius, lowest, lower_quartile)
    is_maximized = minimize is not None and not minimize
    high = highest if is_maximized else np.clip(median + radius, upper_quartile, highest)
    low, high = low if vmin is None else vmin, high if vmax is None else vmax
    return (low, high) if low < high else (vmin, vmax)


def _get_colorbar_extension(
    finite_scores: np.ndarray, low: float | None, high: float | None
) -> str:
    """Return the `extend` argument of a colour bar: the ends at which scores are clipped."""
    is_below = low is not None and bool((finite_scores < low).any())
    is_above = high is not None and bool((finite_scores > high).any())
    return (("neither", "max"), ("min", "both"))[is_below][is_above]
