"""Conversion and validation of the fields of a `FlowControl`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxchaos.backend.leaves import is_concrete
from jaxchaos.core.components import component
from jaxchaos.core.components.validation import check_number
from jaxchaos.dynamics.signatures import select_parameters
from jaxchaos.envs.chaotic.system import check_output_shape, check_ranges


@component
class MovingSetpoint:
    """Holds a function of time as a static field, where a constant `setpoint` would be traced."""

    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", None) or repr(self.function)


def convert_fields(env: Any) -> dict[str, Any]:
    """Return the fields of `env` that hold arrays or numbers, in canonical form."""
    if not isinstance(env.parameters, Mapping):
        raise TypeError(f"parameters must be a dict of numbers, not {env.parameters!r}")
    return {
        "near": _convert_to_array("near", env.near),
        "setpoint": _convert_setpoint(env.setpoint),
        "process_noise": _convert_to_array("process_noise", env.process_noise),
        "parameters": {
            name: check_number(f"parameters.{name}", value, {})
            if is_concrete(value) and not np.ndim(value)
            else value
            for name, value in env.parameters.items()
        },
    }


def _convert_to_array(name: str, value: Any) -> Any:
    try:
        return None if value is None else (np if is_concrete(value) else jnp).asarray(value, float)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array of numbers, not {value!r}") from None


def _convert_setpoint(value: Any) -> Any:
    if callable(value):
        return value if isinstance(value, MovingSetpoint) else MovingSetpoint(value)
    point = _convert_to_array("setpoint", value)
    return point if point is None or point.ndim else point[None]


def check_fields(env: Any) -> None:
    """Raise `ValueError` if the fields of `env` conflict, or a function returns the wrong shape."""
    size = len(env.start)
    check_ranges("start", env.start, size)
    if not np.isfinite([env.force.low, env.force.high]).all():
        raise ValueError(f"force must have finite bounds, not {env.force}")
    _check_indices("sensors", env.observed_indices, size)
    if env.angles:
        _check_indices("angles", env.angles, size)
    if len(set(env.angles)) < len(env.angles):
        raise ValueError(f"angles must list each coordinate once, not {env.angles}")
    for name in ("near", "setpoint"):
        point = getattr(env, name)
        if isinstance(point, np.ndarray) and not (
            point.shape == (size,) and np.isfinite(point).all()
        ):
            raise ValueError(
                f"{name} must have {size} finite coordinates, as start has, not {point.tolist()}"
            )
    noise = np.asarray(0.0 if env.process_noise is None else env.process_noise)
    if noise.shape not in ((), (size,)) or not (np.isfinite(noise) & (noise >= 0)).all():
        raise ValueError(
            f"process_noise must be a number or {size} numbers, as start has, that are finite and "
            f"at least 0, not {noise.tolist()}"
        )
    _check_goal(env)
    _check_functions(env)


def _check_indices(name: str, indices: tuple[Any, ...], size: int) -> None:
    if not (indices and all(type(index) is int and 0 <= index < size for index in indices)):
        raise ValueError(f"{name} must list coordinates from 0 to {size - 1}, not {indices}")


def _check_goal(env: Any) -> None:
    values = {"setpoint": env.setpoint, "error": env.error, "near": env.near}
    values["period"] = env.period or None
    given = [f"{name}={format_value(x)}" for name, x in values.items() if x is not None]
    if len(given) > 1 and not env.has_natural_target:
        raise ValueError(
            f"{' and '.join(given)} conflict: give either setpoint, or error, or near and period"
        )
    if env.drive_period is not None and not env.is_time_dependent:
        raise ValueError(
            f"drive_period={env.drive_period:g} is given, but field has no parameter named t, "
            "which would receive the time"
        )
    if env.is_driven and env.has_natural_target and env.drive_period is None:
        raise ValueError(
            "field has a parameter t, which receives the time, but drive_period=None: give the "
            "period of the drive, or a setpoint or error as the goal"
        )


def _check_functions(env: Any) -> None:
    size, setpoint_function = len(env.start), getattr(env.setpoint, "function", None)
    functions = [x for x in (env.field, setpoint_function, env.error) if x is not None]
    used_names = {name for x in functions for name in select_parameters(x, env.parameters)}
    if unused_names := sorted(env.parameters.keys() - used_names):
        raise ValueError(
            f"parameters has {unused_names[0]!r}, which is not a parameter of field, setpoint "
            "or error"
        )
    x_description = f"x of {size} coordinates, as in start"
    check_output_shape(
        "FlowControl.field",
        lambda: env.dynamics.field(jnp.zeros(size), jnp.zeros(len(env.force)), jnp.zeros(())),
        size,
        f"{x_description}, and u of {len(env.force)}, as in force",
    )
    if setpoint_function is not None:
        check_output_shape(
            "FlowControl.setpoint",
            lambda: env.bind_time(jnp.zeros(())).get_setpoint(),
            size,
            "the time",
        )
    if env.error is not None:
        check_output_shape(
            "FlowControl.error",
            lambda: env.bind_time(jnp.zeros(()))._evaluate_error(jnp.zeros(size)),
            None,
            x_description,
        )


def format_value(value: Any) -> str:
    """Format a function by its name, and a point with four digits."""
    if callable(value) or isinstance(value, int):
        return getattr(value, "__name__", None) or repr(value)
    # Newton's method leaves a tiny nonzero value where the root is 0.
    numbers = (x if not abs(x) <= 1e-12 else 0 for x in np.ravel(value).tolist())
    return f"[{', '.join(f'{x:.4g}' for x in numbers)}]"
