"""Validation and parsing of the `agent`, `grid`, `points` and `seeds` arguments of `sweep`."""

import itertools
import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import jax
import numpy as np

from jaxchaos.core.components import check_integer, require_component, suggest_name
from jaxchaos.core.components.serialization import serialize
from jaxchaos.core.interfaces import Agent, Task
from jaxchaos.core.resources import require_memory
from jaxchaos.sweeps.paths import AgentEnvPair, FieldPath, resolve_path
from jaxchaos.sweeps.tables import ABSENT, AGENT_PATH, POINT, Axis, ConfigTable, LabeledObjects

MAX_VALUES, MAX_SEEDS = 1_000_000, 10_000_000
_BYTES_PER_CELL = 250  # Host memory for one field of one configuration.


def read_table(
    agent: Any, env: Task, grid: Any = None, points: Any = None
) -> tuple[ConfigTable, LabeledObjects]:
    """Return the table of configurations, and the objects that its labels refer to."""
    if not isinstance(grid, Mapping | None):
        raise TypeError(f"grid must be a dict from field names to values, not {grid!r}")
    if grid and points is not None:
        raise ValueError("give either a grid or points, and not both")
    has_names = isinstance(agent, Mapping)
    axes = [_read_grid_axis("agent", AGENT_PATH, agent)] if has_names else []
    agents = list(agent.values()) if has_names else [agent]
    for component in agents:
        require_component("agent", component, Agent)
    require_component("env", env, Task)

    rows = [] if points is None else _read_points(points)
    keys = list(grid or dict.fromkeys(key for row in rows for key in row))
    if rows and has_names and "agent" in keys:
        keys.remove("agent")
        names = [_get_agent_name(row, agent) for row in rows]
        axes = [Axis("agent", AGENT_PATH, POINT, names, dict(agent))]
    for key in keys:
        path = resolve_path(key, agents, env)
        if duplicates := [axis.name for axis in axes if axis.path == path]:
            raise ValueError(f"the sweep sets one field twice, as {duplicates[0]!r} and {key!r}")
        axes.append(
            _read_grid_axis(key, path, grid[key]) if grid else _read_point_axis(key, path, rows)
        )

    by_label = {(axis.path, label): x for axis in axes for label, x in axis.values.items()}
    objects = LabeledObjects(AgentEnvPair(agents[0], env), by_label)
    axes = [
        axis._replace(values={label: serialize(x) for label, x in axis.values.items()})
        for axis in axes
    ]
    sizes = {axis.dim: len(axis.labels) for axis in axes} | ({POINT: len(rows)} if rows else {})
    row_count = math.prod(sizes.values())
    require_memory(row_count * len(axes) * _BYTES_PER_CELL, f"{row_count:,} points", "sweep fewer")
    table = ConfigTable(None if has_names else serialize(agent), serialize(env), axes, sizes)

    # A field that exists in no row is misspelt. Setting it raises an error that suggests a name.
    for axis in axes:
        base_values = table.get_base_values(axis.path)
        set_rows = [row for row, label in enumerate(table.get_column(axis)) if label is not None]
        if all(base_values[row] is ABSENT for row in set_rows):
            objects.build_pair(table, set_rows[0], forced_names=[axis.name])
    return table, objects


def read_seeds(seeds: Any) -> range | list[int]:
    """Validate `seeds`, which is a count or an iterable, and return the seeds."""
    if isinstance(seeds, str) or not isinstance(seeds, Iterable) or getattr(seeds, "ndim", 1) == 0:
        return range(check_integer("seeds", seeds, at_most=MAX_SEEDS))
    seeds = seeds if isinstance(seeds, Sized) else list(itertools.islice(seeds, MAX_SEEDS + 1))
    check_integer("the number of seeds", len(seeds), 0, MAX_SEEDS)
    if isinstance(seeds, range) and seeds and all(0 <= x < 2**31 for x in (seeds[0], seeds[-1])):
        return seeds
    seeds = np.asarray(seeds).tolist() if hasattr(seeds, "ndim") else seeds
    valid_seeds = [check_integer("a seed", seed, 0, 2**31 - 1) for seed in seeds]
    if not valid_seeds or len(set(valid_seeds)) < len(valid_seeds):
        raise ValueError("seeds must list at least one seed, without duplicates")
    return valid_seeds


