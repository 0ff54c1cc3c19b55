"""An adapter for gymnax environments."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxchaos.core.components import component, field, suggest_name
from jaxchaos.core.interfaces import Box, PyTree, Spec, Task
from jaxchaos.core.optional_imports import import_optional
from jaxchaos.envs.adapters.construction import translate_constructor_errors


@component
class GymnaxTask(Task):
    """A gymnax environment as a task. Create one with `GymnaxTask.make`.

    A discrete observation becomes a state index, and any other a flat vector. It needs
    `pip install "gymnax>=1.1"`.

    Args:
        name: The environment's id in gymnax.
        options: Keyword arguments of `gymnax.make`, as sorted (name, value) pairs.
        params: The environment's `EnvParams`, with `max_steps_in_episode` set to None. A sweep's
            grid addresses them by path, as in "params.gravity".
        max_steps: Time limit of an episode.

    Examples:
        >>> import jaxchaos as jc
        >>> env = jc.GymnaxTask.make("CartPole-v1", max_steps_in_episode=200)  # doctest: +SKIP
        >>> env.spec.max_steps  # doctest: +SKIP
        200
    """

    name: str
    options: tuple[tuple[str, Any], ...]
    params: PyTree
    max_steps: int = field(at_least=1, at_most=10**9)

    @classmethod
    def make(cls, name: str, options: dict[str, Any] | None = None, **params: Any) -> "GymnaxTask":
        """Create a task from `gymnax.make(name, **options)`.

        Args:
            name: The environment's id in gymnax.
            options: Keyword arguments of `gymnax.make`. None passes none.
            **params: Replacements for the environment's default `EnvParams`.

        Returns:
            The task.

        Raises:
            ValueError: If `name` or a parameter is unknown, or gymnax rejects `options`.
        """
        options = {k: tuple(x) if isinstance(x, list) else x for k, x in (options or {}).items()}
        option_pairs = tuple(sorted(options.items()))  # Hashable, as a static field must be.
        _, default_params = _create_env(name, option_pairs)
        valid_names = [f.name for f in dataclasses.fields(default_params)]
        for key in params.keys() - set(valid_names):
            raise ValueError(f"{name} has no parameter {key!r}: {suggest_name(key, valid_names)}")
        env_params = default_params.replace(**params)
        max_steps = env_params.max_steps_in_episode
        return cls(name, option_pairs, env_params.replace(max_steps_in_episode=None), max_steps)

    def validate(self) -> None:
        """Raise `ValueError` if the time limit is set in `params` instead of `max_steps`."""
        if self.params.max_steps_in_episode is not None:
            raise ValueError("set a gymnax task's max_steps, not params.max_steps_in_episode")

    @property
    def spec(self) -> Spec:
        env, default_params = _create_env(self.name, self.options)
        if hasattr(space := env.action_space(default_params), "n"):
            actions: int | Box = int(space.n)
        else:
            with jax.ensure_compile_time_eval():
                space = env.action_space(self.params)
                actions = Box(
                    *(jnp.broadcast_to(x, space.shape).ravel() for x in (space.low, space.high))
                )
        observation = jax.eval_shape(lambda: env.reset(jax.random.key(0), default_params)[0])
        size = sum(math.prod(x.shape) for x in jax.tree.leaves(observation))
        return Spec(
            actions,
            states=self._state_count,
            features=None if self._state_count else size,
            max_steps=self.max_steps,
            reset_draws=2,
            step_draws=2,
        )

    @property
    def _env(self) -> Any:
        return _create_env(self.name, self.options)[0]

    @property
    def _state_count(self) -> int | None:
        """The size of a discrete observation space, or None for any other."""
        env, default_params = _create_env(self.name, self.options)
        return getattr(env.observation_space(default_params), "n", None)

    @property
    def _params_with_time_limit(self) -> PyTree:
        return self.params.replace(max_steps_in_episode=self.max_steps)

    def reset(self, draws: Array) -> PyTree:
        return self._env.reset(_convert_to_key(draws), self._params_with_time_limit)

    def step(self, state: PyTree, action: Array, draws: Array) -> tuple[PyTree, Array, Array]:
        if action.ndim:
            action = action.reshape(self._env.action_space(self.params).shape)
        _, env_state, reward, terminated, _, info = self._env.step(
            _convert_to_key(draws), state[1], action, self._params_with_time_limit
        )
        # gymnax resets automatically, so only `info` has the last observation of an episode.
        next_state = info["final_observation"], env_state
        return next_state, jnp.reshape(reward, ()), jnp.reshape(terminated, ())

    def observe(self, state: PyTree) -> Array:
        if self._state_count:
            return jnp.reshape(state[0], ()).astype(jnp.int32)
        return jnp.concatenate([jnp.ravel(x).astype(float) for x in jax.tree.leaves(state[0])])

    def __repr__(self) -> str:
        return f"GymnaxTask({self.name!r})"


@functools.cache
def _create_env(name: str, options: tuple[tuple[str, Any], ...]) -> tuple[Any, Any]:
    """Return the gymnax environment and its default parameters."""
    gymnax = import_optional("gymnax", extra="gymnax")
    if name not in gymnax.registered_envs:
        raise ValueError(f"gymnax has no {name!r}: {suggest_name(name, gymnax.registered_envs)}")
    with jax.ensure_compile_time_eval(), translate_constructor_errors("gymnax", name, options):
        return gymnax.make(name, **dict(options))


def _convert_to_key(draws: Array) -> Array:
    """Build a PRNG key from two uniform samples."""
    return jax.random.wrap_key_data((draws * 2**24).astype(jnp.uint32), impl="threefry2x32")
