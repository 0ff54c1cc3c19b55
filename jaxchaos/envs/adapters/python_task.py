"""An adapter for environments with Gymnasium's interface, which run in Python."""

import contextlib
import dataclasses
import functools
import hashlib
import numbers
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from jaxchaos.core.components import component, field
from jaxchaos.core.interfaces import Box, Spec, Task
from jaxchaos.core.optional_imports import import_optional
from jaxchaos.envs.adapters.construction import check_no_imports, translate_constructor_errors
from jaxchaos.envs.adapters.external_task import UNLIMITED_STEPS, ExternalTask
from jaxchaos.envs.adapters.gymnasium_table import has_transition_table
from jaxchaos.envs.finite import DEFAULT_MAX_STEPS
from jaxchaos.envs.wrappers.base import Wrapper

HASHED_ROLLOUT_STEPS = 50


@component
class PythonTask(ExternalTask):
    """An environment with Gymnasium's interface, stepped in Python.

    It works in `train`, `evaluate`, `sweep` and `trace`, directly or inside `Binned` or `Levels`,
    but not under `jax.jit` or `jax.vmap`. A `Discrete` observation becomes a state index, and any
    other is flattened to a vector. The action space must be `Discrete` or a floating-point `Box`.

    Args:
        make: A Gymnasium id, or a function that returns a new environment.
        options: Keyword arguments of `gymnasium.make` or of that function; empty by default.
        max_steps: Time limit of an episode, if it is below the environment's own. None adds no
            limit, except 1,000 steps for a tabular environment that has none.

    Raises:
        ValueError: If the environment cannot be created, or a space is unsupported.
        TypeError: If `make` is an environment instance, or does not return an environment.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.PythonTask("Acrobot-v1").spec
        Spec(actions=3, features=6, max_steps=500)
    """

    make: Callable[..., Any] | str
    options: Mapping[str, Any] = field(default_factory=dict, static=True)
    max_steps: int | None = field(None, at_least=1, at_most=UNLIMITED_STEPS)
    factory: Callable[[], Any] = field(init=False)
    sizes: Spec = field(init=False)

    # This text is a parameter in the jaxpr, so a change to it alters the hashes in stores.
    _host_only_message = (
        "this needs a task written in JAX. A PythonTask works in train, evaluate, sweep and trace, "
        "bare or in Binned or Levels, and outside jit and vmap"
    )

    def _convert_fields(self) -> dict[str, Any]:
        if not isinstance(self.options, Mapping):
            raise TypeError(f"options must be a dict of keyword arguments, not {self.options!r}")
        factory = _create_factory(self.make, self.options)
        library = "Gymnasium" if isinstance(self.make, str) else "PythonTask"
        with translate_constructor_errors(library, self.make, self.options):
            env = factory()
        for name in ("reset", "step", "observation_space", "action_space"):
            if not hasattr(env, name):
                raise TypeError(f"make must return an environment, and {env!r} has no {name}")
        try:
            return {"factory": factory, "sizes": _infer_spec(env, self.max_steps)}
        finally:
            _close_env(env)

    def hash_behavior(self) -> str:
        """Return a hash of a new environment's numeric attributes and of a short seeded rollout.

        A store uses it to detect changes to the environment's code. If the rollout is not
        reproducible, the result is the task's `repr`.
        """
        digest = self._hash_rollout()
        return digest if digest == self._hash_rollout() else repr(self)

    def _hash_rollout(self) -> str:
        values: list[Any] = []
        rng = np.random.default_rng(0)
        with contextlib.suppress(Exception), contextlib.closing(Simulator(self, 0)) as simulator:
            values += [*simulator.get_numeric_attributes(), simulator.reset()]
            for _ in range(HASHED_ROLLOUT_STEPS):
                *outcome, terminated, truncated = simulator.step(
                    np.clip(rng.normal(size=len(box)), box.low, box.high)
                    if (box := self.spec.box)
                    else rng.integers(self.spec.choices)
                )
                values += [*outcome, simulator.reset() if terminated or truncated else 0]
        text = " ".join(f"{float(x):.5g}" for value in values for x in np.ravel(value))
        return hashlib.sha256(text.encode()).hexdigest()[:16]


class Simulator:
    """An instance of a `PythonTask`'s environment, with actions and observations converted.

    Only the first reset is seeded, as Gymnasium recommends.
    """

    def __init__(self, task: PythonTask, seed: int) -> None:
        self._env = task.factory()
        self._spec = task.spec
        self._reset_options = {"seed": seed}
        self._observation_space = self._env.observation_space
        self._action_space = self._env.action_space
        self._spaces = import_optional("gymnasium", extra="gymnasium").spaces

    def get_numeric_attributes(self) -> list[Any]:
        attributes = getattr(getattr(self._env, "unwrapped", self._env), "__dict__", {})
        return [x for x in attributes.values() if isinstance(x, numbers.Real)]

    def reset(self) -> Any:
        """Start an episode, and return its first observation."""
        options, self._reset_options = self._reset_options, {}
        observation, _ = _check_result("reset", self._env.reset(**options), "observation", "info")
        return self._convert_observation(observation)

    def step(self, action: Any) -> tuple[Any, ...]:
        """Return the observation, the reward, and the terminated and truncated flags."""
        space = self._action_space
        if self._spec.box:
            action = np.reshape(action, space.shape).astype(space.dtype)
            action = np.clip(action, space.low, space.high)
        else:
            action = int(action + space.start)
        names = "observation", "reward", "terminated", "truncated", "info"
        observation, *outcome, _ = _check_result("step", self._env.step(action), *names)
        return self._convert_observation(observation), *outcome

    def close(self) -> None:
        _close_env(self._env)

    def _convert_observation(self, observation: Any) -> Any:
        if self._spec.states:
            return observation - self._observation_space.start
        _check_observation(self._spaces, self._observation_space, observation)
        return self._spaces.flatten(self._observation_space, observation)


