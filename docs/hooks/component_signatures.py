"""Griffe extension that gives components and named tuples their run-time signatures.

Static analysis cannot tell that `@component` generates `__init__`, or that the first argument of
`field` is the default. This extension imports the package and reads the signatures from it.
"""

import ast
import dataclasses
import inspect
import pkgutil
from collections.abc import Iterator
from typing import Any

import griffe


class ComponentSignatures(griffe.Extension):
    """Complete the constructor and the `Args` section of each public class."""

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        if pkg.name != "jaxchaos":
            return
        classes = [
            member.final_target
            for name in pkgutil.resolve_name(pkg.name).__all__
            if (member := pkg[name]).is_class
        ]
        for owner in {owner for cls in classes for owner in (cls, *cls.mro())}:
            add_constructor(owner)
        for cls in classes:
            add_inherited_arguments(cls)


def add_constructor(cls: griffe.Class) -> None:
    """Add the `__init__` that Python generates for a dataclass or a named tuple."""
    runtime_class = pkgutil.resolve_name(f"{cls.module.path}:{cls.name}")
    if not (dataclasses.is_dataclass(runtime_class) or issubclass(runtime_class, tuple)):
        return
    factories = {
        name: field.default_factory
        for name, field in getattr(runtime_class, "__dataclass_fields__", {}).items()
        if field.default_factory is not dataclasses.MISSING
    }
    parameters = [griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword)]
    for name, parameter in inspect.signature(runtime_class).parameters.items():
        default = factories[name]() if name in factories else parameter.default
        parameters.append(
            griffe.Parameter(
                name,
                annotation=cls[name].annotation,
                kind=griffe.ParameterKind[parameter.kind.name.lower()],
                default=None if default is parameter.empty else format_default(default),
            )
        )
    constructor = griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
    cls.set_member("__init__", constructor)


def format_default(value: Any) -> str:
    """Return `value` as an expression, or `...` if its `repr` is not one."""
    if inspect.isroutine(value):
        return f"{value.__module__.partition('.')[0]}.{value.__name__}"
    try:
        return ast.unparse(ast.parse(repr(value)))
    except SyntaxError:
        return "..."


def add_inherited_arguments(cls: griffe.Class) -> None:
    """List every documented parameter in the `Args` section, in the order of the signature."""
    entries = {}
    for owner in reversed([cls, *cls.mro()]):
        for section in iterate_argument_sections(owner):
            entries |= {entry.name: entry.description for entry in section.value}
    arguments = [
        griffe.DocstringParameter(
            parameter.name,
            description=entries[parameter.name],
            annotation=parameter.annotation,
            value=parameter.default,
        )
        for parameter in cls.parameters
        if parameter.name in entries
    ]
    if section := next(iterate_argument_sections(cls), None):
        section.value = arguments
    elif arguments and cls.docstring:
        cls.docstring.parsed.insert(1, griffe.DocstringSectionParameters(arguments))


def iterate_argument_sections(cls: griffe.Class) -> Iterator[griffe.DocstringSection]:
    """Yield the `Args` sections of the docstring of `cls`."""
    if cls.docstring:
        for section in cls.docstring.parsed:
            if section.kind is griffe.DocstringSectionKind.parameters:
                yield section
