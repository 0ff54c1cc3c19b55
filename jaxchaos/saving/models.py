"""Saving and loading a fitted model. docs/reference/formats.md specifies the file format."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxchaos.core.components import require_component
from jaxchaos.core.components.decorator import get_class_name
from jaxchaos.core.components.serialization import deserialize, serialize
from jaxchaos.dynamics.identification.model import ReservoirModel
from jaxchaos.saving.archives import read_archive, write_archive

MODEL_FORMAT = 1


def save_model(model: ReservoirModel, path: str | os.PathLike[str]) -> None:
    """Write a fitted model to one `.npz` file, which contains only arrays and JSON.

    Args:
        model: A single model from `fit_model`, not a batch.
        path: The output file. An existing file is replaced, and no extension is added.

    Raises:
        TypeError: If `model` is not a `ReservoirModel`.
        ValueError: If `model` is a batch of models.

    Examples:
        >>> import pathlib, tempfile
        >>> import numpy as np
        >>> import jaxchaos as jc
        >>> model = jc.fit_model(np.sin(np.arange(200) / 3), units=0)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     jc.save_model(model, pathlib.Path(directory, "model.npz"))
    """
    require_component("model", model, ReservoirModel)
    if np.ndim(model.dt):
        raise ValueError(f"model is a batch of shape {np.shape(model.dt)}: save one model per file")
    arrays: dict[str, np.ndarray] = {}
    header = {"kind": "model", "format": MODEL_FORMAT, "model": serialize(model, arrays)}
    write_archive(Path(path).expanduser(), header, arrays)


def load_model(path: str | os.PathLike[str]) -> ReservoirModel:
    """Read a model that `save_model` or `jaxchaos fit` wrote. The file contains no code.

    Args:
        path: The file to read.

    Returns:
        The model, whose forecasts equal those of the saved one.

    Raises:
        ValueError: If the file is damaged, is not a saved model, or has a newer format.

    Examples:
        >>> import pathlib, tempfile
        >>> import numpy as np
        >>> import jaxchaos as jc
        >>> model = jc.fit_model(np.sin(np.arange(200) / 3), units=0)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "model.npz")
        ...     jc.save_model(model, path)
        ...     loaded = jc.load_model(path)
        >>> loaded.validation_error == model.validation_error
        True
    """
    path = Path(path).expanduser()
    header, arrays = read_archive(path, "model", MODEL_FORMAT)
    try:
        return _build_model(header["model"], arrays)
    except KeyError as error:
        raise ValueError(f"{path} is corrupt: it has no entry {error}") from error
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is corrupt: {error}") from error


def _build_model(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> ReservoirModel:
    """Deserialise the model, and trace one step to verify that its arrays fit each other."""
    if description["@class"] != get_class_name(ReservoirModel):
        raise ValueError(f"its model has the class {description['@class']!r}")
    model = deserialize(description, arrays)
    state, control = model.initial_states[0], model.input_range[0]
    jax.eval_shape(lambda: model.observe(model.step(state, control)))
    return model
