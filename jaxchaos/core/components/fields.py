"""A component's fields: interpreting their annotations, and validating values against them."""

import collections
import dataclasses
import enum
import inspect
import math
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args, get_origin

import jax
import numpy as np
import optax

from jaxchaos.backend.leaves import is_concrete
from jaxchaos.core.components.validation import check_number, suggest_name


def field(
    default: Any = dataclasses.MISSING,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    static: bool | None = None,
    **options: Any,
) -> Any:
    """Declare a field of a `component`, with bounds that are checked on construction.

    Args:
        default: The default value. If it is omitted, the field is required.
        at_least: The inclusive lower bound of a number, or None for no bound.
        above: The exclusive lower bound of a number, or None for no bound.
        at_most: The inclusive upper bound of a number, or None for no bound.
        static: True to make the field static, so that each value is compiled separately, or False
            to make it traced. With None, the annotation decides.
        **options: Further arguments of `dataclasses.field`, such as `default_factory`.

    Returns:
        A `dataclasses.Field`, to assign to an annotated class attribute.

    Examples:
        >>> import jaxchaos as jc
        >>> @jc.component
        ... class Damper:
        ...     ratio: float = jc.field(0.5, above=0, at_most=1)
        >>> Damper(ratio=2)
        Traceback (most recent call last):
        ValueError: Damper.ratio must be above 0 and at most 1, not 2
    """
    bounds = {"at least": at_least, "above": above, "at most": at_most}
    limits = {relation: bound for relation, bound in bounds.items() if bound is not None}
    return dataclasses.field(
        default=default, metadata={"limits": limits, "static": static}, **options
    )


class FieldSpec(NamedTuple):
    """What a field's annotation and its `field` call specify."""

    allowed_types: tuple[Any, ...]  # Excluding `NoneType`.
    is_optional: bool
    limits: dict[str, float]
    is_static: bool

    @classmethod
    def from_field(cls, owner: type, declaration: dataclasses.Field) -> "FieldSpec":
        members = _flatten_union(_resolve_annotation(owner, declaration))
        allowed_types = tuple(member for member in members if member is not types.NoneType)
        is_static = declaration.metadata.get("static")
        return cls(
            allowed_types,
            is_optional=allowed_types != members,
            limits=declaration.metadata.get("limits", {}),
            is_static=all(map(_is_static, allowed_types)) if is_static is None else is_static,
        )

    def convert_value(self, name: str, value: Any) -> Any:
        """Validate `value`, and convert it to the first type that accepts it, `float` first."""
        if value is None and self.is_optional:
            return None
        errors = []
        for annotation in sorted(self.allowed_types, key=lambda x: x is not float):
            try:
                return self._convert_to_type(annotation, name, value)
            except TypeError as error:
                errors.append(error)
        raise errors[0]

    def _convert_to_type(self, annotation: Any, name: str, value: Any) -> Any:
        origin = get_origin(annotation) or annotation
        if origin is int or (origin is float and (self.is_static or is_concrete(value))):
            return check_number(name, value, self.limits, is_integer=origin is int)
        if origin is tuple:
            if not isinstance(value, tuple | list | range | np.ndarray | jax.Array):
                raise TypeError(f"{name} must be a sequence, not {value!r}")
            return _to_nested_tuple(name, value)
        if origin is bool and not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, not {value!r}")
        if origin is Callable and not callable(value):
            if isinstance(value, optax.GradientTransformation):
                raise TypeError(f"{name} must be a function: pass optax.adam, not optax.adam(rate)")
            raise TypeError(f"{name} must be a function, not {value!r}")
        if origin is Literal and value not in (choices := get_args(annotation)):
            raise ValueError(
                f"{name} cannot be {value!r}: {suggest_name(value, map(str, choices))}"
            )
        if isinstance(origin, enum.EnumType):
            return origin(value)
        is_library_class = isinstance(origin, type) and origin.__module__.startswith("jaxchaos.")
        if is_library_class and not isinstance(value, origin):
            raise TypeError(f"{name} must be an instance of {origin.__name__}, not {value!r}")
        return value


def _resolve_annotation(owner: type, declaration: dataclasses.Field) -> Any:
    """Evaluate a field's annotation if it is a string. An undefined name evaluates to `Any`."""
    if not isinstance(declaration.type, str):
        return declaration.type
    defining_class = next(
        x for x in owner.__mro__ if declaration.name in inspect.get_annotations(x)
    )
    module_globals = getattr(sys.modules.get(defining_class.__module__), "__dict__", {})
    namespace = vars(typing) | vars(sys.modules["builtins"]) | module_globals
    try:
        return eval(declaration.type, {}, collections.defaultdict(lambda: Any, namespace))
    except (AttributeError, TypeError):
        return Any


def _flatten_union(annotation: Any) -> tuple[Any, ...]:
    """Return the member types of a union, without `Annotated` and `Final` wrappers."""
    if get_origin(annotation) in (typing.Annotated, typing.Final):
        return _flatten_union(get_args(annotation)[0])
    if get_origin(annotation) in (typing.Union, types.UnionType):
        return tuple(x for member in get_args(annotation) for x in _flatten_union(member))
    return (annotation,)


def _is_static(annotation: Any) -> bool:
    origin = get_origin(annotation) or annotation
    if origin is tuple and get_args(annotation):
        return all(x is float or _is_static(x) for x in _flatten_union(get_args(annotation)[0]))
    return origin in (int, bool, str, Callable, Literal) or isinstance(origin, enum.EnumType)


def _to_nested_tuple(name: str, value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | jax.Array) and is_concrete(value):
        value = value.tolist()
    if type(value) in (tuple, list, range):
        return tuple(_to_nested_tuple(name, item) for item in value)
    return (
        check_number(name, value, {}) if type(value) is float and not math.isinf(value) else value
    )
