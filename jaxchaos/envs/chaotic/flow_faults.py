"""The faults of a `FlowControl`: the errors that only simulation reveals."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.envs.chaotic.flow_fields import format_value

_DIVERGENCE_FACTOR = 1e8  # A state has diverged beyond this multiple of the magnitude of `start`.

_DIVERGENCE_MESSAGE = (
    "the state diverged, or field returned a non-finite value: check field, start and force or, if "
    "the flow is stiff there, raise substeps"
)
_DISTANT_TARGET_MESSAGE = (
    "near is far from every fixed point of the unforced flow: move it to one or, if a constant "
    "force must hold that point, pass it as setpoint"
)
_WIDE_WINDOW_MESSAGE = (
    "window contains the whole attractor, so the flow is on target without control: reduce window, "
    "or omit it"
)
_UNREACHABLE_MESSAGE = (
    "setpoint is unreachable, since no constant control input within force holds it: widen force, "
    "move setpoint or, to regulate only some coordinates, pass error instead"
)
_APERIODIC_DRIVE_MESSAGE = "field does not repeat after drive_period: correct drive_period"
_APERIODIC_ANGLE_MESSAGE = (
    "field does not repeat after 2 pi in each of angles: list only angles in radians"
)


def get_fault_flags(env: Any, x: Array) -> dict[str, Array]:
    """Return the faults of the prepared `env` in the state `x`, the most specific first."""
    analysis, flags = env.analysis, {}
    if analysis.is_drive_aperiodic is not None:
        flags[_APERIODIC_DRIVE_MESSAGE] = analysis.is_drive_aperiodic
    if analysis.is_angle_aperiodic is not None:
        flags[_APERIODIC_ANGLE_MESSAGE] = analysis.is_angle_aperiodic.any()
    flags |= env.get_integration_faults()
    max_magnitude = _DIVERGENCE_FACTOR * max(1, np.abs(env.start).max())
    flags[_DIVERGENCE_MESSAGE] = ~(jnp.abs(x) < max_magnitude).all()
    if env.has_natural_target:
        flags[_describe_missing_target(env)] = ~analysis.orbit.is_found
        flags[_DISTANT_TARGET_MESSAGE] = analysis.distance_from_near > env.window
    elif analysis.trim is not None:
        flags[_UNREACHABLE_MESSAGE] = ~analysis.trim.is_equilibrium
    else:
        name = "setpoint" if env.error is None else "error"
        flags[f"{name} returned a non-finite value"] = ~jnp.isfinite(env.compute_error(x)).all()
    flags[_WIDE_WINDOW_MESSAGE] = analysis.enclosing_radius < env.window
    if env.process_noise is not None:  # Noise can carry the state away from the attractor.
        flags[_WIDE_WINDOW_MESSAGE] &= jnp.max(env.process_noise) == 0
    return flags


def _describe_missing_target(env: Any) -> str:
    if env.is_driven:
        return (
            f"the search found no orbit that repeats after {max(env.period, 1)} drive periods and "
            "no fewer: try another period, give near or, if the flow is stiff, raise substeps"
        )
    if env.period:
        return (
            f"the search found no periodic orbit on which the first coordinate peaks {env.period} "
            "times: try another period, give near, raise max_steps or, if the flow is stiff, raise "
            "substeps"
        )
    return (
        "the flow has no fixed point that Newton's method reaches from near or from start: if a "
        "constant force must hold the target, pass it as setpoint"
    )


def add_fault_values(env: Any, message: str) -> str:
    """Return the `message` of a fault of `env`, preceded by the values that caused it."""
    if message == _DISTANT_TARGET_MESSAGE:
        near, fixed_point = format_value(env.near), format_value(env.orbit.points[0])
        return f"the fixed point closest to near={near} is {fixed_point}; {message}"
    if message == _WIDE_WINDOW_MESSAGE:
        radius = float(env.analysis.enclosing_radius)
        return f"the attractor lies within {radius:.3g} of the target; {message}"
    if message == _UNREACHABLE_MESSAGE:
        control, rate = map(format_value, env.analysis.trim[:2])
        return (
            f"at setpoint={format_value(env.setpoint)}, the best input within force={env.force} "
            f"is u={control}, which leaves dx/dt={rate}; {message}"
        )
    if message == _APERIODIC_DRIVE_MESSAGE:
        return f"drive_period={float(env.drive_period):g}, but {message}"
    if message == _APERIODIC_ANGLE_MESSAGE:
        index = env.angles[int(np.argmax(env.analysis.is_angle_aperiodic))]
        return f"angles={env.angles} includes coordinate {index}, but {message}"
    return message
