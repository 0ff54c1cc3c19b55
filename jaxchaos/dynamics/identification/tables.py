"""Conversion and validation of the arrays and DataFrames that hold measured time series."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxchaos.backend.leaves import is_concrete

MAX_ROWS = 10_000_000
MAX_COLUMNS = 128

_MAX_ROW_SIZE = 16  # A list of vectors of up to this length is a list of rows.


class Table(NamedTuple):
    """The trajectories of one argument, each of shape (rows, columns), and the column names."""

    trajectories: list[np.ndarray]
    names: tuple[str, ...]


def read_table(argument: str, data: Any, prefix: str) -> Table:
    """Convert one trajectory, or a list of them, to float64 arrays with the same columns.

    Args:
        argument: The name of the parameter that received `data`, for error messages.
        data: An array, a DataFrame, a Series, or a list of them.
        prefix: Unnamed columns are called `prefix` followed by their index.
    """
    is_list = isinstance(data, list | tuple) and len(data) > 0 and _is_trajectory(data[0])
    items = list(data) if is_list else [data]
    row_count = sum(len(item) for item in items if _has_rows(item))
    if row_count > MAX_ROWS:
        raise ValueError(
            f"{argument} has {row_count:,} rows, but the limit is {MAX_ROWS:,}: pass a part of it"
        )
    labels = [f"{argument}[{index}]" if is_list else argument for index in range(len(items))]
    names = _get_column_names(items[0])
    first = read_trajectory(labels[0], items[0], names)
    names = names or tuple(f"{prefix}{index}" for index in range(first.shape[1]))
    if not 1 <= len(names) <= MAX_COLUMNS:
        raise ValueError(
            f"{labels[0]} has shape {first.shape}, but must have 1 to {MAX_COLUMNS} columns: "
            "rows are time, and a list of arrays is a list of trajectories"
        )
    others = [read_trajectory(*pair, names) for pair in zip(labels[1:], items[1:], strict=True)]
    return Table([first, *others], names)


def read_trajectory(argument: str, data: Any, names: Sequence[str] | None) -> Any:
    """Return `data` with shape (rows, columns), as a float64 NumPy array unless it is traced.

    The columns of a DataFrame are selected by `names`. If it has none of them, or `data` is an
    array, they are taken in order.
    """
    if not is_concrete(data):
        return _reshape_to_columns(argument, jnp.asarray(data, float), names)
    if hasattr(data, "columns") and names:
        data = _select_columns(argument, data, names)
    values = _reshape_to_columns(argument, _convert_to_float(argument, data), names)
    if np.isinf(values).any():
        row, column = np.argwhere(np.isinf(values))[0].tolist()
        label = repr(names[column]) if names else column
        raise ValueError(
            f"column {label} of {argument} is infinite in row {row}: mark a missing value with NaN"
        )
    return values


def _has_rows(data: Any) -> bool:
    return isinstance(data, Sequence) or len(getattr(data, "shape", ())) > 0


def _is_trajectory(item: Any) -> bool:
    """Return whether an item of a list is a trajectory, rather than a number or a row."""
    if isinstance(item, list | tuple):
        return len(item) > MAX_COLUMNS or (len(item) > 0 and isinstance(item[0], list | tuple))
    shape: tuple[int, ...] = getattr(item, "shape", ())
    return len(shape) > 1 or (len(shape) == 1 and shape[0] > _MAX_ROW_SIZE)


def _get_column_names(data: Any) -> tuple[str, ...] | None:
    if hasattr(data, "columns"):
        return tuple(map(str, data.columns))
    name = getattr(data, "name", None)
    return None if name is None or np.ndim(data) != 1 else (str(name),)


def _select_columns(argument: str, frame: Any, names: Sequence[str]) -> Any:
    available = list(map(str, frame.columns))
    if duplicates := [name for name in names if available.count(name) > 1]:
        raise ValueError(f"{argument} has more than one column named {duplicates[0]!r}")
    missing = [name for name in names if name not in available]
    if not missing:
        return frame[[frame.columns[available.index(name)] for name in names]]
    has_default_names = all(name[1:] == str(index) for index, name in enumerate(names))
    has_default_labels = available == [str(index) for index in range(len(available))]
    if has_default_names or has_default_labels:
        return frame
    raise ValueError(f"{argument} has no column {missing[0]!r}: its columns are {available}")


def _convert_to_float(argument: str, data: Any) -> np.ndarray:
    if hasattr(data, "columns") and len(data.columns):
        columns = [_convert_to_float(f"column {x!r} of {argument}", data[x]) for x in data.columns]
        return np.column_stack(columns)
    try:
        values = np.asarray(data)
        if values.dtype.kind in "cmM" or data is None:
            raise TypeError(f"its type is {type(None).__name__ if data is None else values.dtype}")
        if np.ma.isMaskedArray(data):
            return data.astype(float).filled(np.nan)
        if hasattr(data, "isna"):  # A nullable pandas type marks a gap with `pd.NA`.
            values = np.where(data.isna(), np.nan, values)
        return np.asarray(values, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{argument} must contain only real numbers: {error}") from None


def _reshape_to_columns(argument: str, values: Any, names: Sequence[str] | None) -> Any:
    if values.ndim not in (1, 2):
        raise ValueError(
            f"{argument} must have shape (rows,) or (rows, columns), not {values.shape}"
            + "; pass several trajectories as a list" * (values.ndim == 3)
        )
    columns = values[:, None] if values.ndim == 1 else values
    if names is not None and columns.shape[1] != len(names):
        raise ValueError(
            f"{argument} has shape {values.shape}, but must have one column for each of "
            f"{list(names)}"
        )
    return columns
