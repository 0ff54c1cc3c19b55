"""Lookup and replacement of the fields of an agent or environment, by dotted path."""

import collections
import dataclasses
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from jaxchaos.core.components import format_path, suggest_name
from jaxchaos.core.components.serialization import serialize
from jaxchaos.core.interfaces import Agent, Task

FieldPath = tuple[str, ...]


class AgentEnvPair(NamedTuple):
    """The root of every `FieldPath`."""

    agent: Any
    env: Any


def format_leaf_path(path: Any) -> str:
    """Return a pytree leaf's dotted path, which is the same in every version of a `Changing`."""
    return format_path([key for key in path if not isinstance(key, jax.tree_util.SequenceKey)])


def replace_fields(node: Any, updates: Mapping[FieldPath, Any]) -> Any:
    """Return a validated copy of `node` with the values in `updates`.

    All fields of one component are replaced in one call, since they may constrain each other.
    """
    node = updates.get((), node)
    updates = {path: value for path, value in updates.items() if path}
    if not updates:
        return node
    if type(node) is tuple:  # The versions of a non-stationary environment.
        for path in updates:
            first, *others = (serialize(_get_field(version, path)) for version in node)
            if any(other != first for other in others):
                raise ValueError(f"env changes {path[-1]!r} on a schedule: a sweep cannot set it")
        return tuple(replace_fields(version, updates) for version in node)

    by_field = collections.defaultdict[str, dict[FieldPath, Any]](dict)
    for path, value in updates.items():
        by_field[path[0]][path[1:]] = value
    if isinstance(node, Mapping):
        return {**node, **{name: replace_fields(node.get(name), x) for name, x in by_field.items()}}
    for name in by_field.keys() - (field_names := _get_field_names(node)):
        hint = f": {suggest_name(name, field_names)}" if field_names else ""
        raise ValueError(f"{node!r} has no field {name!r}{hint}")
    return dataclasses.replace(
        node, **{name: replace_fields(getattr(node, name), x) for name, x in by_field.items()}
    )


def resolve_path(key: str, agents: list[Agent], env: Task) -> FieldPath:
    """Return the path of the field that a key of `grid` or `points` names."""
    if not isinstance(key, str):
        raise TypeError(f"the keys of grid and points must be field names, not {key!r}")
    if key == "agent":
        raise ValueError("to compare agents, pass a dict of them as the first argument")
    path = tuple(key.split("."))
    if path[0] == "env":
        return ("env", *(_find_env_path(env, path[1:]) or path[1:]))
    if path[0] == "agent":
        return path

    has_field = [path[0] in _get_field_names(agent) for agent in agents]
    env_path = _find_env_path(env, path)
    if env_path and all(has_field):
        raise ValueError(f"agent and env both have {key!r}: write 'agent.{key}' or 'env.{key}'")
    if env_path or any(has_field):
        return ("env", *env_path) if env_path else ("agent", *path)

    components = [*agents, env]
    if any(isinstance(getattr(type(x), key, None), numbers.Number) for x in components):
        raise ValueError(f"{key!r} needs an annotation to be a field, as in `{key}: float`")
    names = [name for component in components for name in _list_dotted_names(component)]
    suffix_matches = [name for name in names if name.endswith(f".{key}")]
    raise ValueError(
        f"{key!r} is a field of neither {' nor '.join(map(repr, components))}: "
        + (f"did you mean {suffix_matches[0]!r}?" if suffix_matches else suggest_name(key, names))
    )


def _get_field(node: Any, path: FieldPath) -> Any:
    if path and type(node) is tuple:
        return [_get_field(version, path) for version in node]
    return _get_field(getattr(node, path[0], None), path[1:]) if path else node


def _get_field_names(node: Any) -> list[str]:
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    return [field.name for field in fields if field.init]


def _get_inner_env(value: Any) -> Task | None:
    """Return `value` if it is an environment, or the first of a tuple of environments."""
    first = value[0] if type(value) is tuple and value else value
    return first if isinstance(first, Task) else None


def _find_env_path(env: Task, path: FieldPath) -> FieldPath | None:
    """Return the full path to a field of `env`, or else of an environment that `env` wraps."""
    if not path or path[0] in _get_field_names(env):
        return path
    for name in _get_field_names(env):
        inner_env = _get_inner_env(getattr(env, name))
        if inner_env and (inner_path := _find_env_path(inner_env, path)):
            return (name, *inner_path)
    return None


def _list_dotted_names(node: Any, prefix: str = "") -> Iterator[str]:
    """Yield the key of every nested field. The fields of a wrapped environment get no prefix."""
    for name in _get_field_names(node):
        yield prefix + name
        inner_env = _get_inner_env(value := getattr(node, name))
        yield from _list_dotted_names(
            inner_env or value, prefix if inner_env else f"{prefix}{name}."
        )
