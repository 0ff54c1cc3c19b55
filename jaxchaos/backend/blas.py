"""Limiting the threads of the BLAS library that JAX calls on the CPU."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

_blas_lock = threading.Lock()
# A stack with an entry for each active context. The first holds the counts from before the limit.
_saved_thread_counts: list[list[int]] = []


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, until the last Python thread that needs the limit has exited.

    JAX's factorisations on the CPU call SciPy's BLAS. Its threads would contend with those of a
    sweep, and make the rounding depend on the number of cores.
    """
    libraries = _get_blas_libraries()
    with _blas_lock:
        _saved_thread_counts.append([library.get_num_threads() for library in libraries])
    try:
        with _blas_lock:
            _set_blas_threads([1] * len(libraries))
        yield
    finally:
        with _blas_lock:
            thread_counts = _saved_thread_counts.pop()
            if not _saved_thread_counts:
                _set_blas_threads(thread_counts)


def _set_blas_threads(thread_counts: list[int]) -> None:
    """Set each library's thread count, from any Python thread.

    From threadpoolctl 3.8 on, the first Python thread to set an OpenBLAS limit owns it, and calls
    from other threads are ignored. Ownership is therefore cleared before and after.
    """
    for library, thread_count in zip(_get_blas_libraries(), thread_counts, strict=True):
        if library.get_num_threads() != thread_count:
            clear_owner = getattr(library, "clear_controlling_thread", lambda force: None)
            clear_owner(force=True)
            library.set_num_threads(thread_count)
            clear_owner(force=True)


@functools.cache
def _get_blas_libraries() -> Any:
    import scipy.linalg  # noqa: F401  threadpoolctl detects only loaded libraries.
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
