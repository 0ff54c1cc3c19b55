"""Learning curves."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from xarray import DataArray, Dataset

from jaxchaos.analysis.configurations import list_configurations
from jaxchaos.analysis.estimates import compute_quantile, estimate
from jaxchaos.analysis.scores import (
    MAX_CENSORED_FRACTION,
    TIME_DIMS,
    Score,
    compute_imputations,
    get_failure_flags,
    get_score_variable,
    has_failed,
    infer_minimize,
    join_with_status,
)
from jaxchaos.core.components import check_integer
from jaxchaos.plot.legends import add_legend_below
from jaxchaos.plot.style import (
    MAX_LINES,
    ensure_axes,
    format_configurations,
    format_variable_name,
    get_color,
    get_line_style,
    sanitize_label,
)
from jaxchaos.sweeps.experiments import get_experiment_metadata

_MAX_BINS = 2000


def learning_curves(
    results: Dataset,
    y: Score = None,
    *,
    smooth: int = 1,
    minimize: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the median over seeds of each agent and configuration, with an interquartile band.

    Dotted lines mark the changes of the task. From its failure on, a run is imputed as in
    `summary`, so a band may reach the axis limit and a curve may stop. The legend counts such runs.
    Under a budget of steps, a curve also stops once over 5% of the runs are in a last episode that
    never ends.

    Args:
        results: The results of `sweep`, or a selection from them with up to 32 configurations.
        y: The name of a variable, or an array derived from `results`, along episodes or windows.
            None selects the episode length or, if that is constant, the return.
        smooth: The maximum number of episodes or windows in a bin over which each run is averaged.
            Bins end at the changes of the task, and each is drawn at its end. Default: 1.
        minimize: Whether lower is better, as in `summary`.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Examples:
        >>> import matplotlib.pyplot as plt
        >>> import jaxchaos as jc
        >>> results = jc.sweep(jc.TabularQ(), jc.GridWorld(), seeds=6, episodes=20)
        >>> jc.plot.learning_curves(results, smooth=5).get_ylabel()
        'episode length'
        >>> plt.close()
    """
    values, status = join_with_status(results, get_score_variable(results, y))
    if (time_dim := next((dim for dim in TIME_DIMS if dim in values.dims), None)) is None:
        raise ValueError(f"{values.name} has no episode or window dimension: use heat_map")
    values = values if "seed" in values.dims else values.expand_dims("seed")
    dims = [dim for dim in values.dims if dim not in ("seed", time_dim)]
    configurations = list_configurations(results, values, dims)
    if len(configurations) > MAX_LINES:
        raise ValueError(
            f"{len(configurations)} curves exceed the limit of {MAX_LINES}: select fewer "
            "configurations, or use heat_map"
        )
    bin_size = max(check_integer("smooth", smooth), math.ceil(values.sizes[time_dim] / _MAX_BINS))
    metadata = get_experiment_metadata(results) if "experiment" in results.attrs else {}
    shared_changes = metadata.get("changes", [])
    all_changes = set(shared_changes).union(
        *(plan.get("all_changes", plan["changes"]) for plan in metadata.get("plans", []))
    )
    unit = "episode" if time_dim == "episode" else "step"
    times = values[unit].values  # The index of an episode, or the step count at a window's end.
    bin_starts = _find_bin_starts(
        times + 1 if unit == "episode" else times, sorted(all_changes), bin_size
    )
    # A bin is drawn at its last sample, so that no line segment anticipates a change.
    x = times[np.append(bin_starts[1:], len(times)) - 1]
    minimize = infer_minimize(results, y, minimize)
    seed_count = values.sizes["seed"]

    ax = ensure_axes(ax)
    lines, labels, bands = list[Line2D](), [], []
    for row, name in zip(configurations.index, format_configurations(configurations), strict=True):
        indices = np.unravel_index(row, [values.sizes[dim] for dim in dims])
        indexers = dict(zip(dims, indices, strict=True))
        runs, run_status = values.isel(indexers), status.isel(indexers, missing_dims="ignore")
        flags = get_failure_flags(run_status, runs.isnull().all(time_dim))
        median, *band = _compute_curve(
            runs, run_status["missing"], flags, time_dim, bin_starts, minimize
        )
        lines += ax.plot(x, median, linewidth=1.3, **get_line_style(len(lines)))
        bands.append(band)
        counts = [f"{int(x.sum())} of {seed_count} {kind}" for kind, x in flags.items() if x.any()]
        labels.append(sanitize_label(", ".join(filter(None, [name, *counts])) or "median"))
    _draw_bands(ax, x, np.array(bands))
    for change in shared_changes:
        if times[0] < change < times[-1]:
            ax.axvline(change, color="0.4", linestyle=":", linewidth=1)
    ax.set(xlabel=unit, ylabel=format_variable_name(values.name or "value"))
    title = (
        f"median of {seed_count} seeds, band between quartiles" if seed_count > 1 else "one seed"
    )
    add_legend_below(ax, lines, labels, title)
    return ax


