"""The mapping between a table of configurations and the manifests of a store."""

import collections
import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxchaos.core.components.serialization import find_differences
from jaxchaos.sweeps.manifests import SHARED_KEYS, Manifest, migrate_format_1, remove_function_names
from jaxchaos.sweeps.tables import ABSENT, AGENT_PATH, COMPOSITE, POINT, Axis, ConfigTable

_MAX_GRID_EXPANSION = 8  # A merged grid may have this many cells per requested configuration.


class Experiment:
    """A table of requested configurations, and the manifest and row that each one runs in.

    Attributes:
        table: The requested configurations.
        named_table: `table`, with an agent axis if a manifest has a name for its single agent.
        manifests: The manifests, oldest first.
        manifest_tables: The table of each manifest.
        row_maps: For each manifest, the row of `table` for each row that it runs, or else -1.
        canonical_rows: For each row of `table`, the first row with the same configuration.
        unplanned_rows: The canonical rows that no manifest runs.
    """

    def __init__(self, table: ConfigTable, manifests: list[Manifest]) -> None:
        self.table, self.manifests, self.row_maps = table, list(manifests), []
        *self.manifest_tables, self.named_table = _assign_agent_names(
            [*map(ConfigTable.from_description, manifests), table]
        )
        first_rows: dict[Any, int] = {}
        self.canonical_rows = np.array(
            [
                first_rows.setdefault(x, row)
                for row, x in enumerate(self.named_table.get_config_keys())
            ]
        )
        for manifest, manifest_table in zip(manifests, self.manifest_tables, strict=True):
            keys, row_map = manifest_table.get_config_keys(), np.full(len(manifest_table), -1)
            for group in manifest["groups"]:
                row_map[group["points"]] = [first_rows.pop(keys[x], -1) for x in group["points"]]
            self.row_maps.append(row_map)
        self.unplanned_rows = list(first_rows.values())

    def add_manifest(self, manifest: Manifest) -> None:
        """Append the manifest that runs `unplanned_rows`."""
        self.manifests.append(manifest)
        self.manifest_tables.append(self.named_table)
        self.row_maps.append(np.full(len(self.table), -1))
        self.row_maps[-1][self.unplanned_rows] = self.unplanned_rows
        self.unplanned_rows = []

    def to_metadata(self) -> dict[str, Any]:
        """Return the data of the results' attribute "experiment"."""
        first, *others = self.manifests
        metadata = {key: value for key, value in first.items() if key not in ("groups", "id")}
        changes = first["changes"] if all(x["changes"] == first["changes"] for x in others) else []
        return (
            metadata | self.table.to_description() | {"changes": changes, "plans": self.manifests}
        )


def get_experiment_metadata(results: Any) -> dict[str, Any]:
    """Return the parsed attribute "experiment" of a sweep's results."""
    if "experiment" not in getattr(results, "attrs", {}):
        raise TypeError("expected the Dataset that sweep or load returned, or a selection from it")
    metadata = json.loads(results.attrs["experiment"])
    if metadata.get("format") == 1 and "plans" not in metadata:
        return (manifest := migrate_format_1(metadata)) | {"plans": [manifest]}
    return metadata


def find_conflicts(manifests: list[Manifest], request: Manifest) -> Iterator[str]:
    """Yield each difference between `request` and the stored manifests that needs no tracing."""
    *manifests, request = map(remove_function_names, (*manifests, request))
    *stored_tables, new_table = _assign_agent_names(
        [ConfigTable.from_description(manifest) for manifest in (*manifests, request)]
    )
    for table in stored_tables:
        if (table.agent is None) != (new_table.agent is None):
            yield "the agent differs: to add one, pass a dict that includes the stored agent"
        else:
            yield from find_differences(table.agent, new_table.agent, "agent")
        for old, new in ((x, y) for x in table.axes for y in new_table.axes if x.path == y.path):
            for label in set(old.labels) & set(new.labels) & {*old.values, *new.values}:
                yield from find_differences(
                    old.get_value(label), new.get_value(label), f"{new.name}.{label}"
                )
    for key in SHARED_KEYS:
        yield from find_differences(manifests[0][key], request[key], key)


