"""Scheduling of a sweep's batches on local threads, worker processes or the caller's executor."""

import contextlib
import itertools
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import (
    FIRST_COMPLETED,
    CancelledError,
    Executor,
    Future,
    ThreadPoolExecutor,
    wait,
)
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from jaxchaos.backend.leaves import count_bytes
from jaxchaos.backend.platforms import get_local_devices
from jaxchaos.core import resources
from jaxchaos.envs.adapters.python_task import find_python_task
from jaxchaos.sweeps import workers
from jaxchaos.sweeps.batches import BatchJob
from jaxchaos.sweeps.outcomes import Outcome
from jaxchaos.sweeps.planning import Group
from jaxchaos.sweeps.processes import start_worker_processes
from jaxchaos.sweeps.results import Results, RunRecords
from jaxchaos.sweeps.store import Store
from jaxchaos.training.progress import make_progress_bar

_MAX_REMOTE_JOBS = 1024  # Pending on an executor at a time.
_BYTES_PER_PROCESS = 2**29


class _Job(NamedTuple):
    """A batch, with the rows of its manifest's table and the seeds that are not padding."""

    group: Group
    batch: BatchJob
    rows: np.ndarray
    seeds: np.ndarray

    def extract_runs(self, outcome: Outcome) -> RunRecords:
        index = slice(len(self.seeds)), self.batch.config_mask
        values = {name: array[index] for name, array in outcome.to_arrays().items()}
        return RunRecords.from_batch(self.group.manifest_index, self.rows, self.seeds, values)


def run_groups(
    groups: list[Group],
    results: Results,
    store: Store | None,
    executor: Executor | None,
    progress: bool | None,
) -> None:
    """Execute the runs that `results` lacks, and add them to `results` and `store`."""
    finished_count = int(results.is_finished.sum())
    remaining_count = results.run_count - finished_count
    with contextlib.ExitStack() as stack:
        if (
            executor is None
            and remaining_count
            and any(find_python_task(x.loop.env) for x in groups)
        ):
            max_processes = resources.get_free_memory() // _BYTES_PER_PROCESS
            process_count = max(min(resources.count_cores(), remaining_count, max_processes), 1)
            executor = stack.enter_context(start_worker_processes(process_count))
        bar = stack.enter_context(make_progress_bar(progress, results.run_count, finished_count))
        if store:
            stack.callback(store.flush)
        _run_jobs(groups, results, store, executor, bar)


def _generate_jobs(group: Group, results: Results) -> Iterator[_Job]:
    """Yield the batches of `group` that have requested, unfinished runs."""
    for offset in range(0, len(group.rows), group.layout.config_count):
        rows = group.rows[offset : offset + group.layout.config_count]
        result_rows = results.experiment.row_maps[group.manifest_index][rows]
        is_missing = ~results.is_finished[result_rows] & (result_rows >= 0)[:, None]
        missing_columns = np.flatnonzero(is_missing.any(axis=0))
        for start in range(0, len(missing_columns), group.layout.seed_count):
            columns = missing_columns[start : start + group.layout.seed_count]
            config_mask, seeds = is_missing[:, columns].any(axis=1), results.seeds[columns]
            yield _Job(
                group, group.make_batch(offset, config_mask, seeds), rows[config_mask], seeds
            )


def _count_threads(groups: list[Group], devices: list[Any]) -> int:
    if devices[0].platform != "cpu":
        return len(devices)
    # Two threads per core keep it busy while one is in Python, and balance the last batches.
    thread_count = max(len(devices), 2 * resources.count_cores())
    batch_bytes = max(count_bytes(group.compiled_job.programs[0].shapes) for group in groups)
    return max(min(thread_count, resources.get_free_memory() // (2 * batch_bytes)), 1)


def _run_jobs(
    groups: list[Group], results: Results, store: Store | None, executor: Executor | None, bar: tqdm
) -> None:
    """Keep a bounded number of jobs pending, and collect their runs on the calling thread."""
    context, devices = workers.CallerContext.from_current_thread(), get_local_devices()
    thread_count = _count_threads(groups, devices)
    threads, stop_event = ThreadPoolExecutor(thread_count), threading.Event()
    sweep_id = uuid.uuid4()
    partial_run_counts: dict[int, float] = {}  # By job id. The worker threads write it.

    def submit_job(job: _Job) -> Future[Outcome]:
        def report_progress(progress: float) -> None:
            partial_run_counts[id(job)] = progress * len(job.rows) * len(job.seeds)
            if stop_event.is_set():
                raise CancelledError

        group, batch, rows, seeds = job
        checkpoint = store.get_checkpoint(group.manifest_index, rows, seeds) if store else None
        if executor is not None:
            group_id = f"{sweep_id}-{id(group)}"
            return executor.submit(workers.run_remote_batch, context, batch, checkpoint, group_id)
        return threads.submit(
            workers.run_batch,
            context,
            batch,
            checkpoint,
            group.compiled_job,
            devices,
            report_progress,
        )

    jobs = (job for group in groups for job in _generate_jobs(group, results))
    max_pending = 4 * thread_count if executor is None else _MAX_REMOTE_JOBS
    pending: dict[Future[Outcome], _Job] = {}
    finished_count = bar.n
    try:
        while True:
            for job in itertools.islice(jobs, max_pending - len(pending)):
                pending[submit_job(job)] = job
            if not pending:
                return
            completed, _ = wait(pending, timeout=0.2, return_when=FIRST_COMPLETED)
            # Failed jobs come last, so that the others are stored before an error is raised.
            for future in sorted(
                completed, key=lambda x: x.cancelled() or x.exception() is not None
            ):
                if future.cancelled():
                    raise CancelledError("the executor cancelled a job, or was shut down")
                job = pending.pop(future)
                results.add_runs(runs := job.extract_runs(future.result()))
                if store:
                    store.add_runs(runs)
                partial_run_counts.pop(id(job), None)
                finished_count += len(runs.seeds)
            if store:
                store.flush_if_due()
            bar.update(finished_count + int(sum(partial_run_counts.copy().values())) - bar.n)
    finally:
        stop_event.set()
        for future in pending:
            future.cancel()
        threads.shutdown(wait=False)  # Each thread stops after its current XLA call.
