"""The docstrings from which the API reference is generated match the code."""

import inspect
import re

import pytest

import jaxchaos as jc

PUBLIC_OBJECTS = {name: getattr(jc, name) for name in jc.__all__ if name != "plot"} | {
    f"plot.{name}": getattr(jc.plot, name) for name in jc.plot.__all__
}


def parse_arguments(docstring):
    """Return the description of each name in the Args and Attributes sections."""
    sections = re.findall(r"^(?:Args|Attributes):\n((?:    .*\n?)+)", docstring, re.MULTILINE)
    entries = re.findall(r"^    \**(\w+): (.*(?:\n {8}.*)*)", "\n".join(sections), re.MULTILINE)
    return {name: " ".join(description.split()) for name, description in entries}


def get_parameters(function):
    parameters = inspect.signature(function).parameters
    return {name: x for name, x in parameters.items() if name not in ("self", "cls")}


def find_problems(function, docstring, inherited_docstrings=()):
    """Yield each parameter that is undocumented, or whose documented default is wrong."""
    parameters, descriptions = get_parameters(function), {}
    for text in (*reversed(inherited_docstrings), docstring):
        descriptions |= parse_arguments(text)
    for name, parameter in parameters.items():
        if name not in descriptions:
            yield f"{name} is not documented"
        elif isinstance(default := parameter.default, bool | int | float | str):
            match = re.search(r"Default: `?(.+?)`?\.(?: |$)", descriptions[name])
            stated = match and eval(match[1], {"pi": 3.141592653589793})
            if stated != (pytest.approx(default, rel=1e-3) if type(default) is float else default):
                yield f"{name} needs 'Default: {default!r}.'"
    if inspect.isroutine(function):
        yield from (f"{x} is no parameter" for x in descriptions.keys() - parameters.keys())
        returns = inspect.signature(function).return_annotation
        if returns is not None and "\nReturns:\n" not in docstring:
            yield "Returns is missing"


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_name_documents_arguments_defaults_result_and_example(name):
    public_object = PUBLIC_OBJECTS[name]
    docstring = inspect.getdoc(public_object)
    bases = getattr(public_object, "__mro__", ())[1:]
    inherited = [inspect.getdoc(base) or "" for base in bases if not base.__name__.startswith("_")]
    assert list(find_problems(public_object, docstring, inherited)) == []
    assert "\nExamples:\n" in docstring
    assert ">>> " in docstring


@pytest.mark.parametrize("name", [name for name, x in PUBLIC_OBJECTS.items() if inspect.isclass(x)])
def test_public_methods_and_properties_are_documented(name):
    cls, problems = PUBLIC_OBJECTS[name], []
    skipped_names = {x for base in cls.__mro__[1:] for x in vars(base)}  # Documented in the base.
    skipped_names.update(getattr(cls, "__dataclass_fields__", ()))
    for member_name, member in vars(cls).items():
        is_callable = inspect.isfunction(member) or isinstance(member, classmethod)
        if member_name.startswith("_") or member_name in skipped_names:
            continue
        if (is_callable or isinstance(member, property)) and not inspect.getdoc(member):
            problems.append(f"{member_name} has no docstring")
        elif is_callable and get_parameters(method := getattr(cls, member_name)):
            problems += [
                f"{member_name}: {x}" for x in find_problems(method, inspect.getdoc(method))
            ]
    assert problems == []
