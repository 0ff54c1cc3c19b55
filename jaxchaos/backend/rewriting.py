"""Replacing equations of a jaxpr, at any depth, with equivalent code."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

# Returns a function of the equation's operands that replaces it, or None to keep the equation.
RewriteRule = Callable[[Any], Callable[..., Any] | None]


def transform_equations(program: Any, rule: RewriteRule) -> Any:
    """Apply `rule` to each equation of `program`, a jaxpr or any other parameter of an equation.

    Whatever `rule` leaves unchanged is returned as the same object, so JAX's caches still hit.
    """
    if isinstance(program, tuple):
        items = [transform_equations(item, rule) for item in program]
        if _has_same_items(items, program):
            return program
        return type(program)(*items) if hasattr(program, "_fields") else tuple(items)
    if isinstance(program, core.Jaxpr):
        equations = [_transform_equation(equation, rule) for equation in program.eqns]
        return (
            program if _has_same_items(equations, program.eqns) else program.replace(eqns=equations)
        )
    if isinstance(program, core.ClosedJaxpr):
        inner = transform_equations(program.jaxpr, rule)
        return program if inner is program.jaxpr else program.replace(jaxpr=inner)
    return program


def _transform_equation(equation: Any, rule: RewriteRule) -> Any:
    if replacement := rule(equation):
        operands = (variable.aval for variable in equation.invars)
        (call,) = jax.make_jaxpr(jax.jit(replacement))(*operands).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)
    params = {name: transform_equations(value, rule) for name, value in equation.params.items()}
    is_unchanged = _has_same_items(params.values(), equation.params.values())
    return equation if is_unchanged else equation.replace(params=params)


def _has_same_items(first: Any, second: Any) -> bool:
    return all(a is b for a, b in zip(first, second, strict=True))
