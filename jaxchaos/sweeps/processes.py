"""Worker processes for sweeps on a `PythonTask`.

Each worker imports this module first, so it must not import JAX: a worker must detect the exit of
its parent even during startup.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from multiprocessing import resource_tracker
from typing import Any

import psutil

_PARENT_POLL_SECONDS = 0.2
_HAS_SIGNAL_MASKS = hasattr(signal, "pthread_sigmask")  # Not on Windows.


@contextlib.contextmanager
def start_worker_processes(worker_count: int) -> Iterator[Executor]:
    """Start new processes, which import the current code and exit with the context or parent."""
    import loky

    if _HAS_SIGNAL_MASKS:
        resource_tracker.ensure_running()  # Starting it later would reset the signal mask.
    processes = loky.ProcessPoolExecutor(
        worker_count,
        initializer=_initialize_worker,
        initargs=(os.getpid(),),
        env={"JAX_PLATFORMS": "cpu"},
    )
    with _QueueingExecutor(processes, worker_count) as executor:
        try:
            yield executor
        except BaseException:
            executor.shutdown(wait=False, cancel_futures=True)
            processes.shutdown(kill_workers=True)
            raise
    processes.shutdown()


class _QueueingExecutor(ThreadPoolExecutor):
    """An executor that queues jobs itself, and forwards one only when a process is idle.

    loky's `shutdown(kill_workers=True)` crashes if one of its futures was cancelled or, before
    3.7, is still queued. The futures of this executor can be cancelled safely.
    """

    def __init__(self, processes: Executor, worker_count: int) -> None:
        # These threads spawn the workers, which inherit their signal mask. So Ctrl-C, which a
        # terminal sends to every process, cannot interrupt a worker while it starts.
        super().__init__(worker_count, initializer=_set_sigint_blocked, initargs=(True,))
        self._processes = processes

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(lambda: self._processes.submit(function, *args, **kwargs).result())


def _set_sigint_blocked(is_blocked: bool) -> None:
    if _HAS_SIGNAL_MASKS:
        action = signal.SIG_BLOCK if is_blocked else signal.SIG_UNBLOCK
        signal.pthread_sigmask(action, [signal.SIGINT])


def _initialize_worker(parent_pid: int) -> None:
    # The parent handles Ctrl-C. Unlike SIG_IGN, a handler is not inherited by subprocesses.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    _set_sigint_blocked(False)
    threading.Thread(target=_wait_for_parent_and_exit, args=(parent_pid,), daemon=True).start()


def _wait_for_parent_and_exit(parent_pid: int) -> None:
    """Wait for the parent to exit, then kill this process and the simulator's subprocesses."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_PARENT_POLL_SECONDS)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(1)
