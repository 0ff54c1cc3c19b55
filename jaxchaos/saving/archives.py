"""The container of saved runs and models: an `.npz` file of arrays with a JSON header."""

import json
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jaxchaos.core.files import check_format, read_arrays, write_arrays


def write_archive(path: Path, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    write_arrays(path, {"header": np.array(json.dumps(header)), **arrays})


def read_archive(
    path: Path, kind: Literal["run", "model"], max_version: int
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the header and the arrays of a saved run or model.

    Raises:
        ValueError: If the file is damaged, is not of this `kind`, or is newer than `max_version`.
    """
    arrays = read_arrays(path)
    try:
        header = json.loads(arrays["header"].item())
        version, actual_kind = header["format"], header.get("kind", "run")  # A run has no `kind`.
    except (KeyError, TypeError, ValueError):
        actual_kind = None
    if actual_kind not in ("run", "model"):
        raise ValueError(f"{path} was not written by save_{kind}")
    if actual_kind != kind:
        raise ValueError(
            f"{path} is a saved {actual_kind}, not a saved {kind}: read it with load_{actual_kind}"
        )
    check_format(version, max_version, path)
    return header, arrays
