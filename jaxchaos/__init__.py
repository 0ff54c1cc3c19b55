"""Reinforcement learning whose exploration adjusts itself, in JAX."""

import importlib
import sys
from typing import Any

import lazy_loader

from jaxchaos.core.gymnasium_ids import register_tasks
from jaxchaos.core.interrupts import ensure_interruptible

__version__ = "0.3.0"

# Each name in __init__.pyi is imported on first use, so that the CLI starts without loading JAX.
_load_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


@ensure_interruptible()
def __getattr__(name: str) -> Any:
    attribute = _load_attribute(name)
    _register_cache_token()
    register_tasks()  # Gymnasium may have been imported after this package.
    return attribute


def _register_cache_token() -> None:
    """Import `backend.tracing` as soon as JAX is loaded.

    That import adds an item to the key of JAX's caches. If it first happened inside a user's `jit`,
    the second call of that function would compile again.
    """
    if "jax" in sys.modules:
        importlib.import_module("jaxchaos.backend.tracing")


_register_cache_token()
register_tasks()
