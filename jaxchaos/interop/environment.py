"""The Gymnasium environment that `to_gymnasium` returns."""

import collections
import copy
import math
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from jaxchaos.backend.host import get_host_device, has_inherited_runtime
from jaxchaos.core.interfaces import Task
from jaxchaos.interop.programs import MAX_COUNT, Outcome, TaskPrograms, get_task_version

# Gymnasium's checker warns about infinite bounds, and `Box.sample` overflows with float64's.
_OBSERVATION_BOUND = float(np.finfo(np.float32).max)
_MAX_RENDERED_STEPS = 500


class TaskEnv(gymnasium.Env):
    """A task with Gymnasium's interface. The first `reset` compiles it.

    Attributes:
        task: The task.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, task: Task, render_mode: str | None = None) -> None:
        self.task, self.render_mode = task, render_mode
        self.metadata = copy.deepcopy(self.metadata)  # Vector environments modify it.
        self._task_spec = spec = jax.device_get(task.spec)
        self._is_x64, dtype = jax.enable_x64.value, jnp.result_type(float)
        self._action_size = len(spec.box or ())
        self.action_space = (
            spaces.Box(spec.box.low.astype(dtype), spec.box.high.astype(dtype), dtype=dtype.type)
            if spec.box
            else spaces.Discrete(spec.actions)
        )
        self.observation_space = (
            spaces.Discrete(spec.states)
            if spec.states
            else spaces.Box(-_OBSERVATION_BOUND, _OBSERVATION_BOUND, (spec.features,), dtype.type)
        )
        self._state: Any = None  # None until a reset succeeds.
        self._is_terminated = False
        self._step_count = self._episode_count = self._episode_length = 0
        self._episode_return, self._episode_seed = 0.0, [0, 0]
        self._history = collections.deque[dict[str, Any]](maxlen=_MAX_RENDERED_STEPS)
        self._programs: Any = None
        self._device: Any = None
        self._renderer: Any = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start an episode. A `seed` restarts the random stream and the task's clock."""
        if options:
            raise ValueError(f"options must be None or empty, as a task has none, not {options!r}")
        super().reset(seed=seed)
        if seed is not None:
            self._step_count = self._episode_count = 0
        elif self._episode_length:  # An outer wrapper may have ended the episode.
            self._episode_count += 1
        self._state, self._episode_length, self._episode_return = None, 0, 0.0
        self._history.clear()
        self._episode_seed = self.np_random.integers(MAX_COUNT, size=2).tolist()
        counts = self._step_count, self._episode_count, 0, *self._episode_seed
        outcome = self._call_program(TaskPrograms.reset, counts)
        self._store_outcome(outcome)
        return outcome.observation, outcome.signals

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Apply `action`. An invalid action raises `ValueError`, and changes nothing."""
        if self._state is None:
            raise ResetNeeded("no episode is in progress: call reset() before step()")
        if self._is_terminated:
            raise ResetNeeded("the episode has terminated: call reset() before step()")
        if self._action_size:
            action = _check_continuous_action(action, self._action_size)
        else:
            action = [_check_discrete_action(action, self._task_spec.actions)]
        call_index = self._episode_length + 1
        counts = self._step_count, self._episode_count, call_index, *self._episode_seed
        outcome = self._call_program(TaskPrograms.step, self._state, action, counts)
        self._step_count += 1
        self._episode_length += 1
        self._episode_return += outcome.reward
        self._store_outcome(outcome)
        is_truncated = self._episode_length >= self._task_spec.max_steps and not outcome.is_terminal
        return (
            outcome.observation,
            outcome.reward,
            outcome.is_terminal,
            is_truncated,
            outcome.signals,
        )

    def render(self) -> Any:
        """Return an RGB image of the current episode, or None if `render_mode` is None."""
        if self.render_mode is None:
            gymnasium.logger.warn('render() needs an environment with render_mode="rgb_array"')
            return None
        if not self._history:
            raise ResetNeeded("no episode is in progress: call reset() before render()")
        return self._call_program(self._render_frame)

    def close(self) -> None:
        """Release the figure that `render` draws on."""
        self._renderer = None

    def __getstate__(self) -> dict[str, Any]:
        """Omit the programs, the device and the figure, which a copy recreates when needed."""
        transient = {"_programs": None, "_device": None, "_renderer": None}
        return vars(self) | transient | {"_state": jax.device_get(self._state)}

    def _call_program(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(programs, *args)`, on this environment's device and in its precision."""
        if has_inherited_runtime():
            raise RuntimeError(
                "JAX cannot run in a forked process: create the vector environment with "
                'context="spawn", as in make_vec(..., vector_kwargs={"context": "spawn"})'
            )
        if self._programs is None:
            self._device = get_host_device()
        if self._device is None and jax.enable_x64.value == self._is_x64:
            return function(self._get_programs(), *args)  # The contexts would slow down a step.
        with jax.default_device(self._device), jax.enable_x64(self._is_x64):
            return function(self._get_programs(), *args)

    def _get_programs(self) -> TaskPrograms:
        if self._programs is None:
            self._programs = TaskPrograms(self.task)
        return self._programs

    def _store_outcome(self, outcome: Outcome) -> None:
        self._state, self._is_terminated = outcome.state, outcome.is_terminal
        if self.render_mode:
            values = outcome.signals | {"observation": outcome.observation}
            self._history.append({name: np.array(value) for name, value in values.items()})

    def _render_frame(self, programs: TaskPrograms) -> np.ndarray:
        from jaxchaos.plot.frames import FrameRenderer  # Importing matplotlib takes a second.

        self._renderer = self._renderer or FrameRenderer()
        task = get_task_version(programs.prepared_task, self._step_count, self._episode_count)
        caption = (
            f"episode {self._episode_count}, step {self._episode_length}, "
            f"return {self._episode_return:.4g}"
        )
        return self._renderer.render_frame(task, self._history, self._episode_length, caption)


def _check_continuous_action(action: Any, size: int) -> list[float]:
    """Return `action` as a list, or raise `ValueError`. Its values may be out of bounds."""
    array = _convert_to_array(action)
    if array.shape != (size,) or array.dtype.kind not in "fiub":
        raise ValueError(f"action must be an array of numbers of shape ({size},), not {action!r}")
    if any(map(math.isnan, values := array.tolist())):
        raise ValueError(f"action must not contain NaN, but is {action!r}")
    return values


def _check_discrete_action(action: Any, action_count: Any) -> int:
    array = _convert_to_array(action)
    if array.shape or array.dtype.kind not in "iub" or not 0 <= int(array) < action_count:
        raise ValueError(f"action must be an integer from 0 to {action_count - 1}, not {action!r}")
    return int(array)


def _convert_to_array(action: Any) -> np.ndarray:
    try:
        return np.asarray(action)
    except ValueError:  # A ragged sequence.
        return np.asarray(None)
