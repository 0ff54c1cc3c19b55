"""Colours, labels, axes and argument checks that the plots share."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator
from pandas import DataFrame, Series
from xarray import Dataset

from jaxchaos.analysis.scores import EPISODE_VARIABLES

# Okabe and Ito's palette, which is distinguishable under every common colour blindness.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
_LINE_STYLES = ("-", "--", ":", "-.")
MAX_LINES = len(COLORS) * len(_LINE_STYLES)
# The id of a single-axes figure that this package created, and so may enlarge to fit a legend.
RESIZABLE_FIGURE_ID = "jaxchaos-figure"


def ensure_axes(ax: Axes | None, figure_size: tuple[float, float] = (6.4, 4.0)) -> Axes:
    """Return `ax` or, if it is None, the axes of a new figure of `figure_size` inches."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=figure_size, layout="constrained", gid=RESIZABLE_FIGURE_ID)[1]


def get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def get_line_style(index: int) -> dict[str, Any]:
    """Return a colour and a dash pattern, which changes each time that the colours repeat."""
    return {"color": get_color(index), "linestyle": _LINE_STYLES[index % MAX_LINES // len(COLORS)]}


def format_labels(values: np.ndarray) -> list[str]:
    """Format `values` with at least three significant digits, and enough to distinguish them.

    A value that has up to six significant digits is not rounded.
    """
    if values.dtype.kind != "f":
        return [str(value) for value in values]
    for digits in range(3, 18):
        rounded = [x if float(f"{x:.6g}") == x else f"{x:.{digits}g}" for x in values]
        labels = [f"{float(str(x)):.{max(digits, 6)}g}" for x in rounded]
        if len(set(labels)) == len(set(values)):
            break
    return labels


def format_field(column: Series) -> Series:
    """Apply `format_labels` to a column of configurations, omitting the cells that are None."""
    cells = column.dropna()
    return Series(format_labels(np.array(cells.tolist())), cells.index, object)


def format_configurations(configurations: DataFrame) -> list[str]:
    """Format each row as in "paper, gain 1.4", omitting the cells that are None."""
    row_labels: dict[Any, list[str]] = {row: [] for row in configurations.index}
    for name in configurations:
        for row, label in format_field(configurations[name]).items():
            row_labels[row].append(label if name == "agent" else f"{name} {label}")
    return [", ".join(labels) for labels in row_labels.values()]


def sanitize_label(text: Any) -> str:
    """Escape dollar signs, so that matplotlib does not parse `text` as mathtext."""
    return str(text).replace("$", r"\$")


def format_variable_name(name: Any) -> str:
    """Return the axis label for a variable of the results. A user's name is kept unchanged."""
    return name.replace("_", " ") if name in EPISODE_VARIABLES else sanitize_label(name)


def set_integer_ticks(*axes: Axis) -> None:
    for axis in axes:
        axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def select_steps(trace: Dataset, episode: int | None, signal: str) -> Dataset:
    """Check that `trace` has `signal`, and return its steps in `episode`, or all for None."""
    if not isinstance(trace, Dataset) or "action" not in trace:
        raise TypeError("trace must be a Dataset that jc.trace or jc.replay returned")
    if signal not in trace:
        raise ValueError(f"this trace has no {signal!r}: its agent or task has no such signal")
    if episode is not None:
        if episode not in (episodes := np.unique(trace["episode"])):
            raise ValueError(f"the trace has no episode {episode}, only {episodes}")
        trace = trace.isel(step=trace["episode"].values == episode)
    if not trace.sizes["step"]:
        raise ValueError("the trace has no steps")
    return trace
