"""Plots of chaotic maps, flows and fields."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from matplotlib.axes import Axes
from xarray import Dataset

from jaxchaos.backend.tracing import call_compiled
from jaxchaos.core.interfaces import Task
from jaxchaos.dynamics.angles import wrap_angles
from jaxchaos.envs.chaotic.system import get_system
from jaxchaos.plot.legends import add_legend_below
from jaxchaos.plot.style import COLORS, ensure_axes, sanitize_label, select_steps


def orbit(
    trace: Dataset, episode: int | None = None, *, coordinate: int = 0, ax: Axes | None = None
) -> Axes:
    """Plot one state coordinate of a controlled system over time.

    The steps on target have filled markers, and a setpoint is dashed. Dotted lines separate up to
    21 episodes.

    Args:
        trace: A trajectory with the signal `x`, from `trace` or `replay`.
        episode: The episode to plot. None plots all the steps.
        coordinate: The index of the state coordinate. Default: 0.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Examples:
        >>> import matplotlib.pyplot as plt
        >>> import jaxchaos as jc
        >>> trace = jc.trace(jc.no_control(jc.LogisticControl()))
        >>> jc.plot.orbit(trace).get_ylabel()
        'x'
        >>> plt.close()
    """
    steps = select_steps(trace, episode, "x")
    points = np.column_stack([np.arange(steps.sizes["step"]), steps["x"].values[:, coordinate]])
    ax = ensure_axes(ax)
    lines = ax.plot(
        *_split_episodes(points, steps).T,
        "o-",
        color=COLORS[0],
        linewidth=0.8,
        markersize=3,
        markerfacecolor="white",
    )
    lines += ax.plot(*points[is_on_target(steps)].T, "o", color=COLORS[1], markersize=3)
    if "setpoint" in steps:
        setpoints = np.column_stack([points[:, 0], steps["setpoint"].values[:, coordinate]])
        lines += ax.plot(*_split_episodes(setpoints, steps).T, "--", color="black", linewidth=1)
    if len(boundaries := _find_episode_boundaries(steps)) <= 20:
        for boundary in boundaries:
            ax.axvline(boundary - 0.5, color="0.4", linestyle=":", linewidth=1)
    ax.set(xlabel="step", ylabel="x" if steps["x"].shape[1] == 1 else f"coordinate {coordinate}")
    add_legend_below(ax, lines, ["orbit", "on target", "setpoint"][: len(lines)])
    return ax


def phase_portrait(
    trace: Dataset,
    env: Task | None = None,
    episode: int | None = None,
    *,
    coordinates: tuple[int, int] = (0, 1),
    ax: Axes | None = None,
) -> Axes:
    """Plot two state coordinates against each other, or the return map of a scalar state.

    Args:
        trace: A trajectory with the signal `x`, from `trace` or `replay`.
        env: The task of that trajectory. If it is given, the target is drawn too, and the points
            of a discrete-time map are not joined.
        episode: The episode to plot. None plots all the steps.
        coordinates: The indices of the coordinates on the x and y axes. By default, the first two.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Examples:
        >>> import matplotlib.pyplot as plt
        >>> import jaxchaos as jc
        >>> env = jc.LogisticControl()
        >>> ax = jc.plot.phase_portrait(jc.trace(jc.no_control(env)), env)
        >>> [text.get_text() for text in ax.get_legend().texts]
        ['orbit', 'on target', 'target']
        >>> plt.close()
    """
    steps = select_steps(trace, episode, "x")
    system = None if env is None else get_system(env)
    points = project_to_plane(steps, coordinates)
    is_scalar = steps["x"][0].size == 1
    angles = [axis for axis, k in enumerate(coordinates) if k in getattr(system, "angles", ())]
    ax = ensure_axes(ax, (4.8, 4.4))
    lines = ax.plot(
        *_wrap_curve(_split_episodes(points, steps), angles).T,
        "-" if not is_scalar and (system is None or system.is_continuous_time) else ".",
        color=COLORS[0],
        linewidth=0.7,
        markersize=3,
    )
    lines += ax.plot(*points[is_on_target(steps)].T, ".", color=COLORS[1], markersize=4)
    if system is not None and len(target := np.asarray(system.target())):
        is_curve = system.is_continuous_time and len(target) > 1
        if system.has_natural_target:  # An orbit is closed.
            target = np.vstack([target, target[:1]])
        if not is_scalar:
            target = _wrap_curve(target[:, list(coordinates)], angles)
        elif len(target) > 1:
            target = np.hstack([target[:-1], target[1:]])
        else:
            target = np.hstack([target, target])
        lines += ax.plot(*target.T, "--" if is_curve else "x", color="black", linewidth=1)
    xlabel, ylabel = ["previous x", "x"] if is_scalar else [f"coordinate {k}" for k in coordinates]
    ax.set(xlabel=xlabel, ylabel=ylabel)
    add_legend_below(ax, lines, ["orbit", "on target", "target"][: len(lines)])
    return ax


def space_time(trace: Dataset, episode: int | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot a space-time diagram of a field, with time on the x axis and space on the y axis.

    The colour scale is symmetric about zero.

    Args:
        trace: A trajectory whose signal `x` is a field, such as one of `KuramotoSivashinsky`.
        episode: The episode to plot. None plots all the steps.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Examples:
        >>> import matplotlib.pyplot as plt
        >>> import jaxchaos as jc
        >>> trace = jc.trace(jc.no_control(jc.LogisticControl()))  # A field of one point.
        >>> jc.plot.space_time(trace).get_xlabel()
        'step'
        >>> plt.close()
    """
    states = get_states(select_steps(trace, episode, "x"))
    limit = np.nanmax(abs(states)) or 1
    ax = ensure_axes(ax, (6.4, 3.2))
    image = ax.imshow(
        states.T, "RdBu_r", aspect="auto", origin="lower", vmin=-limit, vmax=limit, rasterized=True
    )
    ax.figure.colorbar(image, ax=ax, label="field")
    ax.set(xlabel="step", ylabel="point")
    return ax


