"""Converting components to and from JSON data, for stores, saved runs and experiment files."""

import dataclasses
import enum
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
import optax

import jaxchaos
from jaxchaos.backend.leaves import to_numpy
from jaxchaos.core.components.decorator import COMPONENT_CLASSES, get_class_name

F = TypeVar("F", bound=Callable[..., Any])

_REGISTERED_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def register_function(function: F) -> F:
    """Register one of this package's functions, so that it can be serialised by name."""
    _REGISTERED_FUNCTIONS[f"jaxchaos.{function.__name__}"] = function
    return function


def serialize(value: Any, arrays: dict[str, np.ndarray] | None = None) -> Any:
    """Convert `value` to JSON data. An array becomes its hash, and is stored in `arrays`."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [f.name for f in dataclasses.fields(value) if f.init]
        fields = {name: serialize(getattr(value, name), arrays) for name in names}
        return {"@class": get_class_name(type(value)), **fields}
    if isinstance(value, Mapping):
        return {str(key): serialize(item, arrays) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [serialize(item, arrays) for item in value]
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = to_numpy(value)
        if not array.ndim:
            return array.item()
        digest = hashlib.sha256(f"{array.shape}{array.dtype}".encode() + array.tobytes())
        name = digest.hexdigest()[:16]
        if arrays is not None:
            arrays[name] = array
        return {"@array": name}
    if isinstance(value, enum.Enum):
        return serialize(value.value)
    if callable(value) and (names := [key for key, x in vars(optax).items() if x is value]):
        return {"@function": f"optax.{names[0]}"}
    if names := [name for name, function in _REGISTERED_FUNCTIONS.items() if function is value]:
        return {"@function": names[0]}
    if isinstance(value, functools.partial):
        return {"@partial": serialize([value.func, value.args, value.keywords], arrays)}
    if callable(value):
        return {"@function": getattr(value, "__name__", type(value).__name__)}
    return value if isinstance(value, str | int | float | None) else {"@object": repr(value)}


def deserialize(
    data: Any, arrays: Mapping[str, np.ndarray], source: Any = None, field_name: str = ""
) -> Any:
    """Invert `serialize`, without importing any module that `data` names.

    Args:
        data: The result of `serialize`.
        arrays: The arrays that `data` refers to, by hash.
        source: A component to search for a user's functions and objects, which `data` only names.
        field_name: The field that holds `data`. It tells apart functions of one name, such as two
            lambdas.

    Raises:
        LookupError: If a class is not defined, or a function or object is not in `source`.
    """
    if isinstance(data, list):
        return [deserialize(item, arrays, source, field_name) for item in data]
    if not isinstance(data, dict):
        return data
    if "@array" in data:
        return arrays[data["@array"]]
    if data.keys() & {"@function", "@partial", "@object"}:
        package, _, name = data.get("@function", "a user-defined object").rpartition(".")
        if package == "optax":
            return lookup_optimizer(name)
        if package == "jaxchaos":
            return _lookup_registered(_REGISTERED_FUNCTIONS, data["@function"])
        candidates = [getattr(x, field_name, None) for x in iterate_nested(source)]
        if matches := [x for x in (*candidates, *iterate_nested(source)) if serialize(x) == data]:
            return matches[0]
        raise LookupError(name)
    constructor = (
        _lookup_registered(COMPONENT_CLASSES, data["@class"]) if "@class" in data else dict
    )
    return constructor(
        **{key: deserialize(x, arrays, source, key) for key, x in data.items() if key != "@class"}
    )


def iterate_nested(value: Any) -> Iterator[Any]:
    """Yield `value` and, recursively, its fields and items."""
    yield value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, f.name) for f in dataclasses.fields(value) if f.init]
    if isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from iterate_nested(item)


def _lookup_registered(registry: dict[str, Any], name: str) -> Any:
    """Return `registry[name]`, importing this package's lazy modules until one registers it."""
    if name.startswith("jaxchaos."):
        for public_name in (name.removeprefix("jaxchaos."), *dir(jaxchaos)):
            if name not in registry:
                getattr(jaxchaos, public_name, None)
    return registry[name]


def lookup_optimizer(name: str) -> Any:
    """Return the optax optimiser `name`, such as "adam", or raise `LookupError`."""
    function: Any = getattr(optax, name, None)
    is_candidate = callable(function) and name.islower() and not name.startswith("scale")
    if not is_candidate or "learning_rate" not in inspect.signature(function).parameters:
        raise LookupError(name)
    return function


def find_differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """Yield a message for each path at which two results of `serialize` differ."""
    if isinstance(old, dict) and isinstance(new, dict) and old.get("@class") == new.get("@class"):
        for key in old if "@class" in old else {**old, **new}:  # A class may have gained fields.
            child_path = path if key.startswith("@") else f"{path}.{key}".lstrip(".")
            yield from find_differences(old.get(key), new.get(key), child_path)
    elif old != new:
        old, new = (x.get("@class", x) if isinstance(x, dict) else x for x in (old, new))
        yield f"{path} was {str(old)[:200]}, and is now {str(new)[:200]}"
