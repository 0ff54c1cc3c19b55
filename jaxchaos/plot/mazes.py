"""Plots on the map of a grid world."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from xarray import Dataset

from jaxchaos.analysis.exact import get_task_at
from jaxchaos.core.interfaces import Task
from jaxchaos.envs.mazes.layout import FLOOR, GOAL, HOLE, START, WALL, Map
from jaxchaos.plot.legends import create_legend
from jaxchaos.plot.style import COLORS, ensure_axes, select_steps, set_integer_ticks
from jaxchaos.training.run import Run

_CELL_STYLES: dict[int, dict[str, Any]] = {
    START: {"label": "start", "marker": "s", "c": COLORS[4]},
    GOAL: {"label": "goal", "marker": "*", "c": COLORS[2]},
    HOLE: {"label": "hole", "marker": "o", "c": "black"},
}
_ARROW_STYLE: dict[str, Any] = {"pivot": "middle", "angles": "xy", "scale_units": "xy"}


def grid_map(env: Task, *, episode: int = 0, step: int = 0, ax: Axes | None = None) -> Axes:
    """Plot the walls, starts, goals and holes of a grid world.

    Args:
        env: A `GridWorld`, or a task that switches between grid worlds.
        episode: The episode at which to take a non-stationary task. Default: 0.
        step: The step at which to take a task that changes by step count. Default: 0.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Examples:
        >>> import matplotlib.pyplot as plt
        >>> import jaxchaos as jc
        >>> ax = jc.plot.grid_map(jc.GridWorld())
        >>> [text.get_text() for text in ax.get_legend().texts]
        ['start', 'goal']
        >>> plt.close()
    """
    world = get_grid_world(env, episode, step)
    cells = np.asarray(world.map.cells)
    ax = ensure_axes(ax, (4.4, 4.4))
    ax.imshow(make_wall_image(world), cmap=ListedColormap(["0.35"]), vmin=0, vmax=1, zorder=1)
    marker_size = np.clip(700 / max(cells.shape), 25, 100)
    handles = []
    for cell_type, style in _CELL_STYLES.items():
        rows, columns = np.nonzero(cells == cell_type)
        if len(rows):
            handles.append(
                ax.scatter(
                    columns,
                    rows,
                    marker_size,
                    edgecolors="black",
                    linewidths=0.5,
                    zorder=2,
                    **style,
                )
            )
    create_legend(
        ax,
        handles,
        [str(handle.get_label()) for handle in handles],
        ncols=3,
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        markerscale=0.8,
    )
    set_integer_ticks(ax.xaxis, ax.yaxis)
    ax.set(xlabel="column", ylabel="row")
    return ax


def visits(
    trace: Dataset,
    env: Task,
    episode: int | None = None,
    *,
    route: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Plot the visit count of each cell of a grid world, and the transitions between cells.

    Args:
        trace: A trajectory from `trace` or `replay`.
        env: The grid world of that trajectory. Its map is drawn as at the last step.
        episode: The episode to plot. None plots all the steps.
        route: Whether to draw an arrow for each distinct transition. Default: True.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Examples:
        >>> import jax
        >>> import matplotlib.pyplot as plt
        >>> import jaxchaos as jc
        >>> run = jc.train(jc.TabularQ(), jc.GridWorld(), jax.random.key(0), episodes=20)
        >>> ax = jc.plot.visits(jc.trace(run), run.env)
        >>> plt.close()
    """
    steps = select_steps(trace, episode, "observation")
    clock = {"episode": int(steps["episode"][-1]), "step": int(steps["step"][-1])}
    shape = get_grid_world(env, **clock).map.distance.shape
    ax = grid_map(env, ax=ax, **clock)
    counts = np.bincount(steps["observation"], minlength=np.prod(shape)).reshape(shape)
    image = ax.imshow(counts, cmap="Blues", vmin=0, vmax=1.25 * counts.max() + 0.5, zorder=0)
    colorbar = ax.figure.colorbar(image, cax=ax.inset_axes((1.04, 0, 0.05, 1)), label="visits")
    set_integer_ticks(colorbar.ax.yaxis)
    if route:
        edges = np.unique(np.stack([steps["observation"], steps["next_observation"]]), axis=1)
        rows, columns = np.unravel_index(edges[:, edges[0] != edges[1]], shape)
        dx, dy = columns[1] - columns[0], rows[1] - rows[0]
        ax.quiver(  # Each arrow is offset to its right, so that opposite arrows do not overlap.
            columns.mean(0) - 0.09 * dy,
            rows.mean(0) + 0.09 * dx,
            dx,
            dy,
            color=COLORS[1],
            scale=1.25,
            units="xy",
            width=max(0.06, max(shape) / 300),
            headwidth=4,
            zorder=1.5,
            **_ARROW_STYLE,
        )
    return ax


def policy(run: Run, *, ax: Axes | None = None) -> Axes:
    """Plot the greedy policy of a tabular agent, as an arrow in each cell of its grid world.

    The arrows use the map and the action headings of the last training step. A cell in which all
    actions tie has no arrow.

    Args:
        run: A `TabularQ` or `FisherEigen` agent that was trained on a grid world.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Examples:
        >>> import jax
        >>> import matplotlib.pyplot as plt
        >>> import jaxchaos as jc
        >>> run = jc.train(jc.TabularQ(), jc.GridWorld(), jax.random.key(0), episodes=20)
        >>> ax = jc.plot.policy(run)
        >>> plt.close()
    """
    state = getattr(run, "agent_state", None)
    if (table := getattr(state, "q", getattr(state, "probabilities", None))) is None:
        raise TypeError(
            "policy takes a run of TabularQ or FisherEigen. A reservoir agent's action also "
            "depends on its hidden state: plot its trajectory with visits"
        )
    clock = {name: max(int(count) - 1, 0) for name, count in run.trained._asdict().items()}
    world = get_grid_world(run.env, **clock)
    cells = np.asarray(world.map.cells)
    table = np.asarray(table).reshape(*cells.shape, -1)
    rows, columns = np.nonzero(np.isin(cells, (FLOOR, START)) & (np.ptp(table, axis=-1) > 0))
    angle = np.pi / 2 * (table[rows, columns].argmax(axis=-1) - int(world.turns))
    ax = grid_map(run.env, ax=ax, **clock)
    ax.quiver(
        columns,
        rows,
        np.sin(angle),
        -np.cos(angle),
        color=COLORS[0],
        scale=1.6,
        zorder=3,
        **_ARROW_STYLE,
    )
    return ax


def make_wall_image(world: Any) -> np.ndarray:
    """Return an image that is 1 at the walls, and NaN (transparent) elsewhere."""
    return np.where(np.asarray(world.map.cells) == WALL, 1.0, np.nan)


def get_grid_world(env: Task, episode: int, step: int) -> Any:
    """Return the grid world that is active after `episode` episodes or `step` steps of `env`."""
    if not isinstance(getattr(world := get_task_at(env, episode, step), "map", None), Map):
        raise TypeError(f"this plot needs a grid world, not {env!r}")
    return world