def merge_tables(manifests: list[Manifest]) -> ConfigTable:
    """Return a table with the configurations of all manifests.

    It is a grid if all of theirs are grids and the merged grid is dense enough, and otherwise a
    list of points.
    """
    if len(manifests) == 1:
        return ConfigTable.from_description(manifests[0])
    tables = _assign_agent_names(list(map(ConfigTable.from_description, manifests)))
    axes_by_path = collections.defaultdict(list)
    for axis in sorted(
        (x for table in tables for x in table.axes), key=lambda x: x.path != AGENT_PATH
    ):
        axes_by_path[axis.path].append(axis)
    name_counts = collections.Counter(axes[0].name for axes in axes_by_path.values())
    columns = [
        _concatenate_axes(axes, tables, is_ambiguous=name_counts[axes[0].name] > 1)
        for axes in axes_by_path.values()
    ]

    axes = [_to_grid_axis(column, axes_by_path[column.path], tables) for column in columns]
    sizes = {axis.dim: len(axis.labels) for axis in axes}
    if (
        any(POINT in table.sizes for table in tables)
        or any(None in axis.labels for axis in axes)
        or math.prod(sizes.values()) > _MAX_GRID_EXPANSION * sum(map(len, tables))
    ):
        # Only the agents, which are the first axis, can keep a dimension of their own.
        axes = [axis for axis in axes if all(x.dim == "agent" for x in axes_by_path[axis.path])]
        columns = columns[len(axes) :]
        keys, first_rows = (
            (x for table in tables for x in table.get_config_keys()),
            dict[Any, int](),
        )
        rows = (row for row, key in enumerate(keys) if first_rows.setdefault(key, row) == row)
        points = list(
            dict.fromkeys(tuple(column.labels[row] for column in columns) for row in rows)
        )
        sizes = {axis.dim: len(axis.labels) for axis in axes} | {POINT: len(points)}
        axes += [x._replace(labels=[point[i] for point in points]) for i, x in enumerate(columns)]
    return ConfigTable(tables[0].agent, tables[0].env, [*map(_normalize_label_types, axes)], sizes)


def _concatenate_axes(axes: list[Axis], tables: list[ConfigTable], is_ambiguous: bool) -> Axis:
    """Return one field's labels in all rows of all tables, with None where it is not swept."""
    path, labels = axes[0].path, list[Any]()
    for table in tables:
        labels += next(
            (table.get_column(x) for x in table.axes if x.path == path), [None] * len(table)
        )
    values = {label: value for axis in axes for label, value in axis.values.items()}
    return Axis(".".join(path) if is_ambiguous else axes[0].name, path, POINT, labels, values)


def _to_grid_axis(column: Axis, axes: list[Axis], tables: list[ConfigTable]) -> Axis:
    """Return the distinct labels of a concatenated column as a grid axis.

    Rows that do not set the field contribute its base value, or None if that has no label.
    """
    label_by_key = {column.get_key(label): label for label in column.values} | {COMPOSITE: None}
    base_values = (value for table in tables for value in table.get_base_values(column.path))
    distinct_labels = dict.fromkeys(
        label_by_key.get(base_value, base_value) if label is None else label
        for label, base_value in zip(column.labels, base_values, strict=True)
    )
    labels = [label for label in distinct_labels if label is not ABSENT]
    if all(isinstance(label, int | float) for label in labels):
        labels.sort()
    # The latest axis that has exactly these labels gives their order and dtype.
    matching_axis = next((x for x in reversed(axes) if set(x.labels) == set(labels)), None)
    labels, dtype = (matching_axis.labels, matching_axis.dtype) if matching_axis else (labels, None)
    return column._replace(dim=column.name, labels=labels, dtype=dtype)


def _normalize_label_types(axis: Axis) -> Axis:
    """Convert the labels to strings if they mix strings and numbers."""
    if len({isinstance(label, str) for label in axis.labels if label is not None}) < 2:
        return axis
    return axis._replace(
        labels=[None if label is None else str(label) for label in axis.labels],
        values={str(label): axis.get_value(label) for label in axis.labels if label is not None},
    )


def _assign_agent_names(tables: list[ConfigTable]) -> list[ConfigTable]:
    """Give each table's single agent the first name that an equal agent has in another table."""
    agent_axes = [axis for table in tables for axis in table.axes if axis.path == AGENT_PATH]
    named_agents = [item for axis in agent_axes for item in axis.values.items()]

    def assign_name(table: ConfigTable) -> ConfigTable:
        for name, agent in named_agents if table.agent else ():
            if remove_function_names(agent) == remove_function_names(table.agent):
                axes = [Axis("agent", AGENT_PATH, "agent", [name], {name: agent}), *table.axes]
                sizes = {"agent": 1} | table.sizes
                return dataclasses.replace(table, agent=None, axes=axes, sizes=sizes)
        return table

    return list(map(assign_name, tables))
