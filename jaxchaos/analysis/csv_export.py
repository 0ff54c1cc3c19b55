"""CSV export of results and tables."""

import os
import re
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxchaos.analysis.scores import TIME_DIMS
from jaxchaos.core.files import write_atomically

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import DataArray, Dataset

_RESERVED_IN_FILE_NAMES = re.compile(r'[\x00-\x1f<>:"/\\|?*%]')


def save_csv(data: "Dataset | DataArray | DataFrame", path: str | os.PathLike[str]) -> list[Path]:
    """Write a table, or results with a row per episode or window of each run, as UTF-8 CSV.

    A variable with further dimensions, such as the record `visits`, goes to a separate file:
    `results.visits.csv` beside `results.csv`. Existing files of those names are replaced. Text
    that a spreadsheet would evaluate as a formula, such as `=1+1`, is prefixed with an apostrophe.

    Args:
        data: The results of `sweep`, a selection from them, or a table such as that of `summary`.
        path: The path of the main CSV file.

    Returns:
        The paths written, with `path` first.

    Examples:
        >>> import tempfile
        >>> import jaxchaos as jc
        >>> results = jc.sweep(jc.TabularQ(), jc.GridWorld(), seeds=6, episodes=20)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     [path.name for path in jc.save_csv(results, f"{directory}/results.csv")]
        ['results.csv']
    """
    import pandas
    import xarray

    path = Path(path).expanduser()
    if isinstance(data, xarray.DataArray):
        data = data.to_dataset(name=data.name or "value")
    if isinstance(data, pandas.DataFrame):
        _write_table(data, path)
        return [path]
    if not isinstance(data, xarray.Dataset):
        raise TypeError(f"save_csv takes results or a table, not {type(data).__name__}")
    datasets = _split_by_shape(data, path)
    for file_path, dataset in datasets.items():
        _write_table(_convert_to_table(dataset), file_path)
    return list(datasets)


def _split_by_shape(data: "Dataset", path: Path) -> dict[Path, "Dataset"]:
    """Assign variables to files, so that no table is a product of unrelated dimensions."""
    if not data.data_vars:
        return {path: data}
    row_dims = _get_row_dims(data)
    main_names = [name for name, variable in data.items() if set(variable.dims) <= row_dims]
    datasets = {path: data[main_names]}
    names_by_file: dict[str, Hashable] = {}
    for name in data.drop_vars(main_names):
        escaped = _RESERVED_IN_FILE_NAMES.sub(lambda match: f"%{ord(match[0]):02X}", str(name))
        if (other_name := names_by_file.setdefault(escaped.casefold(), name)) != name:
            raise ValueError(
                f"the variables {other_name!r} and {name!r} would share a file on a "
                "case-insensitive file system: rename one of them"
            )
        datasets[path.with_name(f"{path.stem}.{escaped}{path.suffix}")] = data[[name]]
    return datasets


def _get_row_dims(data: "Dataset") -> set[Hashable]:
    """Return the dimensions of `episode_length`, or else of the first variable, plus time."""
    dims = set(data.get("episode_length", next(iter(data.values()))).dims)
    candidates = (set(variable.dims) for variable in data.values())
    return next((x for x in candidates if dims < x <= dims | set(TIME_DIMS)), dims)


def _convert_to_table(data: "Dataset") -> "DataFrame":
    if not data.dims:
        return data.expand_dims("<row>").to_dataframe().reset_index(drop=True)
    dim_order = [dim for variable in data.values() for dim in variable.dims]
    return data.to_dataframe(list(dict.fromkeys([*dim_order, *data.dims])))


def _write_table(table: "DataFrame", path: Path) -> None:
    import pandas

    is_unlabelled = isinstance(table.index, pandas.RangeIndex) and table.index.name is None
    table = table.reset_index(drop=is_unlabelled)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].map(_sanitize_formula)
    with write_atomically(path) as temporary_path:
        # Without the byte order mark, Excel reads UTF-8 in the system's code page.
        table.rename(columns=_sanitize_formula).to_csv(
            temporary_path, index=False, encoding="utf-8-sig"
        )


def _sanitize_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
