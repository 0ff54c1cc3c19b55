"""Ensuring that Ctrl-C stops a run, and that a simulator cannot exit the process."""

import _thread
import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

_RETRY_SECONDS = 5


@contextlib.contextmanager
def ensure_interruptible() -> Iterator[None]:
    """Raise a `KeyboardInterrupt` again if it occurs where Python must ignore exceptions.

    JAX's garbage collector callback is such a context.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_hook, has_exited = sys.unraisablehook, threading.Event()

    def raise_interrupt() -> None:
        _thread.interrupt_main()
        while not has_exited.wait(_RETRY_SECONDS):  # Native code can discard an exception too.
            _thread.interrupt_main()

    def handle_unraisable(event: Any) -> None:
        if event.exc_type is KeyboardInterrupt:
            threading.Timer(0.01, raise_interrupt).start()
        else:
            previous_hook(event)

    sys.unraisablehook = handle_unraisable
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook
        has_exited.set()


@contextlib.contextmanager
def convert_exit_to_error() -> Iterator[None]:
    """Raise `RuntimeError` if the enclosed code calls `sys.exit`.

    That call would otherwise end the caller's process without a message, possibly with status 0.
    """
    try:
        yield
    except SystemExit as error:
        raise RuntimeError(f"sys.exit({error.code!r}) was called during the run") from error
