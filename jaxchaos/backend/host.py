"""Running small programs on the host, one call at a time."""

import contextlib
import os
from typing import Any

import jax
from jax._src import xla_bridge

_has_inherited_runtime = False


def get_host_device() -> Any:
    """Return the value of `jax.default_device` for such programs, which is None for the default.

    It selects the CPU, whose latency is lowest, unless the caller has chosen another device.
    """
    if (device := jax.default_device.value) is None and jax.default_backend() != "cpu":
        with contextlib.suppress(RuntimeError):  # `jax_platforms` may exclude the CPU.
            return jax.local_devices(backend="cpu")[0]
    return device


def has_inherited_runtime() -> bool:
    """Return whether this process was forked after JAX's runtime and this module were loaded.

    A forked process lacks the runtime's threads, so a computation in it can deadlock.
    """
    return _has_inherited_runtime


def _record_fork() -> None:
    global _has_inherited_runtime
    _has_inherited_runtime = bool(getattr(xla_bridge, "_backends", None))


if hasattr(os, "register_at_fork"):  # Not on Windows.
    os.register_at_fork(after_in_child=_record_fork)