def bifurcation(
    step: Callable[[Any, Any], Any],
    parameters: Any,
    x0: Any,
    *,
    settle: int = 500,
    points: int = 200,
    name: str = "parameter",
    ax: Axes | None = None,
) -> Axes:
    """Plot the bifurcation diagram of a map: its attractor's first coordinate by parameter value.

    Args:
        step: The map `step(x, parameter)`, which returns the next state. JAX must be able to
            trace it.
        parameters: The parameter values, of shape (count,).
        x0: The initial state, a number or an array.
        settle: The number of burn-in iterations to discard. Default: 500.
        points: The number of iterations to plot for each parameter value. Default: 200.
        name: The label of the x axis. Default: "parameter".
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Examples:
        >>> import numpy as np
        >>> import matplotlib.pyplot as plt
        >>> import jaxchaos as jc
        >>> ax = jc.plot.bifurcation(lambda x, r: r * x * (1 - x), np.linspace(2.8, 4, 50), 0.3)
        >>> plt.close()
    """

    def sample_attractor(step: Callable[[Any, Any], Any], parameter: jax.Array) -> jax.Array:
        x = lax.fori_loop(0, settle, lambda _, x: step(x, parameter), jnp.asarray(x0, float))
        return lax.scan(lambda x, _: (step(x, parameter), jnp.ravel(x)[0]), x, length=points)[1]

    parameters = jnp.asarray(parameters, float)
    # `step` is an argument so that `call_compiled` retraces it, and any loop bodies that it uses.
    sample_attractors = jax.vmap(sample_attractor, in_axes=(None, 0))
    samples = np.ravel(call_compiled(sample_attractors, jax.tree_util.Partial(step), parameters))
    ax = ensure_axes(ax)
    ax.plot(
        np.repeat(parameters, points), samples, ",", color=COLORS[0], alpha=0.3, rasterized=True
    )
    ax.set(xlabel=sanitize_label(name), ylabel="x")
    return ax


def get_states(steps: Dataset) -> np.ndarray:
    """Return the signal `x`, with shape (steps, coordinates)."""
    return steps["x"].values.reshape(steps.sizes["step"], -1)


def project_to_plane(steps: Dataset, coordinates: tuple[int, int]) -> np.ndarray:
    """Return the points of a phase portrait, of shape (steps, 2)."""
    x = get_states(steps).astype(float)
    if (size := x.shape[1]) == 1:
        previous = np.roll(x, 1, 0)
        previous[_is_episode_start(steps)] = np.nan
        return np.hstack([previous, x])
    if np.shape(coordinates) != (2,) or not all(k in range(size) for k in coordinates):
        raise ValueError(f"coordinates must be two of 0 to {size - 1}, not {coordinates!r}")
    return x[:, list(coordinates)]


def is_on_target(steps: Dataset) -> np.ndarray:
    """Return the signal `on_target` or, without it, whether the previous reward was positive."""
    if "on_target" in steps:
        return steps["on_target"].values
    return (np.roll(steps["reward"].values, 1) > 0) & ~_is_episode_start(steps)


def _wrap_curve(points: np.ndarray, angles: list[int]) -> np.ndarray:
    """Wrap the columns `angles` to [-pi, pi], and insert a row of NaN at each jump."""
    points = np.array(wrap_angles(jnp.asarray(points), tuple(angles))) if angles else points
    has_jump = (abs(np.diff(points[:, angles], axis=0)) > np.pi).any(1)
    return np.insert(points.astype(float), np.flatnonzero(has_jump) + 1, np.nan, axis=0)


def _is_episode_start(steps: Dataset) -> np.ndarray:
    return np.diff(steps["episode"].values, prepend=-1) != 0


def _find_episode_boundaries(steps: Dataset) -> np.ndarray:
    return np.flatnonzero(_is_episode_start(steps))[1:]


def _split_episodes(points: np.ndarray, steps: Dataset) -> np.ndarray:
    """Insert a row of NaN between episodes, so that matplotlib does not join them."""
    return np.insert(points.astype(float), _find_episode_boundaries(steps), np.nan, axis=0)
