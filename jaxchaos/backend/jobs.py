"""Running a long computation as three programs, so that control returns to Python between calls.

A job is a pytree that implements this protocol:

    setup, state = job.start()
    state, progress = setup.advance(state, chunk_count, chunk_length)  # Until progress is 1.
    result = setup.finalize(state)

Between calls, the host can report progress, write a checkpoint or handle Ctrl-C.
"""

import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxchaos.backend.leaves import count_bytes, is_key, to_numpy
from jaxchaos.backend.tracing import Program, ensure_fresh_traces, get_shape_struct

CHUNK_LENGTH = 128  # The maximum number of loop iterations per batch of random numbers.

_SWEEP_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    # A sweep already runs a thread on each core, and XLA's parallel tasks would contend with them.
    "cpu": {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"},
}
# From the jaxpr of `start` and a platform to the `advance` and `finalize` programs. An entry exists
# for as long as JAX caches that jaxpr.
_program_cache = weakref.WeakKeyDictionary[Any, Any]()
_precompiled_functions = weakref.WeakSet[Any]()


class CompiledJob:
    """The programs shared by all jobs with the same code and shapes as `job`.

    Attributes:
        programs: The `start`, `advance` and `finalize` programs.
        chunks_per_call: The current estimate of the chunk count that gives a call of `advance` its
            target duration.
    """

    def __init__(self, job: Any) -> None:
        with ensure_fresh_traces(job):
            start = Program(type(job).start, job)
            by_platform = _program_cache.setdefault(start.jaxpr.jaxpr, {})
            if start.platform not in by_platform:
                setup, state = start.shapes
                programs = (
                    Program(type(setup).advance, setup, state, np.int32(0), np.int32(0), donate=1),
                    Program(type(setup).finalize, setup, state),
                )
                by_platform[start.platform] = [
                    x.copy_for_platform(start.platform) for x in programs
                ]
        self.programs = [start, *by_platform[start.platform]]
        self.chunks_per_call = 2
        self._lock, self._programs_by_device = threading.Lock(), dict[Any, list[Program]]()

    @property
    def unhashable_inputs(self) -> set[str]:
        """The union of `Fingerprint.unhashable_inputs` over the programs."""
        return {kind for program in self.programs for kind in program.fingerprint.unhashable_inputs}

    def compile_for_device(self, device: Any) -> list[Program]:
        """Compile the programs for `device` with a sweep's options, once across all threads."""
        with self._lock:
            if device not in self._programs_by_device:
                programs = [x.copy_for_platform(device.platform) for x in self.programs]
                executables = _compile_concurrently(
                    programs,
                    sharding=jax.device_put(0, device).sharding,
                    options=_SWEEP_COMPILER_OPTIONS.get(device.platform),
                )
                for program, executable in zip(programs, executables, strict=True):
                    program.flat_function = executable
                self._programs_by_device[device] = programs
            return self._programs_by_device[device]

    def compile_for_default_device(self) -> list[Program]:
        """Compile the programs for a single run. JAX's own cache holds the executables."""
        _compile_concurrently(
            [x for x in self.programs if x.flat_function not in _precompiled_functions]
        )
        _precompiled_functions.update(program.flat_function for program in self.programs)
        return self.programs


class FlatJobState:
    """A job's setup and state as lists of leaves. Flattening costs more than a loop iteration."""

    def __init__(self, setup: Any, state: Any) -> None:
        self.setup, self._setup_leaves = setup, jax.tree.leaves(setup)
        self._leaves, self._structure = jax.tree.flatten(state)

    @property
    def state(self) -> Any:
        return jax.tree.unflatten(self._structure, self._leaves)

    def call_program(self, program: Program, *args: Any) -> list[Any]:
        """Return the leaves of `program(setup, state, *args)`."""
        return program.call_flat(*self._setup_leaves, *self._leaves, *args)

    def update_state(self, program: Program, *args: Any) -> Any:
        """Call a `program` that returns `(state, value)`, keep the state, and return the value."""
        *self._leaves, value = self.call_program(program, *args)
        return value


