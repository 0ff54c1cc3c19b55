"""Construction of agents, tasks and other components from the tables of an experiment file.

`key_path` is a value's dotted path in the file, for error messages. `directory` is the file's
parent, against which the paths of maps are resolved.
"""

import dataclasses
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jaxchaos
from jaxchaos.core.components import suggest_name
from jaxchaos.core.components.decorator import COMPONENT_CLASSES
from jaxchaos.core.components.serialization import lookup_optimizer
from jaxchaos.envs.adapters.gymnasium_table import has_transition_table

_PYTHON_ONLY_NAMES = "Box FiniteMDP FlowControl Map MapControl Reservoir Run Spec plot".split()


def parse_value(key_path: str, value: Any, directory: Path) -> Any:
    """Convert a TOML value to the value of the field that `key_path` names."""
    if isinstance(value, list):
        return [parse_value(key_path, item, directory) for item in value]
    if isinstance(value, dict) and not key_path.endswith((".legend", ".options", ".params")):
        return build_component(key_path, value, directory)
    if value is False and has_annotation(key_path, "None"):  # TOML has no null.
        return None
    if key_path.split(".")[-1] == "optimizer":
        try:
            return lookup_optimizer(str(value))
        except LookupError:
            raise ValueError(
                f"{key_path}: optax has no optimiser {value!r}; try sgd or adam"
            ) from None
    return value


def has_annotation(key_path: str, type_name: str) -> bool:
    """Return whether any type has a field named like `key_path` and annotated with `type_name`."""
    return any(
        type_name in str(parameter.annotation)
        for functions in _get_factories(Path()).values()
        for function in functions
        if (parameter := inspect.signature(function).parameters.get(key_path.split(".")[-1]))
    )


def build_component(key_path: str, table: Any, directory: Path) -> Any:
    """Construct the component that a table with the key `type` describes."""
    if not isinstance(table, dict):
        raise ValueError(f'{key_path} must be a table with a type, such as {{ type = "ChaoticQ" }}')
    if "type" not in table:
        raise ValueError(f"{key_path} needs the key 'type'; its keys are {list(table)}")
    factories = _get_factories(directory)
    if (type_name := str(table["type"])) not in factories:
        hint = suggest_name(type_name, _list_valid_types(key_path, factories))
        hint += "" if hint.endswith("?") else ". Your own classes and functions need Python"
        raise ValueError(f"{key_path}: there is no type {type_name!r}: {hint}")
    valid_keys = {
        name: None
        for function in factories[type_name]
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD
    }
    fields = {
        key: parse_value(f"{key_path}.{key}", value, directory)
        for key, value in table.items()
        if key != "type"
    }
    check_keys(f"{key_path} ({type_name})", fields, valid_keys)
    factory = factories[type_name][0]
    for key, parameter in inspect.signature(factory).parameters.items():
        if parameter.default is parameter.empty and key in valid_keys and key not in fields:
            raise ValueError(f"{key_path} ({type_name}) needs the key {key!r}")
    try:
        return factory(**fields)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{key_path}: {error}") from None


def check_keys(table_name: str, table: dict[str, Any], valid_keys: Collection[str]) -> None:
    for key in table:
        if key not in valid_keys:
            raise ValueError(
                f"{table_name} has an unknown key {key!r}: {suggest_name(key, valid_keys)}"
            )


def _list_valid_types(key_path: str, factories: dict[str, Any]) -> list[str]:
    """Return the type names to suggest at `key_path`. Each factory function returns a task."""
    classes = {
        name: factory if isinstance(factory, type) else jaxchaos.Task
        for name, (factory, *_) in sorted(factories.items())
    }
    if key_path == "task":
        return [name for name, cls in classes.items() if issubclass(cls, jaxchaos.Task)]
    is_agent = key_path.startswith("agents.") and key_path.count(".") == 1
    return [name for name, cls in classes.items() if issubclass(cls, jaxchaos.Agent) == is_agent]


def _get_factories(directory: Path) -> dict[str, tuple[Callable[..., Any], ...]]:
    """Map each type name to its factory, followed by those to which it forwards arguments."""

    def make_grid_world(map: Any = None, text: Any = None, **options: Any) -> jaxchaos.GridWorld:
        if map is not None and (text is not None or not isinstance(map, str)):
            raise ValueError("give either map, the path of a file, or text, the map itself")
        if map is not None:
            return jaxchaos.GridWorld.from_file(directory / Path(map).expanduser(), **options)
        if text is not None:
            return jaxchaos.GridWorld.from_text(text, **options)
        if extra_keys := options.keys() - {x.name for x in dataclasses.fields(jaxchaos.GridWorld)}:
            raise ValueError(f"{min(extra_keys)} requires the key 'map' or 'text'")
        return jaxchaos.GridWorld(**options)

    # Each class is registered in COMPONENT_CLASSES when `getattr` imports it.
    public = {x: getattr(jaxchaos, x) for x in dir(jaxchaos) if x not in _PYTHON_ONLY_NAMES}
    return {
        **{
            name: (cls,)
            for name, cls in public.items()
            if f"jaxchaos.{name}" in COMPONENT_CLASSES and not issubclass(cls, jaxchaos.Probe)
        },
        "GridWorld": (make_grid_world, jaxchaos.GridWorld, jaxchaos.GridWorld.from_text),
        "BlockingMaze": (jaxchaos.blocking_maze, jaxchaos.GridWorld),
        "ShortcutMaze": (jaxchaos.shortcut_maze, jaxchaos.GridWorld),
        "BoxedCartPole": (lambda **fields: jaxchaos.CartPole(**fields).boxed(), jaxchaos.CartPole),
        "Gymnasium": (_make_gymnasium_task,),
        "GymnaxTask": (
            lambda name, options=None, params=None: jaxchaos.GymnaxTask.make(
                name, options, **params or {}
            ),
        ),
    }


def _make_gymnasium_task(
    name: str, options: Any = None, max_steps: int | None = None
) -> jaxchaos.Task:
    """Return a `FiniteMDP`, which runs in JAX, or without a transition table a `PythonTask`."""
    task = jaxchaos.PythonTask(name, options or {}, max_steps)
    with task.factory() as env:
        if not has_transition_table(env):
            return task
    return jaxchaos.FiniteMDP.from_gymnasium(name, max_steps=max_steps, **options or {})
