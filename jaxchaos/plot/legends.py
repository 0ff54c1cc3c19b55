"""Legends placed outside the axes, where they cannot cover data."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.legend import Legend
from matplotlib.text import Text
from matplotlib.transforms import ScaledTranslation

from jaxchaos.plot.style import RESIZABLE_FIGURE_ID

_COLUMN_SPACING, _HANDLE_LENGTH, _HANDLE_PADDING = 1.2, 1.6, 0.4  # In units of the font size.
_MIN_AXES_HEIGHT_FRACTION = 0.3


def create_legend(ax: Axes, handles: Sequence[Any], texts: Sequence[str], **options: Any) -> Legend:
    """Call `ax.legend` with explicit labels, so that a leading underscore does not hide one."""
    return ax.legend(
        handles,
        texts,
        fontsize="small",
        title_fontsize="small",
        frameon=False,
        borderaxespad=0,
        handlelength=_HANDLE_LENGTH,
        handletextpad=_HANDLE_PADDING,
        columnspacing=_COLUMN_SPACING,
        **options,
    )


def add_legend_below(
    ax: Axes, handles: Sequence[Any], texts: Sequence[str], title: str | None = None
) -> None:
    """Add a legend under the x axis, with as many columns as fit the width of `ax`.

    Call it after setting the axis label and ticks, whose height determines the offset.
    """
    figure = ax.get_figure(root=True)
    assert figure is not None
    previous_height = get_legend_height(ax)
    texts, title, column_count = _fit_to_width(ax, handles, texts, title)
    decorations = ax.xaxis.get_tightbbox()
    offset = min(decorations.y0 - ax.bbox.y0, 0) / figure.dpi if decorations else 0
    create_legend(
        ax,
        handles,
        texts,
        title=title,
        ncols=column_count,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=ax.transAxes + ScaledTranslation(0, offset, figure.dpi_scale_trans),
    )
    added_height = get_legend_height(ax) - previous_height
    if figure.get_gid() == RESIZABLE_FIGURE_ID:
        figure.set_figheight(figure.get_figheight() + added_height)
    elif figure.get_layout_engine() is None:
        _raise_bottom_edge(ax, added_height * figure.dpi)


def get_legend_height(ax: Axes) -> float:
    """Return the height of the legend of `ax` in inches, or 0 if it has none."""
    legend = ax.get_legend()
    return legend.get_window_extent().height / ax.figure.dpi if legend else 0.0


def _fit_to_width(
    ax: Axes, handles: Sequence[Any], texts: Sequence[str], title: str | None
) -> tuple[list[str], str, int]:
    """Return the labels and the title, wrapped to the width of `ax`, and the number of columns."""
    trial_legend = create_legend(ax, handles, texts, title=title, loc="center")
    font_pixels = trial_legend.prop.get_size_in_points() * ax.figure.dpi / 72
    padding = (_COLUMN_SPACING + _HANDLE_LENGTH + _HANDLE_PADDING) * font_pixels
    available_width = max(ax.bbox.width, 3 * padding)
    labels = trial_legend.get_texts()
    column_width = padding + max((label.get_window_extent().width for label in labels), default=0)
    entry_count = max(len(labels), 1)
    row_count = math.ceil(entry_count / max(available_width // column_width, 1))
    return (
        [_wrap_text(label, available_width - padding) for label in labels],
        _wrap_text(trial_legend.get_title(), available_width),
        math.ceil(entry_count / row_count),
    )


def _wrap_text(text: Text, max_pixels: float) -> str:
    string, pixels = text.get_text(), text.get_window_extent().width
    if not string or pixels <= max_pixels:
        return string
    return textwrap.fill(
        string, math.ceil(len(string) * max_pixels / pixels), break_long_words=False
    )


def _raise_bottom_edge(ax: Axes, pixels: float) -> None:
    """Shrink `ax` from below, to make space in a figure that has no layout engine."""
    position, is_in_layout = ax.get_position(original=True), ax.get_in_layout()
    shift = min(pixels / ax.figure.bbox.height, (1 - _MIN_AXES_HEIGHT_FRACTION) * position.height)
    ax.set_position((position.x0, position.y0 + shift, position.width, position.height - shift))
    ax.set_in_layout(is_in_layout)  # `set_position` clears it, which disables `tight_layout`.
