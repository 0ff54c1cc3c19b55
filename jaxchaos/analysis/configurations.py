"""The configuration, on a grid or in a list of points, behind each table row or plotted curve."""

import json
import numbers
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxchaos.core.components import suggest_name
from jaxchaos.sweeps.tables import POINT, ConfigTable

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import DataArray, Dataset


def list_coordinates(values: "DataArray", dims: Sequence[Hashable]) -> "DataFrame":
    """Return a row per flat index into `dims`, and a column per coordinate along one of them."""
    import pandas

    shape = [values.sizes[dim] for dim in dims]
    columns = {
        name: values[name].values[indices.ravel()]
        for dim, indices in zip(dims, np.indices(shape), strict=True)
        for name in (dim, *(name for name, x in values.coords.items() if x.dims == (dim,)))
    }
    return pandas.DataFrame(columns, pandas.RangeIndex(int(np.prod(shape))))


def list_configurations(
    results: "Dataset", values: "DataArray", dims: Sequence[Hashable]
) -> "DataFrame":
    """Return the distinct rows of `list_coordinates`, with None for a field that an agent lacks.

    The index remains the flat index into `dims`. The column of point numbers is dropped if the
    points have fields that identify them.
    """
    frame = list_coordinates(values, dims).astype(object)
    frame = frame.where(frame.notna() & (frame != ""), None)
    if POINT in frame and sum(x.dims == values[POINT].dims for x in values.coords.values()) > 1:
        del frame[POINT]
    metadata = json.loads(results.attrs.get("experiment", "{}"))
    if "sizes" not in metadata or frame.empty:
        return frame
    table = ConfigTable.from_description(metadata)
    selected_labels = {
        str(name): x.item() for name, x in values.coords.items() if not x.ndim and x.item() != ""
    }
    # Rows that have the same components have the same fields.
    component_axes = [axis.name for axis in table.axes if axis.values and axis.name in frame]
    row_groups = (
        frame.groupby(component_axes, dropna=False).indices.values()
        if component_axes
        else [np.arange(len(frame))]
    )
    has_absent_field = np.zeros(len(frame), bool)
    for rows in row_groups:
        labels = selected_labels | frame.loc[rows[0]].to_dict()
        absent_fields = [
            x for x in labels.keys() - table.filter_applicable_labels(labels).keys() if x in frame
        ]
        frame.loc[rows, absent_fields] = None
        has_absent_field[rows] = bool(absent_fields)
    return frame[~(has_absent_field & frame.duplicated())]


def find_label_index(coordinate: "DataArray", label: Any) -> int:
    """Return the index of `label` in `coordinate`, allowing for the rounding of real numbers."""
    labels = coordinate.values.tolist()
    if label in labels:
        return labels.index(label)
    is_number = isinstance(label, numbers.Real) or hasattr(label, "dtype")
    if coordinate.dtype.kind == "f" and is_number:
        distances = np.abs(np.array(labels) - float(label))
        if distances.min() <= 1e-6 * abs(label) + 1e-15 * np.abs(labels).max():
            return int(distances.argmin())
    raise ValueError(
        f"{coordinate.name} has no {label!r}: {suggest_name(label, map(str, coordinate.values))}"
    )
