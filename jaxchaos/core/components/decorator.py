"""The `component` and `derived` decorators."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast, dataclass_transform

import jax
import numpy as np

from jaxchaos.backend.leaves import is_concrete
from jaxchaos.core.components.fields import FieldSpec

T = TypeVar("T")

COMPONENT_CLASSES: dict[str, type] = {}  # Every class registered so far, by `get_class_name`.

_CACHE_ATTRIBUTE = "_derived_values"  # Holds an instance's precomputed `derived` properties.
_MAX_REPR_ITEMS = 8


@dataclass_transform(frozen_default=True)
def component(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a JAX pytree, for use with `jit`, `vmap` and `sweep`.

    A field's annotation decides whether it is traced or static. `float` fields, arrays and other
    components are traced, so one compilation serves all their values. `int`, `bool`, `str`,
    `Callable`, `Literal`, enums and tuples of numbers are static. An attribute without an
    annotation is not a field.

    Concrete values are validated on construction: first against their annotations and `field`
    bounds, then by the class's `validate` method, if it has one.

    The only argument, `cls`, is the class to decorate. A subclass of a component needs the
    decorator too.

    Returns:
        The same class, modified in place.

    Raises:
        TypeError: If `cls` overrides the default of an inherited field without an annotation.

    Examples:
        >>> import jax
        >>> import jaxchaos as jc
        >>> @jc.component
        ... class Spring:
        ...     stiffness: float = jc.field(1.0, above=0)
        ...     coil_count: int = 3
        >>> jax.tree.leaves(Spring(stiffness=2))
        [2.0]
    """
    unannotated_names = vars(cls).keys() - inspect.get_annotations(cls).keys()
    for name in sorted(unannotated_names & getattr(cls, "__dataclass_fields__", {}).keys()):
        raise TypeError(
            f"{cls.__name__}.{name} overrides a field's default, so it needs an annotation, as in "
            f"`{name}: float = ...`"
        )
    methods = {
        "__post_init__": _validate_fields,
        "__reduce__": lambda self: (_create_unchecked, (type(self), vars(self))),
        "__repr__": _format_component,
    }
    for name in methods.keys() - vars(cls).keys():
        setattr(cls, name, methods[name])
    dataclass: Any = dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
    dataclass._field_specs = {
        x.name: FieldSpec.from_field(cls, x) for x in dataclasses.fields(dataclass)
    }
    _register_pytree(cls)
    return cls


def get_class_name(cls: type) -> str:
    """Return the name under which `cls` is serialised, which does not depend on its module."""
    return f"jaxchaos.{cls.__name__}" if cls.__module__.startswith("jaxchaos.") else cls.__name__


class _DerivedProperty(property):
    """A property whose value `precompute_properties` caches."""


def derived(compute: Callable[[Any], T]) -> T:
    """Declare a cached property of a task, for a value that is too expensive for every step.

    `Task.prepare` evaluates it once before a run, separately for each configuration of a sweep, so
    it never becomes stale when a field changes. On an unprepared task, each access evaluates it.

    Args:
        compute: A method without arguments that returns a pytree of arrays, such as a pool of
            initial states. JAX must be able to trace it.

    Returns:
        A read-only property.

    Examples:
        >>> import jaxchaos as jc
        >>> @jc.component
        ... class LoadedCartPole(jc.CartPole):
        ...     @jc.derived
        ...     def weight(self):
        ...         return 2 * self.gravity
        >>> LoadedCartPole(gravity=10).prepare().weight
        20.0
    """

    @functools.wraps(compute)
    def get_value(self: Any) -> T:
        cache = vars(self).get(_CACHE_ATTRIBUTE, {})
        return cache[compute.__name__] if compute.__name__ in cache else compute(self)

    return cast(T, _DerivedProperty(get_value))


def precompute_properties(instance: T) -> T:
    """Return a copy with its `derived` properties cached. `dataclasses.replace` drops the cache."""
    for name in get_derived_names(instance):
        cache = vars(instance).get(_CACHE_ATTRIBUTE, {}) | {name: getattr(instance, name)}
        instance = replace_unchecked(instance, **{_CACHE_ATTRIBUTE: cache})
    return instance


