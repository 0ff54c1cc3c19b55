"""`to_gymnasium`, which imports the optional dependency only when it is called."""

from typing import TYPE_CHECKING, Any

import jaxchaos
from jaxchaos.core.components import suggest_name
from jaxchaos.core.gymnasium_ids import TASK_NAMES
from jaxchaos.core.interfaces import Task
from jaxchaos.core.optional_imports import import_optional
from jaxchaos.envs.adapters.external_task import ExternalTask
from jaxchaos.envs.wrappers.base import unwrap_task
from jaxchaos.training.contract import check_task

if TYPE_CHECKING:
    import gymnasium

# From a render mode to the Gymnasium wrapper that builds it on "rgb_array".
_RENDER_WRAPPERS = {"human": "HumanRendering", "rgb_array_list": "RenderCollection"}


def to_gymnasium(env: Task, *, render_mode: str | None = None) -> "gymnasium.Env":
    """Convert a task written in JAX to an environment with Gymnasium's interface.

    Each `reset` or `step` is one compiled call on the CPU, with NumPy inputs and outputs. A
    continuous action is clipped to its bounds. An episode is truncated after `spec.max_steps`
    steps, and `info` holds the task's `signals`. A fault (runtime error) of the task raises
    `ValueError`. `reset(seed=...)` also restarts the schedule of a non-stationary task.

    It needs `pip install gymnasium`.

    Args:
        env: The task.
        render_mode: "rgb_array" makes `render()` return an image, of shape `(400, 480, 3)`.
            "rgb_array_list" collects the images, and "human" shows them in a window, which needs
            pygame. None disables rendering.

    Returns:
        A `gymnasium.Env`. Each of its spaces is `Discrete` or a `Box`, in the task's units.

    Raises:
        TypeError: If `env` is not a task, or is simulated outside JAX, as a `PythonTask` is.
        ValueError: If `render_mode` is unknown.

    Examples:
        >>> import jaxchaos as jc
        >>> gym_env = jc.to_gymnasium(jc.CartPole())
        >>> observation, info = gym_env.reset(seed=0)
        >>> observation, reward, terminated, truncated, info = gym_env.step(1)
        >>> observation.shape, reward, terminated, truncated
        ((4,), 0.0, False, False)
    """
    check_task(env)
    _require_jax_task(env)
    if render_mode not in (modes := (None, "rgb_array", *_RENDER_WRAPPERS)):
        raise ValueError(f"render_mode must be one of {modes}, not {render_mode!r}")
    gymnasium = import_optional("gymnasium", extra="gymnasium")
    from jaxchaos.interop.environment import TaskEnv

    gym_env = TaskEnv(env, render_mode and "rgb_array")
    gym_env.spec = gymnasium.envs.registration.EnvSpec(
        f"jaxchaos/{type(env).__name__}",
        entry_point="jaxchaos:to_gymnasium",
        order_enforce=False,
        disable_env_checker=True,
        kwargs={"env": env, "render_mode": gym_env.render_mode},
    )
    if render_mode in _RENDER_WRAPPERS:
        return getattr(gymnasium.wrappers, _RENDER_WRAPPERS[render_mode])(gym_env)
    return gym_env


def make_registered_env(
    task_name: str, render_mode: str | None = None, **fields: Any
) -> "gymnasium.Env":
    """Create the built-in task `task_name` with `fields`, as the entry point of its id."""
    if task_name not in TASK_NAMES.values():  # It can come from a file, as a PythonTask's option.
        hint = suggest_name(task_name, TASK_NAMES.values())
        raise ValueError(f"task_name={task_name!r} is not a registered task: {hint}")
    return to_gymnasium(getattr(jaxchaos, task_name)(**fields), render_mode=render_mode)


def _require_jax_task(env: Task) -> None:
    inner = unwrap_task(env)
    if isinstance(inner, ExternalTask):
        raise TypeError(
            f"env must be a task written in JAX, but {env!r} is simulated outside JAX: use its "
            "simulator directly"
        )
