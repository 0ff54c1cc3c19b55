"""Plots of an agent's action values, reservoir state and readout weights."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from xarray import Dataset

from jaxchaos.plot.legends import add_legend_below
from jaxchaos.plot.style import (
    ensure_axes,
    get_color,
    get_line_style,
    sanitize_label,
    select_steps,
    set_integer_ticks,
)
from jaxchaos.training.run import Run


def action_values(
    trace: Dataset,
    episode: int | None = None,
    *,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each action's Q-value over time, with a dot on the action taken.

    For `FisherEigen`, the action probabilities are plotted instead.

    Args:
        trace: A trajectory from `trace` or `replay`.
        episode: The episode to plot. None plots all the steps.
        names: A legend label for each action. None uses the task's action names.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Examples:
        >>> import jax
        >>> import matplotlib.pyplot as plt
        >>> import jaxchaos as jc
        >>> run = jc.train(jc.TabularQ(), jc.GridWorld(), jax.random.key(0), episodes=20)
        >>> jc.plot.action_values(jc.trace(run)).get_ylabel()
        'action value'
        >>> plt.close()
    """
    signal = "probabilities" if "probabilities" in trace else "outputs"
    steps = select_steps(trace, episode, signal)
    ax = ensure_axes(ax)
    lines = []
    for action, values in enumerate(steps[signal].values.T):
        lines += ax.plot(values, linewidth=1, **get_line_style(action))
        indices = np.flatnonzero(steps["action"].values == action)
        ax.plot(indices, values[indices], ".", color=get_color(action))
    set_integer_ticks(ax.xaxis)
    ax.set(xlabel="step", ylabel="action value" if signal == "outputs" else "probability")
    add_legend_below(ax, lines, _format_actions(names or trace.attrs.get("actions"), len(lines)))
    return ax


def activity(
    trace: Dataset,
    episode: int | None = None,
    *,
    units: Sequence[int] = (0, 1, 2, 3),
    ax: Axes | None = None,
) -> Axes:
    """Plot some components of the reservoir state over time.

    Args:
        trace: A trajectory of a reservoir agent, from `trace` or `replay`.
        episode: The episode to plot. None plots all the steps.
        units: The indices of the reservoir units. By default, the first four.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Examples:
        >>> import jax
        >>> import matplotlib.pyplot as plt
        >>> import jaxchaos as jc
        >>> run = jc.train(jc.RandomVectorQ(), jc.GridWorld(), jax.random.key(0), episodes=20)
        >>> len(jc.plot.activity(jc.trace(run), units=[0, 5]).lines)
        2
        >>> plt.close()
    """
    values = select_steps(trace, episode, "activity")["activity"].values
    ax = ensure_axes(ax)
    lines = [
        ax.plot(values[:, unit], linewidth=1, **get_line_style(index))[0]
        for index, unit in enumerate(units)
    ]
    set_integer_ticks(ax.xaxis)
    ax.set(xlabel="step", ylabel="activity", ylim=(-1.05, 1.05))
    add_legend_below(ax, lines, [f"unit {unit}" for unit in units])
    return ax


def readout_weights(
    run: Run, *, names: Sequence[str] | None = None, ax: Axes | None = None
) -> Axes:
    """Plot each action's readout weights: from the inputs, then from the reservoir units.

    A dashed line separates the two groups.

    Args:
        run: A trained reservoir agent, from `train`.
        names: A legend label for each action. None uses the task's action names.
        ax: The axes to draw on. None creates a figure.

    Returns:
        The axes.

    Examples:
        >>> import jax
        >>> import matplotlib.pyplot as plt
        >>> import jaxchaos as jc
        >>> run = jc.train(jc.RandomVectorQ(), jc.GridWorld(), jax.random.key(0), episodes=20)
        >>> jc.plot.readout_weights(run).get_ylabel()
        'weight'
        >>> plt.close()
    """
    if not hasattr(getattr(run, "agent_state", None), "readout"):
        raise TypeError("readout_weights takes a run of a reservoir agent, as train returns")
    from_input, from_hidden = run.agent_state.readout
    ax = ensure_axes(ax)
    lines = [
        ax.plot(weights, ".", markersize=3, color=get_color(action))[0]
        for action, weights in enumerate(np.hstack([from_input.T, from_hidden]))
    ]
    ax.axvline(len(from_input) - 0.5, color="black", linestyle="--", linewidth=1)
    ax.set(xlabel="source: inputs, then units", ylabel="weight")
    add_legend_below(ax, lines, _format_actions(names or run.env.action_names, len(lines)))
    return ax


def _format_actions(names: Sequence[str] | None, action_count: int) -> list[str]:
    if names is not None and len(names) not in (0, action_count):
        raise ValueError(f"names must have one for each of {action_count} actions, not {names!r}")
    return [sanitize_label(x) for x in names or (f"action {k}" for k in range(action_count))]