def _compute_curve(
    values: DataArray,
    is_missing: DataArray,
    flags: Dataset,
    time_dim: str,
    bin_starts: np.ndarray,
    minimize: bool | None,
) -> np.ndarray:
    """Return the median and the outermost quartiles over the imputations, of shape (3, bins).

    All three are NaN where the median is not finite, or too many runs are censored.
    """
    is_failed = has_failed(flags)
    is_unknown = flags["unfinished"] | flags["unscored"]
    is_censored = is_missing & values.isnull() & ~is_failed & ~is_unknown
    imputed = compute_imputations(
        values, is_failed & (is_missing | values.isnull()), is_unknown | is_censored, minimize
    )
    binned = _compute_bin_means(imputed.values, bin_starts, imputed.get_axis_num(time_dim))
    median = estimate(binned)
    low, high = compute_quantile(binned, 0.25).min(0), compute_quantile(binned, 0.75).max(0)
    is_hidden = np.logical_or.reduceat(
        is_censored.mean("seed").values > MAX_CENSORED_FRACTION, bin_starts
    )
    return np.where(is_hidden | ~np.isfinite(median), np.nan, [median, low, high])


def _draw_bands(ax: Axes, x: np.ndarray, bands: np.ndarray) -> None:
    """Fill `bands` of shape (curves, 2, bins). An infinite bound extends to the axis limit."""
    finite = bands[np.isfinite(bands)]
    ax.update_datalim([(x[0], y) for y in np.sort(finite)[[0, -1] if finite.size else []]])
    ax.update_datalim([(x[0], 0), (x[-1], 0)], updatey=False)
    ax.autoscale_view()
    limits = sorted(ax.get_ylim())
    for index, band in enumerate(bands):
        low, high = band.clip(limits[0], limits[1])
        polygon = ax.fill_between(x, low, high, color=get_color(index), alpha=0.18, linewidth=0)
        if np.isinf(band).any():
            polygon.sticky_edges.y.extend(limits)


def _find_bin_starts(end_times: np.ndarray, changes: Sequence[int], bin_size: int) -> np.ndarray:
    """Return the index of the first sample in each bin.

    Args:
        end_times: For each sample, the number of episodes or steps elapsed at its end.
        changes: The sorted numbers of episodes or steps after which the task changes.
        bin_size: The maximum number of samples in a bin.

    A window of steps with a change inside it mixes two tasks, so it forms its own bin.

    >>> _find_bin_starts(np.arange(1, 11), changes=[4], bin_size=3)
    array([0, 3, 4, 7])
    """
    sample_count = len(end_times)
    # Both searches give the same index, unless a change falls inside a sample.
    first_not_before = np.searchsorted(end_times, changes, side="right")
    first_after = np.searchsorted(end_times, changes, side="left") + 1
    is_in_range = np.greater(changes, end_times[0] - np.diff(end_times[:2]).sum())
    edges = np.concatenate([first_not_before[is_in_range], first_after[is_in_range]])
    edges = np.union1d([0, sample_count], edges.clip(max=sample_count))
    return np.concatenate([np.arange(*segment, bin_size) for segment in itertools.pairwise(edges)])


@np.errstate(invalid="ignore")
def _compute_bin_means(values: np.ndarray, bin_starts: np.ndarray, axis: int) -> np.ndarray:
    """Return the mean of each bin along `axis`, ignoring NaN."""
    is_present = ~np.isnan(values)
    totals = np.add.reduceat(np.where(is_present, values, 0), bin_starts, axis, dtype=float)
    return totals / np.add.reduceat(is_present, bin_starts, axis, dtype=int)
