"""Argument validation, with errors that name the parameter and its allowed values."""

import difflib
import math
import numbers
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxchaos.backend.leaves import is_concrete

_COMPARISONS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le}


def format_path(path: Any) -> str:
    """Format a pytree key path with dots, as in a sweep's `grid` keys."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def require_component(name: str, value: Any, base: type) -> None:
    """Raise `TypeError` unless `value` is a traceable component that is an instance of `base`."""
    if isinstance(value, type) and issubclass(value, base):
        raise TypeError(f"{name} is a class: call it, as in {value.__name__}()")
    if not isinstance(value, base):
        raise TypeError(f"{name} must be an instance of jaxchaos.{base.__name__}, not {value!r}")
    if "__dataclass_fields__" not in vars(type(value)):
        raise TypeError(f"{type(value).__name__} needs the decorator @jaxchaos.component")
    for path, leaf in jax.tree.leaves_with_path(value):
        if not isinstance(leaf, numbers.Number | np.ndarray | np.generic | jax.Array):
            raise TypeError(
                f"{type(value).__name__}{jax.tree_util.keystr(path)} is {leaf!r}, which JAX cannot "
                "trace: annotate the field as str, bool or Callable, or make its class a component"
            )


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a hint for the unknown `name`: the closest of `valid_names`, or all of them."""
    by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    if matches := difflib.get_close_matches(str(name).lower(), by_lowercase, n=1, cutoff=0.7):
        return f"did you mean {by_lowercase[matches[0]]!r}?"
    return f"choose from {', '.join(by_lowercase.values())}"


def check_integer(name: str, value: Any, at_least: int = 1, at_most: float = math.inf) -> int:
    """Return `value` as an `int`, or raise an error that states the valid range of `name`."""
    return check_number(name, value, {"at least": at_least, "at most": at_most}, is_integer=True)


def check_number(
    name: str, value: Any, limits: Mapping[str, float], is_integer: bool = False
) -> Any:
    """Return `value` as a Python number, if it is finite and within `limits` in JAX's precision.

    The keys of `limits` are "at least", "above" and "at most".
    """
    if not is_concrete(value):
        raise TypeError(f"{name} is static, so it cannot be traced by jit or vmap")
    if isinstance(value, np.ndarray | jax.Array) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    precision = np.finfo(jax.dtypes.canonicalize_dtype(float))
    magnitude: Any = abs(value)
    if not magnitude <= float(precision.max):
        raise ValueError(f"{name} must be finite as a {precision.bits}-bit number, not {value}")
    if is_integer and value % 1:
        raise ValueError(f"{name} must be an integer, not {value}")
    flushed_value = value if magnitude >= float(precision.tiny) else 0  # XLA flushes subnormals.
    if not all(_COMPARISONS[relation](flushed_value, x) for relation, x in limits.items()):
        allowed = " and ".join(
            f"{relation} {x:,}" for relation, x in limits.items() if x < math.inf
        )
        note = f", which is 0 in {precision.bits} bits" if flushed_value != value else ""
        raise ValueError(f"{name} must be {allowed}, not {value}{note}")
    return math.floor(value) if is_integer else float(value)
