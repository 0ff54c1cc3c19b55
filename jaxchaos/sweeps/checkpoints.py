"""Checkpoints of unfinished batches. A resumed batch gives bitwise identical results."""

import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jaxchaos.backend.jobs import JobRunner
from jaxchaos.core.files import read_arrays, write_arrays

INTERVAL_SECONDS = 30.0  # The minimum interval between two checkpoints of a batch.
_MAX_OVERHEAD_FRACTION = 1 / 50  # The interval grows if writing takes more of a batch's time.

ProgressCallback = Callable[[float], None]


class Checkpoint(NamedTuple):
    """The checkpoint file of one batch. Any worker that can access the store writes it.

    Attributes:
        path: The file, whose name includes a hash of `metadata`.
        metadata: The batch's manifest id, rows and seeds, which determine its results.
        interval_seconds: The minimum time between two writes.
    """

    path: Path
    metadata: dict[str, Any]
    interval_seconds: float

    def restore(self, runner: JobRunner) -> None:
        """Load the saved state into `runner`, if the file exists and is valid."""
        try:
            arrays = read_arrays(self.path)
            runner.restore_state([x for name, x in arrays.items() if name not in self.metadata])
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            pass
        except ValueError:
            warnings.warn(f"{self.path} is corrupt, so its batch restarts", stacklevel=1)

    def wrap_callback(self, runner: JobRunner, callback: ProgressCallback) -> ProgressCallback:
        """Return a progress callback that also saves the state of `runner` periodically."""
        next_write_time = time.monotonic() + self.interval_seconds

        def save_and_report(progress: float) -> None:
            nonlocal next_write_time
            start_time = time.monotonic()
            is_due = progress < 1 and start_time >= next_write_time
            if is_due and os.access(self.path.parents[1] / "about", os.W_OK):
                state = {f"state/{index}": x for index, x in enumerate(runner.serialize_state())}
                write_arrays(self.path, self.metadata | state)
                min_interval = (time.monotonic() - start_time) / _MAX_OVERHEAD_FRACTION
                next_write_time = start_time + max(self.interval_seconds, min_interval)
            callback(progress)

        return save_and_report
