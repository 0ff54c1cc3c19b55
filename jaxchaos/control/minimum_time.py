"""Minimum-time control of a map, by breadth-first search on a grid."""

import jax
import numpy as np

from jaxchaos.backend.tracing import Program, call_compiled
from jaxchaos.core.interfaces import Task
from jaxchaos.envs.chaotic.map_control import MapControl
from jaxchaos.envs.chaotic.system import get_system
from jaxchaos.envs.finite import compute_shortest_paths

_CELL_COUNT = 1_000_000


def least_control_time(env: Task) -> float:
    """Compute the minimum mean time to the target, a lower bound on `control_time`.

    This is the mean over the box `start` for the optimal controller that observes the exact state
    and uses the task's controls (41 evenly spaced ones, for a `Box`). It comes from a breadth-first
    search over a million grid cells: accurate in one dimension, and an estimate in two.

    Args:
        env: A task that controls a map of one or two dimensions.

    Returns:
        The mean number of steps, where each start counts at most the timeout of 200.

    Raises:
        TypeError: If `env` does not control a map.
        ValueError: If the map has more than two dimensions, or the task has a fault.

    Examples:
        >>> import jaxchaos as jc
        >>> round(jc.least_control_time(jc.LogisticControl()), 2)
        3.91
    """
    task = get_system(env, MapControl).prepare()
    task.target()  # Raises if the task has a fault.
    if (size := len(task.bounds)) > 2:
        raise ValueError(f"least_control_time handles maps of one or two dimensions, not {size}")
    shape = [round(_CELL_COUNT ** (1 / size))] * size
    low, high = np.array(task.bounds).T
    centers = low + (np.indices(shape).reshape(size, -1).T + 0.5) / shape * (high - low)
    step_batch = Program(
        lambda task, x, u: jax.vmap(task.dynamics.step, (0, None))(x, u), task, centers, 0.0
    )
    sources, destinations = [], []
    for control in task.control_values:
        next_states = np.asarray(step_batch(task, centers, float(control)))
        cells = np.floor((next_states - low) / (high - low) * shape)
        is_inside = ((cells >= 0) & (cells < shape)).all(axis=1)
        sources.append(np.flatnonzero(is_inside))
        destinations.append(np.ravel_multi_index(tuple(cells[is_inside].astype(int).T), shape))
    goals = np.flatnonzero(
        call_compiled(lambda task, x: jax.vmap(task.on_target)(x), task, centers)
    )
    step_counts = compute_shortest_paths(
        len(centers), np.concatenate(sources), np.concatenate(destinations), goals
    )
    start_low, start_high = np.array(task.start).T
    half_width = (high - low) / shape / 2
    is_start = (centers >= start_low - half_width) & (centers <= start_high + half_width)
    return float(np.minimum(step_counts[is_start.all(axis=1)], task.timeout_steps).mean())
