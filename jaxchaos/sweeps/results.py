"""The arrays that collect a sweep's runs as they finish, and their conversion to a Dataset."""

import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxchaos.core.resources import require_memory
from jaxchaos.sweeps.experiments import Experiment

if TYPE_CHECKING:
    import xarray

_FILL_VALUES = {"f": np.nan, "O": ""}  # For unfinished runs, by dtype kind. The default is 0.


def require_result_memory(row_count: int, seed_count: int, bytes_per_run: int) -> None:
    require_memory(
        row_count * seed_count * bytes_per_run,
        f"the results ({row_count:,} points x {seed_count:,} seeds x {bytes_per_run:,} bytes)",
        "use fewer seeds, points, episodes or records, or a budget of steps",
    )


class RunRecords(NamedTuple):
    """Finished runs of one manifest, along the first axis of each array.

    Attributes:
        manifest_index: The index of the manifest in the experiment.
        rows: Each run's row in the manifest's table.
        seeds: Each run's seed.
        values: Each run's variables, by name.
    """

    manifest_index: int
    rows: np.ndarray
    seeds: np.ndarray
    values: dict[str, np.ndarray]

    @classmethod
    def from_batch(
        cls, manifest_index: int, rows: np.ndarray, seeds: np.ndarray, values: dict
    ) -> "RunRecords":
        """Flatten `values`, whose arrays have the shape (seeds, rows, ...)."""
        values = {
            name: x.reshape(len(seeds) * len(rows), *x.shape[2:]) for name, x in values.items()
        }
        return cls(manifest_index, np.tile(rows, len(seeds)), np.repeat(seeds, len(rows)), values)


class Results:
    """The variables of all requested runs.

    Attributes:
        arrays: Each variable, of shape (rows, seeds, ...). Only canonical rows are filled.
        is_finished: Whether each run has been added, of shape (rows, seeds).
        run_count: The number of distinct requested runs.
        fault_free_count: The number of finished runs without a fault.
    """

    def __init__(self, experiment: Experiment, seeds: Sequence[int]) -> None:
        self.experiment, self._variables = experiment, experiment.manifests[0]["variables"]
        shape = len(experiment.table), len(seeds)
        bytes_per_run = sum(
            math.prod(x["shape"]) * np.dtype(x["dtype"]).itemsize for x in self._variables.values()
        )
        require_result_memory(*shape, bytes_per_run)

        self.seeds = np.array(seeds, np.int64)
        self._seed_order = np.argsort(self.seeds)
        self.is_finished = np.zeros(shape, bool)
        self.run_count = len(np.unique(experiment.canonical_rows)) * len(seeds)
        self.fault_free_count = 0
        self.arrays = {
            name: np.full(
                (*shape, *x["shape"]), _FILL_VALUES.get(np.dtype(x["dtype"]).kind, 0), x["dtype"]
            )
            for name, x in self._variables.items()
        }

    def _find_runs(self, runs: RunRecords) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each run's row and column, which are valid only if the run is requested."""
        ranks = np.searchsorted(self.seeds, runs.seeds, sorter=self._seed_order)
        columns = self._seed_order[np.minimum(ranks, len(self.seeds) - 1)]
        rows = self.experiment.row_maps[runs.manifest_index][runs.rows]
        return rows, columns, (rows >= 0) & (self.seeds[columns] == runs.seeds)

    def has_runs(self, runs: RunRecords) -> bool:
        rows, columns, is_requested = self._find_runs(runs)
        return bool((is_requested & self.is_finished[rows, columns]).all())

    def add_runs(self, runs: RunRecords) -> None:
        """Copy in the runs that are requested and not yet finished."""
        rows, columns, is_requested = self._find_runs(runs)
        is_new = is_requested & ~self.is_finished[rows, columns]
        index = rows[is_new], columns[is_new]
        for name, array in self.arrays.items():
            array[index] = runs.values[name] if is_new.all() else runs.values[name][is_new]
        self.is_finished[index] = True
        self.fault_free_count += int((is_new & (runs.values.get("fault", "") == "")).sum())

    def format_first_fault(self) -> str:
        row, column = np.argwhere(self.arrays["fault"] != "")[0]
        labels = self.experiment.table.get_labels(int(row)) | {"seed": self.seeds[column]}
        location = ", ".join(f"{name}={label}" for name, label in labels.items())
        return f"{self.arrays['fault'][row, column]} (at {location})"

    def to_dataset(self) -> "xarray.Dataset":
        import xarray

        table, canonical_rows = self.experiment.table, self.experiment.canonical_rows
        duplicate_rows = np.flatnonzero(canonical_rows != np.arange(len(table)))
        for array in (*self.arrays.values(), self.is_finished):
            array[duplicate_rows] = array[canonical_rows[duplicate_rows]]
        dims, shape = [*table.sizes, "seed"], (*table.sizes.values(), len(self.seeds))
        data = {
            name: ([*dims, *x["dims"]], self.arrays[name].reshape(*shape, *x["shape"]))
            for name, x in self._variables.items()
        }
        data.setdefault("fault", (dims, np.full(shape, "", object)))  # Format 1 lacks it.
        data["finished"] = (dims, self.is_finished.reshape(shape))

        metadata = self.experiment.to_metadata()
        budget, indices = metadata["budget"], np.arange(self.arrays["episode_length"].shape[-1])
        coords = table.get_coordinates() | {"seed": ("seed", self.seeds)}
        if budget["episodes"]:
            coords["episode"] = "episode", indices
        else:
            end_steps = np.minimum((indices + 1) * budget["window"], budget["steps"])
            coords |= {"window": ("window", indices), "step": ("window", end_steps)}
        return xarray.Dataset(data, coords, {"experiment": json.dumps(metadata)})
