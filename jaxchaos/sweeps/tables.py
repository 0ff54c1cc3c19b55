"""The configurations of a sweep as a JSON-serialisable table.

A grid is a table in which each axis has its own dimension. In a list of points, all axes share the
dimension "point".
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxchaos.core.components.serialization import deserialize
from jaxchaos.sweeps.paths import AgentEnvPair, FieldPath, replace_fields

AGENT_PATH = ("agent",)
POINT = "point"
# Sentinels for a field's value: the field does not exist, or its value is not a scalar.
ABSENT, COMPOSITE = object(), object()


class Axis(NamedTuple):
    """The values of one swept field. The attribute names are keys of the store's manifests.

    Attributes:
        name: The key as the caller wrote it.
        path: The field's path from an `AgentEnvPair`.
        dim: The dimension of the results along which the labels lie.
        labels: Numbers or strings, and None at a point that does not set the field.
        values: The serialised value of each label that is not itself the value.
        dtype: The NumPy type of the labels on a grid.
    """

    name: str
    path: FieldPath
    dim: str
    labels: list[Any]
    values: dict[Any, Any]
    dtype: str | None = None

    def get_value(self, label: Any) -> Any:
        return self.values.get(label, label)

    def get_key(self, label: Any) -> Any:
        """Return a hashable identifier of a label's value: the value if scalar, else `(label,)`.

        Serialised values cannot serve, since two different functions may serialise equally.
        """
        return (label,) if isinstance(value := self.get_value(label), list | dict) else value


@dataclasses.dataclass(frozen=True)
class ConfigTable:
    """A table with one row for each configuration.

    Attributes:
        agent: The serialised base agent, or None for a dict of agents, which is the first axis.
        env: The serialised base environment.
        axes: One for each swept field.
        sizes: The size of each dimension. A row is a flat index into them, in C order.
    """

    agent: Any
    env: Any
    axes: list[Axis]
    sizes: dict[str, int]

    @classmethod
    def from_description(cls, data: dict[str, Any]) -> "ConfigTable":
        axes = [x | {"path": tuple(x["path"]), "values": dict(x["values"])} for x in data["axes"]]
        return cls(data["agent"], data["env"], [Axis(**x) for x in axes], dict(data["sizes"]))

    def to_description(self) -> dict[str, Any]:
        axes = [axis._asdict() | {"values": [*axis.values.items()]} for axis in self.axes]
        return {"agent": self.agent, "env": self.env, "axes": axes, "sizes": [*self.sizes.items()]}

    def __len__(self) -> int:
        return math.prod(self.sizes.values())

    def get_indices(self, dim: str, rows: Any) -> Any:
        """Return the index along `dim` of a row, or of each row in an array."""
        stride = math.prod(list(self.sizes.values())[list(self.sizes).index(dim) + 1 :])
        return rows // stride % self.sizes[dim]

    def get_column(self, axis: Axis) -> list[Any]:
        """Return the label of each row on `axis`."""
        indices = self.get_indices(axis.dim, np.arange(len(self)))
        return np.array(axis.labels, object)[indices].tolist()

    def get_labels(self, row: int) -> dict[str, Any]:
        """Return the label of each field that `row` sets, by axis name."""
        labels = {axis.name: axis.labels[self.get_indices(axis.dim, row)] for axis in self.axes}
        return self.filter_applicable_labels(
            {name: label for name, label in labels.items() if label is not None}
        )

    def filter_applicable_labels(self, labels: dict[str, Any]) -> dict[str, Any]:
        """Return `labels` without the fields that the agent or component they select lacks."""
        absent = {x.name for x in self.axes if self._get_base_value(x.path, labels) is ABSENT}
        return {name: label for name, label in labels.items() if name not in absent}

    def get_base_values(self, path: FieldPath) -> list[Any]:
        """Return, for each row, the value of a field before its own axis sets it."""
        enclosing_axes = self._get_enclosing_axes(path)
        names = [axis.name for axis in enclosing_axes]
        get_value = functools.cache(
            lambda *labels: self._get_base_value(path, dict(zip(names, labels, strict=True)))
        )
        columns = [self.get_column(axis) for axis in enclosing_axes]
        return list(map(get_value, *columns)) if columns else [get_value()] * len(self)

    def _get_base_value(self, path: FieldPath, labels: Mapping[str, Any]) -> Any:
        """Return a field's base value, where `labels` select the components that enclose it."""
        node, depth = {"@class": "AgentEnvPair", "agent": self.agent, "env": self.env}, 0
        for axis in self._get_enclosing_axes(path):
            if labels.get(axis.name) is not None:
                if self._get_base_value(axis.path, labels) is ABSENT:
                    return ABSENT
                node, depth = axis.get_value(labels[axis.name]), len(axis.path)
        is_agent_unknown = not depth and path[0] == "agent" and self.agent is None
        return COMPOSITE if is_agent_unknown else _get_described_field(node, path[depth:])

    def _get_enclosing_axes(self, path: FieldPath) -> list[Axis]:
        """Return the axes whose paths are proper prefixes of `path`, outermost first."""
        axes = [axis for axis in self.axes if axis.path == path[:-1][: len(axis.path)]]
        return sorted(axes, key=lambda axis: len(axis.path))

    @functools.cached_property
    def field_values(self) -> dict[FieldPath, list[Any]]:
        """The value of each swept field in each row, as `Axis.get_key` or a sentinel."""
        return {
            axis.path: [
                base_value if label is None or base_value is ABSENT else axis.get_key(label)
                for label, base_value in zip(
                    self.get_column(axis), self.get_base_values(axis.path), strict=True
                )
            ]
            for axis in self.axes
        }

    def get_config_keys(self) -> list[tuple[Any, ...]]:
        """Return each row's identity: the (path, value) pairs that differ from the base values."""
        overrides = [
            [
                value != base_value and (path, value)
                for value, base_value in zip(column, self.get_base_values(path), strict=True)
            ]
            for path, column in sorted(self.field_values.items())
        ]
        return [tuple(filter(None, row)) for row in zip(*overrides, [()] * len(self), strict=True)]

    def get_coordinates(self) -> dict[str, tuple[str, np.ndarray]]:
        """Return xarray coordinates. A point that does not set a field shows its base value."""
        coords = {POINT: (POINT, np.arange(self.sizes[POINT]))} if POINT in self.sizes else {}
        for axis in self.axes:
            labels = list(axis.labels)
            for index in (index for index, label in enumerate(labels) if label is None):
                values = set(self.field_values[axis.path][index :: len(labels)]) - {ABSENT}
                labels[index] = (
                    values.pop() if len(values) == 1 and COMPOSITE not in values else None
                )
            fill_value = "" if any(isinstance(label, str) for label in labels) else np.nan
            labels = [fill_value if label is None else label for label in labels]
            coords[axis.name] = axis.dim, np.array(labels, axis.dtype)
        return coords