def replace_unchecked(instance: T, **values: Any) -> T:
    """Return a copy with `values` replaced, unvalidated and with its `derived` values kept."""
    return _create_unchecked(type(instance), vars(instance) | values)


def get_derived_names(instance: Any) -> list[str]:
    members = inspect.getmembers(type(instance)) if hasattr(instance, "_field_specs") else []
    return [name for name, member in members if isinstance(member, _DerivedProperty)]


def map_subcomponents(function: Callable[[Any], Any], tree: T, cls: type) -> T:
    """Apply `function` to each outermost instance of `cls` in `tree`, excluding `tree` itself."""

    def is_match(node: Any) -> bool:
        return node is not tree and isinstance(node, cls)

    return jax.tree.map(lambda x: function(x) if is_match(x) else x, tree, is_leaf=is_match)


def _register_pytree(cls: Any) -> None:
    static_names = [name for name, spec in cls._field_specs.items() if spec.is_static]
    traced_names = [name for name in cls._field_specs if name not in static_names]

    def flatten(self: Any) -> tuple[list, tuple]:
        names = (
            [*traced_names, _CACHE_ATTRIBUTE] if _CACHE_ATTRIBUTE in vars(self) else traced_names
        )
        children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names]
        # Without `cls` here, jit can reuse the program of another class with equal fields.
        return children, (cls, *(getattr(self, name) for name in static_names))

    def unflatten(aux_data: tuple, children: Iterable) -> Any:
        names = *static_names, *traced_names, _CACHE_ATTRIBUTE
        return _create_unchecked(cls, dict(zip(names, (*aux_data[1:], *children), strict=False)))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    COMPONENT_CLASSES[get_class_name(cls)] = cls


def _ensure_registered(cls: type) -> None:
    """Register a class that was unpickled by value, as classes defined in a notebook are."""
    if not jax.tree_util.is_tree_node(cls):
        with contextlib.suppress(ValueError):  # Another thread has just registered it.
            _register_pytree(cls)


def _create_unchecked(cls: type, values: dict[str, Any]) -> Any:
    """Create an instance without validation, since JAX unflattens trees with placeholder leaves."""
    instance: Any = object.__new__(cls)
    vars(instance).update(values)
    _ensure_registered(cls)
    return instance


def _validate_fields(self: Any) -> None:
    _ensure_registered(type(self))
    for name, value in list(vars(self).items()):
        qualified_name = f"{type(self).__name__}.{name}"
        vars(self)[name] = self._field_specs[name].convert_value(qualified_name, value)
    # This optional method returns fields in canonical form, and those declared with `init=False`.
    if hasattr(self, "_convert_fields"):
        vars(self).update(self._convert_fields())
    if hasattr(self, "validate") and is_concrete(self):
        self.validate()


def _format_component(self: Any) -> str:
    """Format the class name and the fields that differ from their defaults."""
    arguments = [
        f"{x.name}={text}"
        for x in dataclasses.fields(self)
        if x.init and (text := _format_value(getattr(self, x.name))) != _format_default(x)
    ]
    return f"{type(self).__name__}({', '.join(arguments)})"


def _format_default(declaration: dataclasses.Field) -> str:
    factory = declaration.default_factory
    return _format_value(declaration.default if factory is dataclasses.MISSING else factory())


def _format_value(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.ndim == 1 and len(value) <= _MAX_REPR_ITEMS:
        return str(value.tolist())
    if getattr(value, "shape", ()):
        return f"<{' x '.join(map(str, value.shape))} array>"
    if isinstance(value, np.ndarray | jax.Array) and is_concrete(value):
        return str(value)
    if isinstance(value, tuple) and len(value) > _MAX_REPR_ITEMS:
        return f"<{len(value)} values>"
    if type(value) in (tuple, list) and any(getattr(item, "shape", ()) for item in value):
        return f"({', '.join(map(_format_value, value))})"
    return getattr(value, "__name__", None) or repr(value)
