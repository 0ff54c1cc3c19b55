"""Images of an episode in progress, for Gymnasium's `render`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from xarray import Dataset

from jaxchaos.core.interfaces import Task
from jaxchaos.envs.chaotic.system import System
from jaxchaos.envs.mazes.grid_world import GridWorld
from jaxchaos.envs.wrappers.base import unwrap_task
from jaxchaos.plot.animation import MIN_FIELD_SIZE
from jaxchaos.plot.legends import add_legend_below
from jaxchaos.plot.mazes import grid_map
from jaxchaos.plot.orbits import phase_portrait
from jaxchaos.plot.style import COLORS, sanitize_label

_FIGURE_INCHES, _DPI = (4.8, 4.0), 100  # Video codecs need pixel counts that are multiples of 16.
_MAX_SERIES = len(COLORS)
_SERIES_STEPS = 100  # A time series shows this many steps, and scrolls by half as many at a time.

Columns = dict[str, np.ndarray]  # The observation and the signals, with a row for each step.
# Sets the lines to the columns that end at a step, and returns the limits of the x and y axes.
UpdateLines = Callable[[Columns, int], tuple[float, ...]]


class FrameRenderer:
    """Draws a maze as its map, a state `x` as a phase portrait or a field, and otherwise a time
    series. The figure is not managed by pyplot. Its static part is redrawn only when it changes."""

    def __init__(self) -> None:
        self._task_leaves: list[Any] | None = None
        self._limits: Any = None

    def render_frame(
        self, task: Task, history: Sequence[dict[str, np.ndarray]], step: int, caption: str
    ) -> np.ndarray:
        """Return an image of shape (400, 480, 3), with dtype uint8.

        Args:
            task: The current version of the prepared task.
            history: The observation and the signals at the latest steps of the episode.
            step: The index of the last of those steps.
            caption: The text above the axes.
        """
        columns = {name: np.stack([row[name] for row in history]) for name in history[-1]}
        leaves = jax.tree.leaves(task)
        if self._task_leaves is None or not all(map(_is_equal, leaves, self._task_leaves)):
            self._create_figure(task, columns)
            self._task_leaves = leaves
        self._caption.set_text(caption)
        artists = [*self._lines, self._caption]
        if (limits := self._update_lines(columns, step)) != self._limits:
            self._ax.set(xlim=limits[:2], ylim=limits[2:])
            self._canvas.draw()  # It omits the animated artists.
            self._limits, self._background = limits, self._canvas.copy_from_bbox(self._figure.bbox)
        self._canvas.restore_region(self._background)
        for artist in artists:
            self._figure.draw_artist(artist)
        return np.asarray(self._canvas.buffer_rgba())[..., :3].copy()

    def _create_figure(self, task: Task, columns: Columns) -> None:
        self._figure = Figure(_FIGURE_INCHES, _DPI)
        self._figure.set_layout_engine("none")
        self._canvas = FigureCanvasAgg(self._figure)
        self._ax = self._figure.add_axes((0.16, 0.13, 0.79, 0.73))
        self._lines, self._update_lines = _create_view(task, columns, self._ax)
        self._caption = self._figure.text(0.03, 0.97, "", va="top", animated=True)
        for line in self._lines:
            line.set_animated(True)
        self._limits = None


def _is_equal(first: Any, second: Any) -> bool:
    return first is second or np.array_equal(first, second, equal_nan=True)


def _create_view(task: Task, columns: Columns, ax: Axes) -> tuple[list[Line2D], UpdateLines]:
    """Draw the static part of a frame. Return its moving lines, and their update function."""
    inner = unwrap_task(task)
    if isinstance(inner, GridWorld) and task.spec.states == inner.spec.states:
        return _create_maze_view(inner, ax)
    coordinate_count = columns["x"][0].size if "x" in columns else 0
    if coordinate_count >= MIN_FIELD_SIZE:
        return _create_field_view(ax)
    if coordinate_count > 1:
        return _create_phase_view(inner if isinstance(inner, System) else None, columns, ax)
    return _create_series_view(columns, ax)


def _create_maze_view(world: GridWorld, ax: Axes) -> tuple[list[Line2D], UpdateLines]:
    limits = grid_map(world, ax=ax).axis()
    (path,) = ax.plot([], [], color=COLORS[1], linewidth=1.5, alpha=0.6)
    (marker,) = ax.plot([], [], "o", color=COLORS[0], markersize=9)

    def update_lines(columns: Columns, step: int) -> tuple[float, ...]:
        y, x = np.unravel_index(columns["observation"], world.map.distance.shape)
        path.set_data(x, y)
        marker.set_data(x[-1:], y[-1:])
        return limits

    return [path, marker], update_lines


def _create_field_view(ax: Axes) -> tuple[list[Line2D], UpdateLines]:
    (curve,) = ax.plot([], [], linewidth=2)
    ax.axhline(0, color="0.7", linewidth=0.8)
    ax.set(xlabel="point", ylabel="field")

    def update_lines(columns: Columns, step: int) -> tuple[float, ...]:
        states = _flatten_rows(columns["x"])
        curve.set(data=(np.arange(states.shape[1]), states[-1]), color=_get_state_color(columns))
        return 0, states.shape[1] - 1, *_compute_limits(states, -states)

    return [curve], update_lines


def _create_phase_view(
    system: System | None, columns: Columns, ax: Axes
) -> tuple[list[Line2D], UpdateLines]:
    trace = Dataset(
        {"x": (("step", "coordinate"), _flatten_rows(columns["x"])[:1])}
        | {name: ("step", [False]) for name in ("on_target", "action", "episode")}
    )
    orbit, on_target, *targets = phase_portrait(trace, system, ax=ax).lines
    target_points = np.vstack([np.empty((0, 2)), *(line.get_xydata() for line in targets)])
    (marker,) = ax.plot([], [], "o", markersize=8)

    def update_lines(columns: Columns, step: int) -> tuple[float, ...]:
        points = _flatten_rows(columns["x"])[:, :2]
        orbit.set_data(points.T)
        on_target.set_data(points[_get_on_target(columns)].T)
        marker.set(data=points[-1:].T, color=_get_state_color(columns))
        x, y = np.vstack([points, target_points]).T
        return *_compute_limits(x), *_compute_limits(y)

    return [orbit, on_target, marker, *targets], update_lines


def _create_series_view(columns: Columns, ax: Axes) -> tuple[list[Line2D], UpdateLines]:
    labels = list(_select_series(columns))
    lines = [
        ax.plot([], [], ".-", markersize=3, linewidth=1, color=color)[0]
        for color in COLORS[: len(labels)]
    ]
    ax.set(xlabel="step", ylabel=labels[0] if len(labels) == 1 else "value")
    if len(labels) > 1:
        add_legend_below(ax, lines, labels)
    if has_target := labels == ["x"] and "on_target" in columns:
        lines += ax.plot([], [], "o", markersize=3, color=COLORS[1])
        add_legend_below(ax, lines, ["orbit", "on target"])

    def update_lines(columns: Columns, step: int) -> tuple[float, ...]:
        series = list(_select_series(columns).values())
        if has_target:
            series.append(np.where(_get_on_target(columns), series[0], np.nan))
        for line, values in zip(lines, series, strict=True):
            line.set_data(np.arange(step + 1 - len(values), step + 1), values)
        stride = _SERIES_STEPS // 2
        start = max(step // stride - 1, 0) * stride
        return start, start + _SERIES_STEPS, *_compute_limits(*series)

    return lines, update_lines


def _select_series(columns: Columns) -> Columns:
    """Return by label the scalar state `x`, or else the observation and the scalar signals."""
    if "x" in columns and columns["x"][0].size == 1:
        return {"x": columns["x"].ravel()}
    features = _flatten_rows(columns["observation"]).T[:_MAX_SERIES]
    series = {f"observation {index}": values for index, values in enumerate(features)}
    if len(features) == 1:
        series = {"observation": features[0]}
    series |= {sanitize_label(name): x for name, x in columns.items() if x.ndim == 1}
    return dict(list(series.items())[:_MAX_SERIES])


def _flatten_rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1).astype(float)


def _get_on_target(columns: Columns) -> np.ndarray:
    return columns.get("on_target", np.zeros(len(columns["x"]))).astype(bool)


def _get_state_color(columns: Columns) -> str:
    return COLORS[int(_get_on_target(columns)[-1])]


def _compute_limits(*arrays: np.ndarray) -> tuple[float, float]:
    """Return round limits around the finite values, so that they rarely change between frames."""
    values = np.concatenate([np.ravel(array) for array in arrays], dtype=float)
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
    margin = 0.03 * (high - low) or 0.1 * abs(high) or 1.0
    ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low - margin, high + margin)
    return float(ticks[0]), float(ticks[-1])
