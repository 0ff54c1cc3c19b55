"""Importing optional dependencies."""

import importlib
from types import ModuleType


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an error that names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this feature requires {module}: run `pip install {module}`, "
            f'or `pip install ".[{extra}]"` in a checkout of jaxchaos',
            name=module,
        ) from error