class JobRunner(FlatJobState):
    """A started job, which runs on `device` or, if that is None, on JAX's default device."""

    def __init__(self, compiled_job: CompiledJob, job: Any, device: Any = None) -> None:
        self._compiled_job = compiled_job
        start, self._advance, self._finalize = (
            compiled_job.compile_for_device(device)
            if device
            else compiled_job.compile_for_default_device()
        )
        # The compiled call transfers Python numbers and NumPy arrays itself, ten times as fast.
        job = jax.tree.map(
            lambda leaf: jax.device_put(leaf, device) if isinstance(leaf, jax.Array) else leaf, job
        )
        super().__init__(*start(job))

    def advance(self, chunk_count: int, chunk_length: int = CHUNK_LENGTH) -> Any:
        """Run at most `chunk_count * chunk_length` iterations. Return the progress, from 0 to 1."""
        return self.update_state(self._advance, np.int32(chunk_count), np.int32(chunk_length))

    def serialize_state(self) -> list[np.ndarray]:
        """Return the bytes of each leaf of the state, which NumPy can save for any dtype."""
        return [to_numpy(leaf).reshape(-1).view(np.uint8) for leaf in self._leaves]

    def restore_state(self, snapshot: list[np.ndarray]) -> None:
        """Replace the state by `snapshot`, the result of `serialize_state` for an equal job."""

        def restore_leaf(data: np.ndarray, leaf: Any) -> Any:
            template = jax.random.key_data(leaf) if is_key(leaf) else leaf
            array = jax.device_put(
                data.view(template.dtype).reshape(template.shape), template.sharding
            )
            return jax.random.wrap_key_data(array, dtype=leaf.dtype) if is_key(leaf) else array

        self._leaves = [restore_leaf(*pair) for pair in zip(snapshot, self._leaves, strict=True)]

    def run_to_end(
        self,
        report_progress: Callable[[float], None] = lambda progress: None,
        progress_per_call: float | None = None,
    ) -> Any:
        """Run the job and return its result, which does not depend on the length of the calls.

        Args:
            report_progress: Receives the progress, from 0 to 1, after each call.
            progress_per_call: Calls are shortened, down to one chunk, to make about this much
                progress each. With None, only their duration limits them.
        """
        # On the CPU a call may copy the state, so the target duration grows with the state's size.
        is_on_cpu = next(iter(self._leaves[-1].devices())).platform == "cpu"
        target_seconds = min(0.02 + count_bytes(self._leaves) / 4e7, 1) if is_on_cpu else 0.2
        progress = 0.0
        if progress_per_call:
            self._compiled_job.chunks_per_call = 1
        while progress < 1:
            start_time, chunk_count = time.perf_counter(), self._compiled_job.chunks_per_call
            previous_progress, progress = progress, float(self.advance(chunk_count))
            max_growth = 4 if progress < 1 else 1  # The last call may have stopped early.
            growth = min(target_seconds / (time.perf_counter() - start_time), max_growth)
            if progress_per_call and progress > previous_progress:
                growth = min(growth, progress_per_call / (progress - previous_progress))
            self._compiled_job.chunks_per_call = int(np.clip(chunk_count * growth, 1, 2**16))
            report_progress(progress)
        return jax.tree.unflatten(self._finalize.structure, self.call_program(self._finalize))


def run_to_completion(job: Any) -> Any:
    """Run all three stages of `job` as one pure function, which the caller can trace."""
    setup, state = job.start()
    return setup.finalize(setup.advance(state, np.iinfo(np.int32).max, CHUNK_LENGTH)[0])


def _compile_concurrently(
    programs: list[Program], sharding: Any = None, options: Any = None
) -> list[Any]:
    lowered_programs = (
        program.flat_function.lower(
            *(get_shape_struct(aval, sharding) for aval in program.jaxpr.in_avals)
        )
        for program in programs
    )
    executor = ThreadPoolExecutor()
    try:
        return list(executor.map(lambda lowered: lowered.compile(options), lowered_programs))
    finally:
        executor.shutdown(wait=False)  # So that Ctrl-C does not wait for the compiler.
