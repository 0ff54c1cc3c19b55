"""The store: an append-only directory of manifests, shards and checkpoints.

Manifests are under `about/`, and shards under `pieces/`: see docs/reference/formats.md.
"""

import collections
import contextlib
import errno
import json
import os
import shutil
import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxchaos.core.files import (
    STORE_FORMAT,
    check_format,
    make_temporary_path,
    read_arrays,
    write_arrays,
    write_atomically,
)
from jaxchaos.sweeps import checkpoints
from jaxchaos.sweeps.experiments import Experiment, merge_tables
from jaxchaos.sweeps.manifests import Manifest, compute_manifest_id, hash_json, migrate_format_1
from jaxchaos.sweeps.results import Results, RunRecords

if TYPE_CHECKING:
    import xarray

_MANIFEST_NAME = "experiment.json"
_REBUILD_HINT = "repeat the sweeps that created the store to rebuild it"
# Limits on the buffer of finished runs: in bytes, and relative to what this call has written.
_MAX_BUFFER_BYTES, _MAX_BUFFER_FRACTION = 2**25, 1 / 20


class Store:
    """One call's access to a store directory, which other processes may extend concurrently.

    Call `read_manifests` first, and `resume` before anything that handles runs or checkpoints.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._metadata_directory = self.path / "about"
        self._created_paths: list[Path] = []
        self._buffer = collections.defaultdict[int, list[RunRecords]](list)  # By manifest index.
        self._buffered_bytes = self._written_bytes = 0
        self._flush_time = time.monotonic()

    def read_manifests(self) -> list[Manifest]:
        """Return the valid manifests, oldest first."""
        # A shard is written after its manifest. Listing the shards first ensures that none of
        # them appears to lack its manifest because of a concurrent writer.
        files = (x for x in self.path.glob("pieces/[!.]*") if x.suffix in (".npz", ".damaged"))
        headers = {file: _read_if_valid(file, "experiment") for file in sorted(files)}
        self._manifest_id_by_shard = {
            file: header and header["experiment"].item() for file, header in headers.items()
        }
        self._manifest_by_number: dict[int, Manifest | None] = {}
        if self._metadata_directory.is_dir():
            numbers = [
                int(x.name) for x in self._metadata_directory.iterdir() if x.name.isdecimal()
            ]
            self._manifest_by_number = {x: self._read_manifest(x) for x in sorted([0, *numbers])}
        self.manifests = list(filter(None, self._manifest_by_number.values()))
        return self.manifests

    def _get_manifest_path(self, number: int) -> Path:
        return self._metadata_directory / str(number or "") / _MANIFEST_NAME

    def _read_manifest(self, number: int) -> Manifest | None:
        """Return a manifest, or None if its file is missing, corrupt or edited."""
        try:
            manifest = json.loads(self._get_manifest_path(number).read_text(encoding="utf-8-sig"))
            version, _ = manifest["format"], manifest["variables"]
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return None
        check_format(version, STORE_FORMAT, self.path)
        with contextlib.suppress(LookupError, TypeError):
            if version == 1:  # Its id depended on the order of the keys, so use that of the shards.
                counts = collections.Counter(filter(None, self._manifest_id_by_shard.values()))
                manifest_id = max(counts, key=counts.__getitem__, default="")
                return migrate_format_1(manifest) | {"id": manifest_id}
            return manifest if manifest["id"] == compute_manifest_id(manifest) else None
        return None

    def _find_orphan_shards(self, manifests: list[Manifest]) -> dict[Path, Any]:
        """Return the manifest id of each valid shard that belongs to none of `manifests`."""
        ids = {None, *(manifest["id"] for manifest in manifests)}
        return {file: x for file, x in self._manifest_id_by_shard.items() if x not in ids}

    def raise_on_conflict(self, conflicts: Iterable[str]) -> None:
        """Raise a `ValueError` that lists the first five distinct `conflicts`, if there are any."""
        if messages := list(dict.fromkeys(conflicts)):
            raise ValueError(
                f"{self.path} holds another experiment: {'; '.join(messages[:5])}. "
                "The store is unchanged: use a new directory, or delete this one"
            )

    def add_manifest(self, manifest: Manifest) -> bool:
        """Write `manifest`, or return False if another process added one since `read_manifests`."""
        other_names = {x.name for x in self.path.glob("[!.]*")} - {"about", "pieces", "checkpoints"}
        if other_names and not (self.manifests or self._manifest_id_by_shard):
            raise ValueError(
                f"{self.path} holds other files, such as {min(other_names)}: use a new directory"
            )
        if orphan_ids := self._find_orphan_shards(self.manifests).values():
            if manifest["id"] not in orphan_ids:
                self.raise_on_conflict(
                    [f"the {_MANIFEST_NAME} of another call's shards is missing: {_REBUILD_HINT}"]
                )
            for number in (number for number, x in self._manifest_by_number.items() if not x):
                _write_json(self._get_manifest_path(number), manifest)
                return True
        directory = self._get_manifest_path(max(self._manifest_by_number, default=-1) + 1).parent
        temporary_directory = make_temporary_path(directory)
        try:
            _write_json(temporary_directory / _MANIFEST_NAME, manifest)
            temporary_directory.rename(directory)  # Of concurrent renames, only one succeeds.
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
            return False
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)
        self._created_paths += [] if orphan_ids else [directory]
        return True

    def resume(self, results: Results) -> None:
        """Record the requested seeds, load the stored runs, and rename corrupt shards."""
        file = self._metadata_directory / f"seeds-{hash_json(results.seeds.tolist())}.npz"
        if not _read_if_valid(file):
            write_arrays(file, {"seeds": results.seeds})
            self._created_paths.insert(0, file)
        self._results = results
        self._initial_metadata_paths = set(self._metadata_directory.iterdir())
        for shard in self.load_shards(results):
            with contextlib.suppress(FileNotFoundError):  # Another process has renamed it.
                shard.replace(shard.with_suffix(".damaged"))

    def roll_back(self) -> None:
        """Undo `add_manifest` and `resume`, so that a corrected call can use the directory.

        This does nothing if another process has written to the store since.
        """
        has_new_metadata = set(self._metadata_directory.iterdir()) != self._initial_metadata_paths
        new_shards = set(self.path.glob("pieces/[!.]*")) - self._manifest_id_by_shard.keys()
        if not (has_new_metadata or new_shards):
            self._remove_stale_checkpoints()
            for path in self._created_paths:
                if path.is_file():
                    path.unlink()
                elif path.is_dir() and os.listdir(path) == [_MANIFEST_NAME]:
                    shutil.rmtree(path)

    def get_checkpoint(
        self, manifest_index: int, rows: np.ndarray, seeds: np.ndarray
    ) -> checkpoints.Checkpoint:
        path, metadata = self._describe_file("checkpoints", manifest_index, rows, seeds)
        return checkpoints.Checkpoint(path, metadata, checkpoints.INTERVAL_SECONDS)

    def add_runs(self, runs: RunRecords) -> None:
        """Buffer finished runs. Shards grow with the data written, so that their count is small."""
        self._buffer[runs.manifest_index].append(runs)
        self._buffered_bytes += sum(array.nbytes for array in runs.values.values())
        max_bytes = min(_MAX_BUFFER_FRACTION * self._written_bytes, _MAX_BUFFER_BYTES)
        if self._buffered_bytes > max_bytes:
            self.flush()

    def flush_if_due(self) -> None:
        if time.monotonic() - self._flush_time > checkpoints.INTERVAL_SECONDS / 2:
            self.flush()

    def flush(self) -> None:
        """Write the buffered runs as one shard for each manifest."""
        if not self._results.fault_free_count:  # The call may still be rolled back.
            return
        for manifest_index in list(self._buffer):
            _, rows, seeds, values = zip(*self._buffer[manifest_index], strict=True)
            path, metadata = self._describe_file(
                "pieces", manifest_index, np.concatenate(rows), np.concatenate(seeds)
            )
            arrays = {
                f"values/{name}": np.concatenate([x[name] for x in values]) for name in values[0]
            }
            write_arrays(path, metadata | arrays)
            del self._buffer[manifest_index]
        self._written_bytes += self._buffered_bytes
        self._buffered_bytes, self._flush_time = 0, time.monotonic()
        self._remove_stale_checkpoints()

    def _remove_stale_checkpoints(self) -> None:
        """Remove the checkpoints of finished batches, and temporary files older than a day."""
        indices = {x["id"]: index for index, x in enumerate(self._results.experiment.manifests)}
        for file in self.path.glob("checkpoints/*"):
            with contextlib.suppress(FileNotFoundError):
                if file.suffix == ".tmp":
                    if time.time() - file.stat().st_mtime > 86_400:
                        file.unlink()
                elif metadata := _read_if_valid(file, "experiment", "points", "seeds"):
                    index = indices.get(metadata["experiment"].item())
                    if index is not None and self._results.has_runs(
                        RunRecords.from_batch(index, metadata["points"], metadata["seeds"], {})
                    ):
                        file.unlink()

    def _describe_file(
        self, directory: str, manifest_index: int, rows: np.ndarray, seeds: np.ndarray
    ) -> tuple[Path, dict[str, Any]]:
        """Return the path and the metadata arrays of a shard or checkpoint."""
        manifest_id = self._results.experiment.manifests[manifest_index]["id"]
        metadata = {"experiment": np.array(manifest_id), "seeds": seeds, "points": rows}
        digest = hash_json([array.tolist() for array in metadata.values()])
        return self.path.absolute() / directory / f"{seeds[0]}-{rows[0]}-{digest}.npz", metadata

    def load_shards(self, results: Results) -> list[Path]:
        """Add the requested runs of the valid shards to `results`, and return the corrupt ones."""
        experiment, corrupt_shards = results.experiment, []
        indices = {
            manifest["id"]: index
            for index, manifest in enumerate(experiment.manifests)
            if experiment.row_maps[index].max() >= 0
        }
        make_runs = RunRecords.from_batch if experiment.manifests[0]["format"] == 1 else RunRecords
        for file, manifest_id in self._manifest_id_by_shard.items():
            if manifest_id in indices and (shard := _read_if_valid(file)):
                values = {name: shard[f"values/{name}"] for name in results.arrays}
                results.add_runs(
                    make_runs(indices[manifest_id], shard["points"], shard["seeds"], values)
                )
            elif manifest_id in (None, *indices) and file.suffix == ".npz" and file.exists():
                corrupt_shards.append(file)
        if corrupt_shards:
            warnings.warn(
                f"{len(corrupt_shards)} corrupt shard(s), such as {corrupt_shards[0]}, are "
                "ignored: sweep repeats their runs",
                stacklevel=3,
            )
        if orphans := list(self._find_orphan_shards(experiment.manifests)):
            warnings.warn(
                f"{len(orphans)} shard(s), such as {orphans[0]}, are ignored because their "
                f"{_MANIFEST_NAME} is missing or corrupt: {_REBUILD_HINT}",
                stacklevel=3,
            )
        return corrupt_shards

    def read_seeds(self) -> list[int]:
        """Return every seed that any call requested or that any shard has, in ascending order."""
        files = *self._metadata_directory.glob("seeds-*.npz"), *self._manifest_id_by_shard
        contents = filter(None, (_read_if_valid(file, "seeds") for file in files))
        return sorted({seed for arrays in contents for seed in arrays["seeds"].tolist()})


def load(path: str | os.PathLike[str]) -> "xarray.Dataset":
    """Read the results in a store, whether or not its sweeps have finished.

    Stores of every earlier format can be read. Corrupt result files are skipped with a warning.

    Args:
        path: The directory that was passed to `sweep` or `tune` as `store`.

    Returns:
        A Dataset like that of `sweep`, with every point and seed that any call requested. Seeds
        are in ascending order. The grids of several calls are merged into one grid. If any call
        used `points`, or the merged grid would be mostly empty, the results lie along "point".
        Unfinished runs have `finished` False and missing values.

    Raises:
        FileNotFoundError: If `path` is not a store.
        ValueError: If no `experiment.json` in the store is valid, or its format is too new.

    Examples:
        >>> import tempfile
        >>> import jaxchaos as jc
        >>> with tempfile.TemporaryDirectory() as store:
        ...     _ = jc.sweep(jc.TabularQ(), jc.GridWorld(), seeds=6, episodes=20, store=store)
        ...     results = jc.load(store)
        >>> int(results["finished"].sum())
        6
    """
    store = Store(path)
    if not (manifests := store.read_manifests()):
        if store.read_seeds():
            raise ValueError(
                f"{store.path}/about/{_MANIFEST_NAME} is missing or corrupt: {_REBUILD_HINT}"
            )
        raise FileNotFoundError(f"{store.path} is not a store: it has no about/{_MANIFEST_NAME}")
    results = Results(Experiment(merge_tables(manifests), manifests), store.read_seeds())
    store.load_shards(results)
    return results.to_dataset()


def _read_if_valid(file: Path, *names: str) -> dict[str, Any] | None:
    try:
        return read_arrays(file, *names)
    except (ValueError, FileNotFoundError):
        return None


def _write_json(path: Path, data: Any) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(data, indent=1), encoding="utf-8")
