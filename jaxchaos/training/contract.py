"""Calls from the loop to an agent or task, with their results validated at trace time."""

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxchaos.backend.tracing import InterfaceError, translate_tracer_errors
from jaxchaos.core.components import format_path, require_component
from jaxchaos.core.interfaces import CONTINUOUS_ACTIONS_HINT, Agent, PyTree, Spec, Task, TimeStep
from jaxchaos.envs.wrappers.base import Wrapper


def check_pair(agent: Agent, env: Task) -> None:
    """Raise unless `agent` is an `Agent`, `env` is a `Task`, and the agent supports its spec."""
    require_component("agent", agent, Agent)
    agent.check(check_task(env))


def check_task(env: Task) -> Spec:
    """Return `env.spec`. Raise unless `env` is a `Task` and that is a `Spec`."""
    require_component("env", env, Task)
    if not isinstance(spec := env.spec, Spec):
        raise InterfaceError(f"{type(env).__name__}.spec must be a property that returns a Spec")
    return spec


def unwrap_action(env: Task, action: Array) -> Array:
    """Convert an action of `env` to the action of the innermost task that it wraps."""
    while isinstance(env, Wrapper):
        action, env = env.inner_action(action), env.inner
    return action


def call_method(owner: Any, method: str, spec: Spec, *args: Any) -> Any:
    """Return `owner.method(*args)`. Convert errors with a known cause to `InterfaceError`."""
    name = f"{type(owner).__name__}.{method}"
    try:
        with translate_tracer_errors(name):
            return getattr(owner, method)(*args)
    except (dataclasses.FrozenInstanceError, TypeError, IndexError) as error:
        if not isinstance(error, InterfaceError) and (cause := _infer_cause(error, spec)):
            raise InterfaceError(f"{name} {cause}") from error
        raise


def step_env(env: Task, state: PyTree, action: Array, draws: Array) -> tuple[PyTree, Array, Array]:
    """Return the validated result of `env.step`."""
    next_state, reward, is_terminal = _call_step(
        env, env.spec, state, (state, action, draws), "state, reward, terminal"
    )
    _require_array(env, "step", "a scalar as reward", reward)
    _require_array(env, "step", "a scalar boolean as terminal", is_terminal)
    return next_state, jnp.asarray(reward, float), jnp.bool(is_terminal)


def observe(env: Task, state: PyTree) -> Array:
    """Return the validated result of `env.observe`."""
    spec = env.spec
    observation = call_method(env, "observe", spec, state)
    if spec.states:
        _require_array(env, "observe", "a scalar integer state", observation, is_integer=True)
        return jnp.int32(observation)
    _require_array(
        env, "observe", f"a vector of {spec.features} features", observation, (spec.inputs,)
    )
    return jnp.asarray(observation, float)


def step_agent(
    agent: Agent, spec: Spec, weights: PyTree, state: PyTree, timestep: TimeStep, draws: Array
) -> tuple[PyTree, Array, Array]:
    """Return the validated result of `agent.step`, with a continuous action clipped to its box."""
    next_state, action, is_finite = _call_step(
        agent, spec, state, (weights, state, timestep, draws), "state, action, ok"
    )
    _require_array(agent, "step", "a scalar boolean as ok", is_finite)
    if (box := spec.box) is None:
        _require_array(agent, "step", "a scalar integer as action", action, is_integer=True)
        return next_state, jnp.int32(action), is_finite
    expected = f"a vector of {len(box)} elements as action, since {CONTINUOUS_ACTIONS_HINT}"
    _require_array(agent, "step", expected, action, shape=(len(box),))
    action = jnp.clip(jnp.asarray(action, float), box.low, box.high)
    return next_state, action, jnp.isfinite(action).all() & jnp.bool(is_finite)


def require_same_layout(
    owner: Any, method: str, old: PyTree, new: PyTree, attributes: tuple = ("shape", "dtype")
) -> None:
    """Raise unless the states `old` and `new` have equal structure and leaf `attributes`."""
    prefix = f"{type(owner).__name__}.{method} changed the"
    old_structure: Any = jax.tree.structure(old)
    if old_structure != (new_structure := jax.tree.structure(new)):
        raise InterfaceError(f"{prefix} structure of state from {old_structure} to {new_structure}")
    for (path, old_leaf), new_leaf in zip(
        jax.tree.leaves_with_path(old), jax.tree.leaves(new), strict=True
    ):
        leaves = [x if hasattr(x, "dtype") else jax.typeof(x) for x in (old_leaf, new_leaf)]
        for attribute in attributes:
            before, after = (getattr(leaf, attribute) for leaf in leaves)
            if before != after:
                raise InterfaceError(
                    f"{prefix} {attribute} of {format_state_path(path)} from {before} to {after}"
                )


def format_state_path(path: Any) -> str:
    return f"state.{format_path(path)}".rstrip(".")


def _call_step(owner: Any, spec: Spec, state: PyTree, args: tuple, result_names: str) -> Any:
    """Return `owner.step(*args)`: three values, of which the first has the shapes of `state`."""
    result = call_method(owner, "step", spec, *args)
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise InterfaceError(f"{type(owner).__name__}.step must return a tuple ({result_names})")
    require_same_layout(owner, "step", state, result[0], attributes=("shape",))
    return result


def _require_array(
    owner: Any, method: str, expected: str, value: Any, shape: tuple = (), is_integer: bool = False
) -> None:
    try:
        array = jnp.asarray(value)
        chex.assert_shape(array, shape)
        if is_integer and array.dtype not in (bool, "uint8", "uint16", "uint32", "uint64"):
            chex.assert_type(array, int)
    except (AssertionError, TypeError, ValueError):
        actual = jax.tree.map(
            lambda leaf: jax.typeof(leaf).str_short() if isinstance(leaf, Array) else leaf, value
        )
        raise InterfaceError(
            f"{type(owner).__name__}.{method} must return {expected}; it returned {actual}"
        ) from None


def _infer_cause(error: Exception, spec: Spec) -> str | None:
    if isinstance(error, dataclasses.FrozenInstanceError) or "immutable" in str(error):
        return "is impure: it assigns in place. Return new values"
    if isinstance(error, IndexError):
        return (
            f"indexes an array out of bounds ({error}). If the array is draws, increase its size: "
            "in the agent's method draws(spec), or in the task's Spec.reset_draws or step_draws"
        )
    if spec.box and "Box" in str(error):
        return f"appears to require discrete actions, but {CONTINUOUS_ACTIONS_HINT}"
    if "None" in str(error) and ("shape" in str(error).lower() or "integer" in str(error)):
        return (
            "appears to require spec.features, but the task's observation is an integer"
            if spec.states
            else "appears to require spec.states, but the task's observation is a vector: wrap "
            "the task in Binned"
        )
    return None