def register_label(value: Any, registry: dict[Any, Any]) -> str:
    """Return a unique label for `value`, and add it to `registry`.

    The label is the value's name or `str`. A different value with the same text gets " #2", etc.
    """

    def get_identity(tree: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(tree)
        return [structure, serialize(tree), *filter(callable, leaves)]

    text = re.sub(r" at 0x\w+", "", getattr(value, "__name__", None) or str(value))
    labels = (f"{text} #{count}" if count > 1 else text for count in itertools.count(1))
    return next(
        x for x in labels if get_identity(registry.setdefault(x, value)) == get_identity(value)
    )


def _read_grid_axis(name: str, path: FieldPath, values: Any) -> Axis:
    """Parse a list of values or a `{label: value}` dict. The axis's values are not serialised."""
    if isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) != 1:
        raise TypeError(f"grid[{name!r}] must be a list of values, not {values!r}")
    if not 0 < len(values) <= MAX_VALUES:
        raise ValueError(f"{name!r} needs from 1 to {MAX_VALUES:,} values, not {len(values):,}")
    items = list(map(_to_numpy, np.asarray(values) if hasattr(values, "ndim") else values))
    if not _is_label_list(items):
        raise TypeError(
            f"{name!r} must list numbers or strings, not {items!r}: "
            "give other values as a dict, {label: value}"
        )
    labels = np.array(items)
    if len(np.unique(labels)) < len(labels):
        raise ValueError(f"{name!r} lists a value twice: {labels.tolist()}")
    objects = values.values() if isinstance(values, Mapping) else ()
    by_label = dict(zip(labels.tolist(), objects, strict=False))
    return Axis(name, path, name, labels.tolist(), by_label, labels.dtype.str)


def _read_point_axis(name: str, path: FieldPath, rows: list[Mapping[str, Any]]) -> Axis:
    """Parse one column of `points`. Values other than numbers or strings get generated labels."""
    values, by_label = [_to_numpy(row[name]) for row in rows if name in row], dict[Any, Any]()
    if _is_label_list(values):
        labels = iter(np.array(values).tolist())
    else:
        labels = iter([register_label(value, by_label) for value in values])
    return Axis(
        name, path, POINT, [next(labels) if name in row else None for row in rows], by_label
    )


def _read_points(points: Any) -> list[Mapping[str, Any]]:
    """Return one dict for each point. The empty cells of a DataFrame are omitted."""
    import pandas

    if isinstance(points, Mapping | str) or not isinstance(points, Iterable):
        raise TypeError(
            f"points must be a list of dicts or a DataFrame, not {type(points).__name__}: "
            "for the Cartesian product of lists, use grid"
        )
    rows = points if isinstance(points, Sized) else list(itertools.islice(points, MAX_VALUES + 1))
    check_integer("the number of points", len(rows), 1, MAX_VALUES)
    if isinstance(points, pandas.DataFrame):
        if duplicates := points.columns[points.columns.duplicated()].tolist():
            raise ValueError(f"points has two columns named {duplicates[0]!r}")
        records = zip(points.to_dict("records"), points.notna().values, strict=True)
        return [dict(itertools.compress(row.items(), mask)) for row, mask in records]
    if invalid_rows := [row for row in rows if not isinstance(row, Mapping)]:
        raise TypeError(
            f"a point must be a dict from field names to values, not {invalid_rows[0]!r}"
        )
    return list(rows)


def _get_agent_name(row: Mapping[str, Any], agents: Mapping[Any, Agent]) -> Any:
    if (name := row.get("agent")) not in list(agents):
        raise ValueError(
            f"if any point has the key 'agent', each must name an agent, and {row!r} does not: "
            + suggest_name(str(name), map(str, agents))
        )
    return name


def _to_numpy(value: Any) -> Any:
    """Convert an array to NumPy, and a 0-d array to a scalar. Other values are unchanged."""
    return np.asarray(value)[()] if hasattr(value, "ndim") else value


def _is_label_list(values: list[Any]) -> bool:
    """Return whether `values` are all strings or all real numbers."""
    return any(all(isinstance(x, kind) for x in values) for kind in (str, numbers.Real | np.bool_))
