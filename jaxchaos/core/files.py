"""Array files: written atomically, verified by checksum when read, and never unpickled."""

import contextlib
import errno
import io
import os
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

STORE_FORMAT, RUN_FORMAT = 2, 4  # The format versions that this package writes.


def check_format(version: Any, max_version: int, path: Path) -> None:
    if version not in range(1, max_version + 1):
        raise ValueError(
            f"{path} has format {version}, and this jaxchaos reads up to {max_version}: upgrade it"
        )


def make_temporary_path(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.tmp")


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is synced and renamed to `path` if the block succeeds.

    After a power failure, `path` holds either the old contents or the new ones, complete.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = make_temporary_path(path)
    try:
        yield temporary_path
        with open(temporary_path, "rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    with write_atomically(path) as temporary_path, open(temporary_path, "wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_arrays(path: Path, *names: str) -> dict[str, np.ndarray]:
    """Read the arrays `names` from an `.npz` file, or all its arrays if no name is given.

    Raises:
        ValueError: If the file is corrupt, or is not an `.npz` file.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            member_names = [f"{name}.npy" for name in names] or archive.namelist()
            members = {name.removesuffix(".npy"): archive.read(name) for name in member_names}
        return {name: np.load(io.BytesIO(x), allow_pickle=False) for name, x in members.items()}
    except Exception as error:  # zipfile raises a different type for each kind of corruption.
        is_os_failure = getattr(error, "errno", 0) not in (0, None, errno.EINVAL)
        if is_os_failure or isinstance(error, MemoryError):
            raise  # The file's contents are not the cause.
        raise ValueError(f"{path} is damaged, or is not a jaxchaos file ({error})") from None