class LabeledObjects(NamedTuple):
    """The Python objects of which a `ConfigTable` holds only the serialised form.

    Attributes:
        base: The agent and environment before any swept field is set.
        by_label: The object for each (path, label).
    """

    base: AgentEnvPair
    by_label: dict[tuple[FieldPath, Any], Any]

    def build_pair(
        self, table: ConfigTable, row: int, forced_names: Iterable[str] = ()
    ) -> AgentEnvPair:
        """Return the agent and environment of `row`.

        The axes in `forced_names` are set even if the field does not exist. A `LookupError` names
        a value that is neither in `by_label` nor deserialisable.
        """
        names, updates = {*table.get_labels(row), *forced_names}, {}
        for axis in (axis for axis in table.axes if axis.name in names):
            label = axis.labels[table.get_indices(axis.dim, row)]
            try:
                if (axis.path, label) in self.by_label and label in axis.values:
                    updates[axis.path] = self.by_label[axis.path, label]
                else:
                    updates[axis.path] = deserialize(axis.get_value(label), {})
            except LookupError:
                raise LookupError(f"{label!r} for {axis.name!r}") from None
        return AgentEnvPair(**replace_fields(self.base._asdict(), updates))


def _get_described_field(node: Any, path: FieldPath) -> Any:
    """Return the scalar at `path` in a serialised component, or else a sentinel."""
    if not path:
        return COMPOSITE if isinstance(node, list | dict) else node
    if isinstance(node, list) and node:  # The versions of a non-stationary environment.
        values = {_get_described_field(version, path) for version in node}
        return values.pop() if len(values) == 1 else COMPOSITE
    if isinstance(node, dict) and path[0] in node:
        return _get_described_field(node[path[0]], path[1:])
    accepts_any_key = isinstance(node, dict) and not any(key.startswith("@") for key in node)
    return COMPOSITE if accepts_any_key else ABSENT
