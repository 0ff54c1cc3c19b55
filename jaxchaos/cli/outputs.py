"""The command's output directory, in which it overwrites only the files that it wrote itself."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jaxchaos.core.files import write_atomically


class OutputDirectory:
    """A directory of reports. The constructor checks that `file_names` may be overwritten.

    The markers of the files that the command wrote are in `store_name/.reports`.
    """

    def __init__(self, path: Path, file_names: Iterable[str], store_name: str = "store") -> None:
        self.path, self.store_path = path, path / store_name
        self.written_names: list[str] = []
        for name in file_names:
            self._check_overwrite(path / name)

    def write_file(self, name: str, save_file: Callable[[Path], Any]) -> None:
        """Call `save_file` with a temporary path, and move its file to `name` atomically."""
        self._check_overwrite(path := self.path / name)
        try:
            with write_atomically(path) as temporary_path:
                save_file(temporary_path)
                (marker_path := self._get_marker_path(temporary_path)).parent.mkdir(exist_ok=True)
                marker_path.touch()
        except OSError as error:
            raise OSError(f"cannot write {path}: {error.strerror or error}") from None
        self.written_names.append(name)

    def check_writable(self) -> None:
        """Raise `OSError` unless the directory exists and is writable, or can be created."""
        ancestor = next(x for x in (self.path, *self.path.absolute().parents) if os.path.lexists(x))
        try:
            tempfile.TemporaryFile(dir=ancestor).close()
        except OSError as error:
            raise OSError(
                f"cannot write to {self.path}: {error.strerror}: pass another directory as --out"
            ) from None

    def remove_file(self, name: str) -> None:
        """Delete a stale file of an earlier report, if it exists."""
        self._check_overwrite(path := self.path / name)
        path.unlink(missing_ok=True)

    def _check_overwrite(self, path: Path) -> None:
        if path.exists() and not (path.is_file() and self._get_marker_path(path).exists()):
            raise ValueError(
                f"{path} exists and would be overwritten: move it, or pass another --out"
            )

    def _get_marker_path(self, path: Path) -> Path:
        """Return the empty file, named by the hash of `path`, that marks it as this store's."""
        with open(path, "rb") as file:
            return self.store_path / ".reports" / hashlib.file_digest(file, "sha256").hexdigest()
