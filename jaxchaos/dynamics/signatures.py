"""Calling a user's map or vector field according to the names of its parameters."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxchaos.backend.tracing import check_static_indices, translate_tracer_errors

TIME_PARAMETER = "t"
_FORCE_NAMES = ("u", "force", "forces", "control", "controls", "action", "input", "inputs", "_")
_MIN_SEARCHED_FORCE_COUNT = 16


def get_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the named parameters of `function`, or none if it has no signature."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    return [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]


def has_time_parameter(function: Callable[..., Any], parameters: Mapping[str, Any]) -> bool:
    """Return whether `function` has a parameter `t` to which `parameters` gives no value."""
    return TIME_PARAMETER in {x.name for x in get_parameters(function)} - parameters.keys()


def select_parameters(
    function: Callable[..., Any], parameters: Mapping[str, Any]
) -> dict[str, Any]:
    """Return those of `parameters` that `function` accepts as keyword arguments."""

    def is_accepted(name: str) -> bool:
        try:
            inspect.signature(function).bind_partial(**{name: None})
        except (TypeError, ValueError):
            return False
        return True

    return {name: value for name, value in parameters.items() if is_accepted(name)}


def call_with_time(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    time: Any,
    parameters: Mapping[str, Any],
) -> Any:
    """Call `function` with the positional `arguments`, the `parameters` that it accepts, and `time`
    for a parameter named `t` in any position."""
    keywords = select_parameters(function, parameters)
    if not has_time_parameter(function, parameters):
        return function(*arguments, **keywords)
    declared = get_parameters(function)
    index = [x.name for x in declared].index(TIME_PARAMETER)
    if index > len(arguments) or declared[index].kind == inspect.Parameter.KEYWORD_ONLY:
        return function(*arguments, **keywords, t=time)
    return function(*arguments[:index], time, *arguments[index:], **keywords)


def wrap_user_function(function: Callable[..., Any], x0: Any) -> Callable[[Any, Any], Any]:
    """Return `function` as a function of `(state, time)`.

    A parameter named `t` receives the time, and the first other one the state. A further required
    parameter must be named as a force, and receives zeros.
    """
    parameters = get_parameters(function)
    state_name = next((x.name for x in parameters if x.name != TIME_PARAMETER), None)
    required_names = [x.name for x in parameters if x.default is x.empty]
    force_names = [name for name in required_names if name not in (state_name, TIME_PARAMETER)]
    for name in force_names:
        if name not in _FORCE_NAMES:
            raise ValueError(
                f"the function's parameter {name!r} has no value. Its first parameter, "
                f"{state_name!r}, receives the state, one named 't' the time, and one named 'u' or "
                "'force' zeros: rename it, or bind it with functools.partial"
            )

    def call_function(state: Any, time: Any, force_count: int) -> Any:
        if state_name is None:
            return function(state)
        values = {state_name: state, TIME_PARAMETER: time}
        values |= {name: jnp.zeros(force_count) for name in force_names}
        arguments = {x.name: values.get(x.name, x.default) for x in parameters}
        bound = inspect.BoundArguments(inspect.signature(function), arguments)  # type: ignore[arg-type]
        return function(*bound.args, **bound.kwargs)

    # A signature does not give the length of the force, so use the smallest one that traces.
    state_size = sum(map(jnp.size, jax.tree.leaves(x0)))
    max_force_count = max(min(state_size, 256), _MIN_SEARCHED_FORCE_COUNT) if force_names else 1
    errors = []
    for force_count in range(1, max_force_count + 1):
        try:
            with translate_tracer_errors("the function"), check_static_indices():
                jax.eval_shape(
                    lambda x, count=force_count: call_function(x, jnp.zeros(()), count), x0
                )
        except (IndexError, TypeError, ValueError) as error:
            errors.append(error)
        else:
            return lambda state, time: call_function(state, time, force_count)
    if isinstance(errors[0], IndexError):
        raise ValueError(f"the function indexes an array out of bounds: {errors[0]}") from errors[0]
    raise errors[0]
