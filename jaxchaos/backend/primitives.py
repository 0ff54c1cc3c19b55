"""Identity primitives that attach a rule or a tag to a value in a traced program."""

from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

HOST_ONLY_PRIMITIVE = "beyond_jax"  # Stores hash the names of primitives, so these are fixed.


def _make_identity_primitive(primitive_name: str) -> Any:
    primitive = core.Primitive(primitive_name)
    primitive.def_impl(lambda x, **params: x)
    primitive.def_abstract_eval(lambda x, **params: x)
    mlir.register_lowering(primitive, lambda context, x, **params: [x])
    batching.defvectorized(primitive)
    return primitive


def prevent_reverse_mode(tree: Any) -> Any:
    """Return `tree`, with a transpose rule that raises `ValueError`.

    Applied to a loop's outputs, it is transposed before the loop is, wherever `jit` and `grad`
    are nested. JAX's own error would advise rewriting a `while_loop` that the user never wrote.
    """

    def mark_leaf(leaf: Any) -> Any:
        is_traced = isinstance(leaf, jax.core.Tracer)
        is_differentiable = is_traced and jnp.issubdtype(leaf.dtype, jnp.inexact)
        return _forward_only.bind(leaf) if is_differentiable else leaf

    return jax.tree.map(mark_leaf, tree)


def _raise_on_transpose(*args: Any) -> NoReturn:
    raise ValueError(
        "train and evaluate do not support reverse-mode differentiation (jax.grad, jax.jacrev, "
        "jax.vjp), because their loop has a dynamic trip count: use jax.jacfwd or jax.jvp"
    )


_forward_only = _make_identity_primitive("forward_only")
ad.deflinear2(_forward_only, _raise_on_transpose)


def mark_host_only(value: Array, reason: str) -> Array:
    """Return a value like `value` that can be traced, but raises `TypeError(reason)` if it is
    evaluated, compiled or batched."""
    return _host_only.bind(value, reason=reason)


def _raise_host_only(*args: Any, reason: str, **options: Any) -> NoReturn:
    raise TypeError(reason)


_host_only = _make_identity_primitive(HOST_ONLY_PRIMITIVE)
_host_only.def_impl(_raise_host_only)
mlir.register_lowering(_host_only, _raise_host_only)
batching.fancy_primitive_batchers[_host_only] = _raise_host_only


def mark_with_tag(value: Array, tag: Hashable) -> Array:
    """Return the integer array `value`, tagged for an enclosing `collect_tagged_values`."""
    return _tagged.bind(value, name=tag)


def collect_tagged_values(function: Callable[[], Any]) -> tuple[Any, list[tuple[Any, Array]]]:
    """Return `function()`, and each `(tag, value)` that it passed to `mark_with_tag`.

    A value tagged under `vmap` has its batch axes. Tags inside `jit` or a loop are omitted.
    """
    closed_jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()
    equations = [equation for equation in closed_jaxpr.jaxpr.eqns if equation.primitive is _tagged]
    outputs = [*closed_jaxpr.jaxpr.outvars, *(equation.outvars[0] for equation in equations)]
    values = jax.core.eval_jaxpr(closed_jaxpr.jaxpr.replace(outvars=outputs), closed_jaxpr.consts)
    structure: Any = jax.tree.structure(shapes)
    tags = (equation.params["name"] for equation in equations)
    tagged_values = list(zip(tags, values[structure.num_leaves :], strict=True))
    return jax.tree.unflatten(structure, values[: structure.num_leaves]), tagged_values


_tagged = _make_identity_primitive("name")
