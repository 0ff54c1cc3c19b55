"""Dependency analysis of a jaxpr: forward for what `vmap` batches, backward for what is live."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr


def find_live_inputs(function: Callable[..., Any], *args: Any) -> list[bool]:
    """Return, for each leaf of `args`, whether it survives dead code elimination of `function`."""
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    return _find_read_inputs(jaxpr, [True] * len(jaxpr.outvars), len(jax.tree.leaves(args)))


def find_live_state(step: Callable[[list], list], leaves: list, output_count: int) -> list[int]:
    """Return the indices of the `leaves` that `step` changes and that, over any number of steps,
    affect the first `output_count` of them."""
    jaxpr = jax.make_jaxpr(step)(leaves).jaxpr
    previous, is_live = None, [index < output_count for index in range(len(leaves))]
    while is_live != previous:
        previous, is_read = is_live, _find_read_inputs(jaxpr, is_live, len(leaves))
        is_live = [a or b for a, b in zip(is_live, is_read, strict=True)]
    return [i for i, x in enumerate(jaxpr.invars) if is_live[i] and jaxpr.outvars[i] is not x]


def _find_read_inputs(jaxpr: Any, is_output_used: list[bool], input_count: int) -> list[bool]:
    return dce_jaxpr(jaxpr, is_output_used)[1][-input_count:]  # Constants may precede the inputs.


def find_batched_outputs(function: Callable[[Any], Any], argument: Any) -> tuple[Any, list[bool]]:
    """Return the shapes of `function(argument)`, and for each leaf whether `vmap` may batch it.

    The analysis is conservative: it follows values through `jit` and `while_loop`, and assumes that
    each output of any other operation depends on all of its operands. It takes a fraction of the
    time of `vmap` itself, which retraces a loop for each batched leaf that it finds.
    """
    closed_jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
    return shapes, _propagate(closed_jaxpr, [True] * len(closed_jaxpr.in_avals))


def _propagate(closed_jaxpr: Any, input_flags: list[bool]) -> list[bool]:
    flags = dict(zip(closed_jaxpr.jaxpr.invars, input_flags, strict=True))

    def is_batched(variable: Any) -> bool:
        return not isinstance(variable, core.Literal) and flags.get(variable, False)

    for equation in closed_jaxpr.jaxpr.eqns:
        operands = list(map(is_batched, equation.invars))
        if any(operands) and equation.primitive.name == "jit":
            results = _propagate(equation.params["jaxpr"], operands)
        elif any(operands) and equation.primitive.name == "while":
            results = _propagate_through_loop(operands, **equation.params)
        else:
            results = [any(operands)] * len(equation.outvars)
        flags.update(zip(equation.outvars, results, strict=True))
    return list(map(is_batched, closed_jaxpr.jaxpr.outvars))


def _propagate_through_loop(
    operands: list[bool], cond_jaxpr: Any, cond_nconsts: int, body_jaxpr: Any, body_nconsts: int
) -> list[bool]:
    """Iterate to a fixed point. A batched predicate batches the whole carry."""
    cond_consts, body_consts = operands[:cond_nconsts], operands[cond_nconsts:][:body_nconsts]
    previous, carry = None, operands[cond_nconsts + body_nconsts :]
    while carry != previous:
        (predicate,) = _propagate(cond_jaxpr, cond_consts + carry)
        updates = _propagate(body_jaxpr, body_consts + carry)
        previous, carry = carry, [predicate or a or b for a, b in zip(carry, updates, strict=True)]
    return carry
