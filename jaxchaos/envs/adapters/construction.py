"""Guards around the constructors of third-party environments."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


@contextlib.contextmanager
def translate_constructor_errors(library: str, env_id: Any, options: Any) -> Iterator[None]:
    """Re-raise any exception as a `ValueError` that names the environment, options and cause."""
    try:
        yield
    except Exception as error:
        name = getattr(env_id, "__name__", env_id)
        arguments = f" with {dict(options)}" if options else ""
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"{library} cannot make {name!r}{arguments}: {cause}") from error


def check_no_imports(env_id: str, options: Mapping[str, Any]) -> None:
    """Reject an id or option that would make Gymnasium import a module.

    `gymnasium.make("module:Name")` imports `module`, and a registered wrapper may forward any of
    its options to that call. Ids and options can come from saved runs and experiment files, which
    must not execute code. Other strings with a colon, such as "localhost:5555", are accepted.
    """
    if ":" in env_id:
        module, _, name = env_id.partition(":")
        raise ValueError(f"import {module} yourself, and give the id as {name!r}")
    for option, value in options.items():
        for text in _iterate_strings(value):
            prefix, colon, _ = text.partition(":")
            if colon and _import_would_execute_code(module := prefix.strip()):
                raise ValueError(
                    f"option {option!r} of {env_id!r} contains {text!r}, from which Gymnasium "
                    f"could import the module {module}: if you trust it, import {module} yourself "
                    "first"
                )


def _iterate_strings(value: Any) -> Iterator[str]:
    """Yield every string in a nested structure, including mapping keys and array elements."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
        value = value.tolist()
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _iterate_strings(list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_strings(item)


def _import_would_execute_code(module: str) -> bool:
    """Return whether `module` is installed and not yet imported. This check imports nothing."""
    package, dot, _ = module.partition(".")
    if not package or module in sys.modules or module == "http":  # The scheme of a URL.
        return False
    if package in sys.modules:
        return True
    spec = importlib.util.find_spec(package)  # For a dotted name, it would import the parents.
    # A namespace package, such as a plain directory, has no origin and no code of its own.
    return spec is not None and (spec.origin is not None or bool(dot))
