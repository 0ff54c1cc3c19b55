"""The distance to the target and the force of a controlled run, beside no control."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.axes import Axes

from jaxchaos.control.baselines import make_continuous_task
from jaxchaos.core.components import check_integer, component
from jaxchaos.core.interfaces import Probe, PyTree, Spec, Step, Task
from jaxchaos.envs.chaotic.system import get_system
from jaxchaos.envs.wrappers.base import Wrapper
from jaxchaos.plot.legends import add_legend_below
from jaxchaos.plot.style import COLORS, ensure_axes, set_integer_ticks
from jaxchaos.training.contract import unwrap_action
from jaxchaos.training.job import require_unbatched_run
from jaxchaos.training.run import Run
from jaxchaos.training.train import evaluate

_MAX_DEFAULT_STEPS, _MAX_STEPS = 100_000, 1_000_000
_HEIGHT_RATIOS = (2, 1)  # Of the distance axes and the force axes.
_LINEAR_FRACTION = 0.01  # Below about this fraction of the window, the distance axis is linear.
_FORCE_COLORS = COLORS[2:5]  # For two or three control inputs.


def control(
    run: Run,
    *,
    steps: int | None = None,
    greedy: bool = True,
    env: Task | None = None,
    key: Array | None = None,
    ax: Axes | Sequence[Axes] | None = None,
) -> Axes:
    """Plot the distance to the target and the force over one episode, beside no control.

    The episode is the first that `evaluate` or `trace` follows with the same arguments. The
    uncontrolled system has the same initial state and noise, and its line ends if it diverges. The
    task's `window` is shaded. The distance axis is logarithmic, but linear next to 0 if the
    distance becomes negligible. Forces are in the task's units, as commanded.

    Args:
        run: A run on a task that controls a map, a flow or a field, from `train` or from a
            classical controller such as `lqr`.
        steps: The length of the episode, at most 10^6. None means the task's `max_steps`, up to
            100,000.
        greedy: Whether exploration is off. Default: True.
        env: A task to evaluate on. None means `run.env`.
        key: The random key of the episode. None derives one from `run.key`, as `evaluate` does.
        ax: The axes to draw on, whose lower third becomes new axes for the force, or a pair of
            axes for the distance and the force. None creates a figure.

    Returns:
        The axes of the distance.

    Raises:
        TypeError: If the task does not control a map, a flow or a field.
        ValueError: If the agent diverges, or the controlled episode has a fault.

    Examples:
        >>> import matplotlib.pyplot as plt
        >>> import jaxchaos as jc
        >>> ax = jc.plot.control(jc.ogy(jc.LogisticControl()))
        >>> [axes.get_ylabel() for axes in ax.figure.axes]
        ['distance to target', 'force']
        >>> plt.close()
    """
    require_unbatched_run("run", run)
    env = run.env if env is None else env
    is_continuous_time = get_system(env).is_continuous_time
    _check_axes(ax)
    if steps is None:
        steps = min(env.spec.max_steps, _MAX_DEFAULT_STEPS)
    paired_env = _WithBaseline(env, check_integer("steps", steps, 1, _MAX_STEPS))
    record = {"series": _TimeSeries()}
    evaluation = evaluate(run, episodes=1, greedy=greedy, env=paired_env, key=key, record=record)
    if evaluation.diverged:
        raise ValueError(f"{run.agent!r} has diverged: an output or TD error is not finite")
    table = np.asarray(evaluation.records["series"], float)[0, : int(evaluation.steps) + 1]
    time, window, distance, baseline_distance, *forces = table.T

    distance_ax, force_ax = _create_panels(ax)
    handles = _draw_distances(distance_ax, time, distance, baseline_distance, window[0])
    handles += _draw_forces(force_ax, time, forces)
    force_ax.set(xlabel="time" if is_continuous_time else "step", xlim=(0, time[-1]))
    distance_ax.set_xlim(0, time[-1])
    if not is_continuous_time:
        set_integer_ticks(distance_ax.xaxis, force_ax.xaxis)
    add_legend_below(force_ax, handles, [handle.get_label() for handle in handles])
    return distance_ax


def _check_axes(ax: Any) -> None:
    is_pair = np.shape(ax) == (2,) and all(isinstance(axes, Axes) for axes in ax)
    if not (isinstance(ax, Axes | None) or is_pair):
        raise TypeError(f"ax must be an Axes, a pair of them or None, not {ax!r}")


def _create_panels(ax: Any) -> tuple[Axes, Axes]:
    """Return the axes of the distance and of the force."""
    if np.shape(ax):
        return ax[0], ax[1]
    ax = ensure_axes(ax, (6.4, 4.4))
    if (subplot_spec := ax.get_subplotspec()) is not None:
        grid = subplot_spec.subgridspec(2, 1, height_ratios=_HEIGHT_RATIOS, hspace=0.08)
        ax.set_subplotspec(grid[0])
        force_ax = ax.figure.add_subplot(grid[1], sharex=ax)
    else:
        left, bottom, width, height = ax.get_position().bounds
        force_height = height * _HEIGHT_RATIOS[1] / sum(_HEIGHT_RATIOS)
        ax.set_position((left, bottom + force_height, width, height - force_height))
        force_ax = ax.figure.add_axes((left, bottom, width, 0.9 * force_height), sharex=ax)
    ax.tick_params(labelbottom=False)
    ax.figure.align_ylabels([ax, force_ax])
    return ax, force_ax


def _draw_distances(
    ax: Axes, time: np.ndarray, distance: np.ndarray, baseline_distance: np.ndarray, window: float
) -> list[Any]:
    """Draw both distances and the window, and return their legend handles."""
    handles: list[Any] = ax.plot(time, distance, color=COLORS[0], zorder=3, label="controlled")
    handles += ax.plot(time, baseline_distance, color=COLORS[7], linewidth=1, label="no control")
    values = np.concatenate([distance, baseline_distance, [window / 2, window]])
    values = values[np.isfinite(values)]
    linear_limit = 10 ** np.floor(np.log10(_LINEAR_FRACTION * window))
    if values.min() < linear_limit:
        ax.set_yscale("symlog", linthresh=linear_limit, linscale=0.7)
        ax.set_ylim(-0.3 * linear_limit, 1.5 * values.max())
    else:
        ax.set_yscale("log")
        ax.set_ylim(values.min() / 1.5, 1.5 * values.max())
    ax.set_ylabel("distance to target")
    handles.append(ax.axhspan(0, window, color=COLORS[1], alpha=0.13, linewidth=0, label="window"))
    return handles


def _draw_forces(ax: Axes, time: np.ndarray, forces: list[np.ndarray]) -> list[Any]:
    """Draw each control input, and return legend handles if there are a few to distinguish."""
    has_legend = 1 < len(forces) <= len(_FORCE_COLORS)
    lines = [
        ax.plot(
            time,
            np.append(force[1], force[1:]),  # Each force acts during the step that ends at `time`.
            drawstyle="steps-pre",
            color=_FORCE_COLORS[index] if has_legend else COLORS[0],
            linewidth=1 if len(forces) == 1 or has_legend else 0.5,
            label=f"force {index}",
        )[0]
        for index, force in enumerate(forces)
    ]
    ax.set_ylabel("force")
    return lines if has_legend else []


class _PairedState(NamedTuple):
    controlled: PyTree
    uncontrolled: PyTree


@component
class _WithBaseline(Wrapper):
    """Also steps an uncontrolled copy of the state, with the same random samples."""

    env: Task
    max_steps: int

    @property
    def spec(self) -> Spec:
        return dataclasses.replace(self.env.spec, max_steps=self.max_steps)

    def reset(self, draws: Array) -> _PairedState:
        state = self.inner.reset(draws)
        return _PairedState(state, state)

    def step(
        self, state: _PairedState, action: Array, draws: Array
    ) -> tuple[_PairedState, Array, Array]:
        controlled, reward, is_terminal = self.inner.step(state.controlled, action, draws)
        # The discrete actions of a task need not include a zero force.
        task: Any = self.inner if self.spec.box else make_continuous_task(self.inner)
        zero_action = jnp.clip(task.spec.make_zero_action(), task.spec.box.low, task.spec.box.high)
        uncontrolled = task.step(state.uncontrolled, zero_action, draws)[0]
        return _PairedState(controlled, uncontrolled), reward, is_terminal

    def observe(self, state: _PairedState) -> Array:
        return self.inner.observe(state.controlled)

    def faults(self, state: _PairedState) -> dict[str, Array]:
        return self.inner.faults(state.controlled)


@component
class _TimeSeries(Probe):
    """Records a row for each state of one episode of `_WithBaseline`: the time, the window, the
    distances with and without control, and the force of the preceding step."""

    def init(self, step: Step, slots: int) -> Array:
        return jnp.zeros((step.env.spec.max_steps + 1, len(_compute_row(step))))

    def update(self, record: Array, step: Step) -> Array:
        return record.at[step.length].set(_compute_row(step))

    def result(self, record: Array) -> Array:
        return record[None]


def _compute_row(step: Step) -> Array:
    system, state = get_system(step.env), step.next_env_state
    distance, baseline_distance = map(system.compute_state_distance, state)
    has_fault = jnp.array(list(system.faults(state.uncontrolled).values()), bool).any()
    return jnp.hstack(
        [
            step.length * system.dt,
            system.window,
            distance,
            jnp.where(has_fault, jnp.nan, baseline_distance),
            system.get_force(unwrap_action(step.env, step.action)),
        ]
    )
