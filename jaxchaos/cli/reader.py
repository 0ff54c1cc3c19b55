"""Parsing of an experiment file into the arguments of `sweep` or `tune`."""

import math
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxchaos.cli.construction import build_component, check_keys, has_annotation, parse_value
from jaxchaos.cli.ranking import Score
from jaxchaos.core.optional_imports import import_optional

MAX_CHARACTERS = 1_000_000
_VALUE_KEYS = ("seeds", "episodes", "steps")
_TABLE_KEYS = ("task", "agents", "grid", "search", "score")


def read_experiment(path: Path) -> dict[str, Any]:
    """Return the keyword arguments of the sweep or search in a TOML file, and its `score`."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"an experiment file may have {MAX_CHARACTERS:,} characters at most")
        return _parse_experiment(tomllib.loads(text), path.parent)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8 ({error})") from None
    except RecursionError:
        raise ValueError(f"{path}: its lists or tables are nested too deeply") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def _parse_experiment(document: dict[str, Any], directory: Path) -> dict[str, Any]:
    check_keys("the file", document, [*_VALUE_KEYS, *_TABLE_KEYS, "points"])
    for name, header in (("task", "[task]"), ("agents", "[agents.NAME]")):
        if not document.get(name):
            raise ValueError(f"the file has no {header} table")
    for name in _TABLE_KEYS:
        if not isinstance(document.get(name, {}), dict):
            raise ValueError(f"{name} must be a table, written [{name}]")
    if isinstance(document["agents"].get("type"), str):
        raise ValueError("give each agent a name, as in [agents.first]")
    if len(modes := [key for key in ("grid", "points", "search") if key in document]) > 1:
        raise ValueError(f"give either {modes[0]} or {modes[1]}, and not both")
    check_keys("[score]", document.get("score", {}), ["of", "minimize", "last"])
    arguments = {key: document[key] for key in _VALUE_KEYS if key in document} | {
        "agent": {
            name: build_component(f"agents.{name}", table, directory)
            for name, table in document["agents"].items()
        },
        "env": build_component("task", document["task"], directory),
        "score": Score(**document.get("score", {})),
    }
    if "search" in document:
        return arguments | _parse_search(document["search"], directory)
    if (points := document.get("points")) is None:
        return arguments | {"grid": dict(_parse_axes(document.get("grid", {}), directory))}
    if not isinstance(points, list) or not all(isinstance(point, dict) for point in points):
        raise ValueError("points must be a list of tables, each written [[points]]")
    return arguments | {"points": [dict(_parse_point(point, directory)) for point in points]}


def _parse_point(
    table: dict[str, Any], directory: Path, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield each field's dotted name and value. TOML parses a dotted key as nested tables."""
    for key, value in table.items():
        if isinstance(value, dict) and "type" not in value:
            yield from _parse_point(value, directory, f"{prefix}{key}.")
        else:
            yield prefix + key, parse_value(prefix + key, value, directory)


def _parse_search(table: dict[str, Any], directory: Path) -> dict[str, Any]:
    check_keys("[search]", table, ["trials", "batch", "fresh_seeds", "space"])
    if not isinstance(space := table.get("space"), dict) or not space:
        raise ValueError("a search needs a table of ranges, written [search.space]")
    return table | {"space": dict(_parse_axes(space, directory, is_search=True))}


def _parse_range(name: str, table: dict[str, Any]) -> Any:
    """Return an Optuna distribution. That of a float field is real even if its bounds are not."""
    check_keys(f"the range of {name}", table, ["low", "high", "log", "step"])
    numbers: list[Any] = [table.get("low"), table.get("high"), table.get("step", 1)]
    if not all(type(x) in (int, float) and math.isfinite(x) for x in numbers):
        raise ValueError(f"the range of {name} needs numbers, as in {{ low = 0.5, high = 2 }}")
    if not isinstance(table.get("log", False), bool):
        raise ValueError(f"the range of {name} takes log = true or false, not {table['log']!r}")
    is_real = has_annotation(name, "float") or any(isinstance(x, float) for x in numbers)
    distributions = import_optional("optuna", extra="optuna").distributions
    try:
        return (distributions.FloatDistribution if is_real else distributions.IntDistribution)(
            **table
        )
    except ValueError as error:
        raise ValueError(f"the range of {name}: {error}") from None


def _parse_axes(
    table: dict[str, Any], directory: Path, prefix: str = "", is_search: bool = False
) -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the values of each axis of a grid or a search space.

    TOML parses both a dotted key, `exploration.epsilon = [...]`, and a labelled axis,
    `{ label = value }`, as a table, so they are distinguished by their values.
    """
    for key, values in table.items():
        name = prefix + key
        if isinstance(values, list) and _needs_labels(name, values, directory):
            values = {"false" if x is False else str(x): x for x in values}
        if not isinstance(values, dict):
            yield name, parse_value(name, values, directory) if is_search else values
        elif values and all(
            isinstance(x, list) or (isinstance(x, dict) and "type" not in x)
            for x in values.values()
        ):
            yield from _parse_axes(values, directory, f"{name}.", is_search)
        elif is_search and values.keys() & {"low", "high"}:
            yield name, _parse_range(name, values)
        else:
            yield name, {label: parse_value(name, x, directory) for label, x in values.items()}


def _needs_labels(name: str, values: list[Any], directory: Path) -> bool:
    """Return whether `values` are scalars, of which some denote an optimiser or None."""
    are_scalars = not any(isinstance(x, list | dict) for x in values)
    return are_scalars and any(parse_value(name, x, directory) is not x for x in values)