def find_python_task(env: Task) -> PythonTask | None:
    """Return the `PythonTask` that `env` is or wraps, unless `reset` or `step` is overridden."""
    while _has_dynamics_of(env, Wrapper) and isinstance(vars(env).get("env"), Task):
        env = cast(Wrapper, env).inner
    return env if isinstance(env, PythonTask) and _has_dynamics_of(env, ExternalTask) else None


def _has_dynamics_of(env: Task, base: Any) -> bool:
    return type(env).step is base.step and type(env).reset is base.reset


def _create_factory(make: Any, options: Mapping[str, Any]) -> Callable[[], Any]:
    """Return a factory that also works in a worker process, where the id may be unregistered."""
    if callable(make):
        return functools.partial(make, **options)
    if not isinstance(make, str):
        raise TypeError(
            f"PythonTask takes an id, or a function that makes an environment, not {make!r}: "
            "each run needs its own instance"
        )
    check_no_imports(make, options)
    gymnasium = import_optional("gymnasium", extra="gymnasium")
    env_spec = gymnasium.registry.get(make, make)  # `gymnasium.make` resolves or rejects other ids.
    entry_point = getattr(env_spec, "entry_point", None)
    if isinstance(entry_point, str) and entry_point.startswith("__main__:"):
        creator = gymnasium.envs.registration.load_env_creator(entry_point)
        env_spec = dataclasses.replace(env_spec, entry_point=creator)
    return functools.partial(gymnasium.make, env_spec, **options)


def _infer_spec(env: Any, max_steps: int | None) -> Spec:
    spaces = import_optional("gymnasium", extra="gymnasium").spaces
    action_space, observation_space = env.action_space, env.observation_space
    if isinstance(action_space, spaces.Box) and action_space.dtype.kind == "f":
        actions: int | Box = Box(action_space.low.ravel(), action_space.high.ravel())
    elif isinstance(action_space, spaces.Discrete):
        actions = int(action_space.n)
    else:
        raise ValueError(
            f"the action space must be Discrete or a Box of real numbers, not {action_space}"
        )
    env_limit = getattr(getattr(env, "spec", None), "max_episode_steps", None)
    if not (time_limit := min(filter(None, (max_steps, env_limit)), default=0)):
        # A tabular environment never truncates an episode by itself, unlike some simulators.
        time_limit = DEFAULT_MAX_STEPS if has_transition_table(env) else UNLIMITED_STEPS
    if isinstance(observation_space, spaces.Discrete):
        return Spec(actions, states=int(observation_space.n), max_steps=time_limit)
    if not observation_space.is_np_flattenable:
        raise ValueError(
            f"the observation space {observation_space} has no fixed size, so it cannot be "
            "flattened to a vector"
        )
    return Spec(actions, features=spaces.flatdim(observation_space), max_steps=time_limit)


def _check_result(method: str, result: Any, *names: str) -> tuple[Any, ...]:
    """Return the `result` of `method`, which must be a tuple with one element per name."""
    if not isinstance(result, tuple) or len(result) != len(names):
        raise ValueError(f"as in Gymnasium, {method} must return ({', '.join(names)})")
    return result


def _check_observation(spaces: Any, space: Any, value: Any, name: str = "observation") -> None:
    """Raise `ValueError` if `gymnasium.spaces.flatten(space, value)` would alter the value.

    `flatten` casts to the space's dtype, which truncates fractions and wraps on overflow, and it
    one-hot encodes discrete values without a range check. The bounds of a `Box` are not enforced.

    Args:
        spaces: The module `gymnasium.spaces`.
        name: The path to `value` in a nested observation, for the error message.
    """
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        if space.dtype.kind != "f" and not _is_representable(value, space.dtype):
            raise ValueError(
                f"{name} {value!r} cannot be represented in {space.dtype}, the dtype of {space}: "
                "declare it in observation_space as a Box with a floating-point dtype"
            )
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        array = np.asarray(value)
        is_integer = array.dtype.kind in "iub" and array.shape == np.shape(sizes)
        if not is_integer or ((array < space.start) | (array >= space.start + sizes)).any():
            raise ValueError(f"{name} {value!r} is not an integer element of {space}")
    elif isinstance(space, spaces.Dict):
        for key, subspace in space.spaces.items():
            if not isinstance(value, Mapping) or key not in value:
                raise ValueError(f"{name} must be a dict with the key {key!r}, not {value!r}")
            _check_observation(spaces, subspace, value[key], f"{name}[{key!r}]")
    elif isinstance(space, spaces.Tuple):
        if not hasattr(value, "__len__") or len(value) != len(space):
            raise ValueError(f"{name} must be a tuple of length {len(space)}, not {value!r}")
        for index, subspace in enumerate(space.spaces):
            _check_observation(spaces, subspace, value[index], f"{name}[{index}]")
    elif isinstance(space, spaces.OneOf):
        index, sample = value
        _check_observation(spaces, spaces.Discrete(len(space)), index, f"{name}[0]")
        _check_observation(spaces, space.spaces[index], sample, f"{name}[1]")


def _is_representable(value: Any, dtype: np.dtype) -> bool:
    array = np.asarray(value)
    if array.dtype == dtype:
        return True
    with np.errstate(invalid="ignore"):
        return array.dtype.kind in "fiub" and np.array_equal(array.astype(dtype), array)


def _close_env(env: Any) -> None:
    getattr(env, "close", lambda: None)()
