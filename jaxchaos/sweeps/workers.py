"""Execution of one batch on a worker thread, process or machine, with the caller's JAX settings."""

import collections
import contextlib
import functools
import importlib.metadata
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxchaos
from jaxchaos.backend.blas import limit_blas_threads
from jaxchaos.backend.jobs import CompiledJob, JobRunner
from jaxchaos.backend.platforms import get_local_devices
from jaxchaos.backend.primitives import HOST_ONLY_PRIMITIVE
from jaxchaos.backend.tracing import Program, ensure_fresh_traces
from jaxchaos.envs.adapters.python_task import find_python_task
from jaxchaos.sweeps.batches import BatchJob
from jaxchaos.sweeps.checkpoints import Checkpoint, ProgressCallback
from jaxchaos.sweeps.outcomes import (
    STANDARD_VARIABLES,
    Measure,
    Outcome,
    apply_measure,
    compute_outcome,
    make_outcome,
)
from jaxchaos.training.host_loop import train_on_host
from jaxchaos.training.job import TrainingJob
from jaxchaos.training.run import FIRST_FAULT, HEALTHY, Run
from jaxchaos.training.seeds import make_key

_JAX_SETTINGS = (
    "enable_x64",
    "threefry_partitionable",
    "default_prng_impl",
    "default_matmul_precision",
)

_active_batch_counts = collections.Counter[Any]()  # By device, guarded by `_device_released`.
_device_released = threading.Condition()
_tracing_lock = threading.Lock()


class CallerContext(NamedTuple):
    """The caller's configuration. It is sent with each job, as JAX's settings are thread-local."""

    jax_settings: dict[str, Any]
    platform: str
    versions: dict[str, str]

    @classmethod
    def from_current_thread(cls) -> "CallerContext":
        jax_settings = {name: getattr(jax.config, f"jax_{name}") for name in _JAX_SETTINGS}
        return cls(jax_settings, get_local_devices()[0].platform, get_versions())

    @contextlib.contextmanager
    def apply_settings(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, value in self.jax_settings.items():
                stack.enter_context(getattr(jax, name)(value))
            yield

    def __reduce__(self) -> tuple[Any, ...]:
        return _deserialize_context, tuple(self)


def _deserialize_context(*fields: Any) -> CallerContext:
    """Unpickle a `CallerContext`, and let this process share a GPU with other processes.

    By default each process reserves 75% of a GPU's memory. JAX reads this variable when it creates
    its first array, possibly while a batch is unpickled, so the context is a job's first argument.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return CallerContext(*fields)


@functools.cache
def get_versions() -> dict[str, str]:
    """Return the versions of the packages that affect the results."""
    return {"jaxchaos": jaxchaos.__version__, "jax": jax.__version__} | {
        name: importlib.metadata.version(name) for name in ("jaxlib", "optax")
    }


def check_executor(executor: Any) -> None:
    if not isinstance(executor, Executor | None):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, not {executor!r}: "
            "for Dask, pass client.get_executor()"
        )
    context = isinstance(executor, ProcessPoolExecutor) and getattr(executor, "_mp_context", None)
    if context and context.get_start_method() == "fork":
        raise ValueError(
            "executor forks its workers, and JAX deadlocks in a forked process: create it with "
            'mp_context=multiprocessing.get_context("spawn")'
        )


def run_batch(
    context: CallerContext,
    batch: BatchJob,
    checkpoint: Checkpoint | None,
    compiled_job: CompiledJob,
    devices: list[Any],
    callback: ProgressCallback = lambda progress: None,
) -> Outcome:
    """Run `batch` to completion on one of `devices`, starting from its checkpoint if it has one."""
    with context.apply_settings(), _allocate_device(devices) as device:
        runner = JobRunner(compiled_job, batch, device)
        if checkpoint:
            checkpoint.restore(runner)
            callback = checkpoint.wrap_callback(runner, callback)
        return jax.device_get(runner.run_to_end(callback))


def run_remote_batch(
    context: CallerContext, batch: BatchJob, checkpoint: Checkpoint | None, group_id: str
) -> Outcome:
    """Run `batch` on an executor's worker, which traces it once for each `group_id`."""
    if get_versions() != context.versions:
        raise ValueError(f"a worker has {get_versions()}, but the caller has {context.versions}")
    if find_python_task(batch.loop.env):
        with context.apply_settings(), jax.default_device(jax.devices("cpu")[0]):
            return _compute_host_outcome(run_on_host(batch), batch.measure)
    if context.platform not in ("cpu", jax.default_backend()):
        raise ValueError(
            f"the sweep was planned for a {context.platform}, which a worker lacks: call it under "
            'jax.default_device(jax.devices("cpu")[0])'
        )
    devices = jax.local_devices(backend=context.platform)
    with _tracing_lock, context.apply_settings(), jax.default_device(devices[0]):
        if not (cache_entry := _get_cache_entry(group_id)):
            cache_entry.append(CompiledJob(batch))
    return run_batch(context, batch, checkpoint, cache_entry[0], devices)


def run_on_host(batch: BatchJob) -> Run:
    """Train the single run of a batch on a `PythonTask`. A simulator's error becomes a fault."""
    job = TrainingJob(batch.make_loop(batch.field_values), make_key(batch.seeds))
    with limit_blas_threads():  # This also applies to the simulator's linear algebra.
        return train_on_host(job)[0]


def _compute_host_outcome(run: Run, measure: Measure) -> Outcome:
    """Return the outcome of a run on a `PythonTask`, with leading axes (1, 1)."""
    with ensure_fresh_traces(run, measure):
        program = Program(functools.partial(compute_outcome, measure=measure), run)
    if program.calls_lapack and HOST_ONLY_PRIMITIVE not in program.fingerprint.primitives:
        outcome = program(run)  # Only a `Program` avoids the deadlock of batched LAPACK calls.
    else:
        outcome = _measure_eagerly(run, measure, program.shapes)
    return jax.tree.map(lambda x: np.asarray(x)[None, None], outcome)


def _measure_eagerly(run: Run, measure: Measure, shapes: Outcome) -> Outcome:
    """Call `measure` outside any trace, so that it can evaluate the run on its simulator."""
    status, messages = int(run.status), run.messages
    names = shapes.values.keys() - {*STANDARD_VARIABLES, *run.records}
    measures = {name: np.zeros(shapes.values[name].shape) for name in names}
    try:
        if status == HEALTHY:
            with limit_blas_threads():
                measures = jax.block_until_ready(apply_measure(run, measure))
    except Exception as error:
        status, messages = FIRST_FAULT, (f"in measure, {type(error).__name__}: {error}",)
    return make_outcome(run, measures, status, messages)


@functools.lru_cache(maxsize=128)
def _get_cache_entry(group_id: str) -> list[CompiledJob]:
    """Return the initially empty list in which this worker caches the programs of a group."""
    return []


@contextlib.contextmanager
def _allocate_device(devices: list[Any]) -> Iterator[Any]:
    """Allocate the least loaded device. An accelerator runs one batch at a time in a process."""
    with _device_released:
        _device_released.wait_for(
            lambda: any(x.platform == "cpu" or not _active_batch_counts[x] for x in devices)
        )
        _active_batch_counts[device := min(devices, key=_active_batch_counts.__getitem__)] += 1
    try:
        yield device
    finally:
        with _device_released:
            _active_batch_counts[device] -= 1
            _device_released.notify_all()
