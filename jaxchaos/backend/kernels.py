"""Compiling a loop as a single CPU kernel, on JAX versions that do not do so automatically."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.extend import core

from jaxchaos.backend.batching import broadcast_unbatched, get_in_axes
from jaxchaos.backend.leaves import is_concrete
from jaxchaos.backend.rewriting import transform_equations

# Primitives for which XLA emits code itself, instead of calling a library.
_FUSIBLE_PRIMITIVES = frozenset(
    """
    abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh bitcast_convert_type
    broadcast_in_dim cbrt ceil clamp closed_call concatenate cond convert_element_type copy cos cosh
    custom_jvp_call custom_vmap_call div dot_general dynamic_slice dynamic_update_slice eq erf
    erf_inv erfc exp exp2 expm1 floor gather ge gt integer_pow iota is_finite jit le le_to log log1p
    log2 logistic lt lt_to max min mul ne neg not one_minus_square optimization_barrier or pad
    platform_index pow random_bits random_fold_in random_seed random_split random_unwrap random_wrap
    reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum rem reshape rev round rsqrt
    scan scatter scatter-add scatter-max scatter-min scatter-mul select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh slice split sqrt square squeeze stack
    stop_gradient sub tan tanh tile transpose unstack while xla_metadata_value xor
    """.split()
)
_MIN_LIBRARY_REDUCTION_SIZE = 4096  # From this operand size on, XLA may call a library to reduce.


def compile_as_single_kernel(
    function: Callable[..., Any], cache_trace: bool = True
) -> Callable[..., Any]:
    """Wrap `function` so that the CPU backend compiles it as one kernel, where that is possible.

    Before JAX 0.12, the runtime dispatches each operation of each loop iteration separately, at up
    to ten times the cost of the arithmetic. Later versions fuse them automatically, and `function`
    is returned unchanged.

    A function that calls a library, or closes over a tracer, runs unfused. For the second case,
    see `call_as_single_kernel`.

    Args:
        function: A function of pytrees of arrays.
        cache_trace: Whether JAX may cache the trace for as long as `function` exists. Pass False
            for a training loop, which would otherwise retain a large trace for every budget.
    """
    if jax.__version_info__ >= (0, 12):
        return function

    def wrapper(*args: Any) -> Any:
        traced_fn = function if cache_trace else functools.partial(function)
        closed_jaxpr, shapes = jax.make_jaxpr(traced_fn, return_shape=True)(*args)
        jaxpr = closed_jaxpr.jaxpr
        # A kernel copies its outputs, so inputs that are returned unchanged bypass it.
        inputs = dict(zip(map(id, jaxpr.invars), jax.tree.leaves(args), strict=True))
        computed_outvars = [x for x in jaxpr.outvars if id(x) not in inputs]
        closed_jaxpr = closed_jaxpr.replace(jaxpr=jaxpr.replace(outvars=computed_outvars))
        results = iter(_make_kernel(closed_jaxpr)(*inputs.values()))
        leaves = [inputs[id(x)] if id(x) in inputs else next(results) for x in jaxpr.outvars]
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    return wrapper


def call_as_single_kernel(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)` from a single kernel, even if `function` closes over tracers.

    This is closure conversion followed by `compile_as_single_kernel`. It traces `function` again.
    """
    closed_jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    kernel = compile_as_single_kernel(
        lambda consts, leaves: jax.core.eval_jaxpr(closed_jaxpr.jaxpr, consts, *leaves)
    )
    results = kernel(list(map(jnp.asarray, closed_jaxpr.consts)), jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def prevent_fusion(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that XLA fuses none of its operations with those before or after it.

    Before JAX 0.12, XLA fuses across an optimisation barrier, but not across a kernel's boundary.
    """
    barrier = lax.optimization_barrier
    return compile_as_single_kernel(lambda *args: barrier(function(*barrier(args))))


def _make_kernel(closed_jaxpr: Any) -> Callable[..., Any]:
    """Return a function that evaluates `closed_jaxpr`, as one CPU kernel if it is fusible.

    Its batching and JVP rules use only the jaxpr, so they never call a user's code again.
    """
    unfused_fn = core.jaxpr_as_fun(closed_jaxpr)
    if not (is_concrete(closed_jaxpr.consts) and _is_fusible(closed_jaxpr.jaxpr)):
        return unfused_fn

    @custom_vmap
    def run_kernel(*args: Array) -> Any:
        cpu_fn = functools.partial(
            _call_with_kernel_metadata,
            core.jaxpr_as_fun(transform_equations(closed_jaxpr, _make_scatter_loop)),
        )
        return lax.platform_dependent(*args, cpu=cpu_fn, default=unfused_fn)

    @run_kernel.def_vmap
    def run_batched_kernel(batch_size: int, in_batched: list[bool], *args: Array) -> Any:
        batched_fn = jax.vmap(unfused_fn, get_in_axes(in_batched), axis_size=batch_size)
        results = compile_as_single_kernel(batched_fn)(*args)
        return results, [True] * len(results)

    differentiable_fn = jax.custom_jvp(run_kernel)

    @differentiable_fn.defjvp
    def compute_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
        results, result_tangents = jax.jvp(unfused_fn, primals, tangents)
        if len(results) > 1:  # Then some may be independent of the batched arguments.
            results = _broadcast_like_arguments(results, primals)
        return results, result_tangents

    return differentiable_fn


@custom_vmap
def _broadcast_like_arguments(results: Any, arguments: Any) -> Any:
    """Return `results`, all batched under `vmap` if any of `arguments` is.

    JAX assumes that a JVP rule batches the same results as its function, and a kernel batches all.
    """
    return results


@_broadcast_like_arguments.def_vmap
def _broadcast_results(batch_size: int, in_batched: list, results: Any, arguments: Any) -> Any:
    results = broadcast_unbatched(results, in_batched[0], batch_size)
    return _broadcast_like_arguments(results, arguments), jax.tree.map(lambda _: True, results)


def _call_with_kernel_metadata(function: Callable[..., list[Array]], *args: Array) -> list[Array]:
    """Call `function` through an XLA call that is annotated to be compiled as one kernel.

    XLA aborts on such a call if it has an unused parameter. So the call receives no empty array and
    no visible constant, which XLA would inline, and it returns one element of each argument, which
    the second barrier protects from dead code elimination.
    """
    from jax.experimental.xla_metadata import set_xla_metadata  # Later versions may remove it.

    @jax.jit
    def run_body(nonempty_args: list[Array | None]) -> tuple[list[Array], list[Array]]:
        pairs = zip(args, nonempty_args, strict=True)
        results = function(*(jnp.zeros_like(arg) if x is None else x for arg, x in pairs))
        return results, [x[(0,) * x.ndim] for x in nonempty_args if x is not None]

    results = run_body(lax.optimization_barrier([x if x.size else None for x in args]))
    results = set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
    return lax.optimization_barrier(results)[0]


def _is_fusible(jaxpr: "core.Jaxpr") -> bool:
    """Return whether XLA compiles every operation of `jaxpr` itself, without a library call."""
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        shapes = [getattr(variable.aval, "shape", ()) for variable in equation.invars]
        if platforms := params.get("branches_platforms"):
            cpu_index = [names is None or "cpu" in names for names in platforms].index(True)
            params = {"branch": params["branches"][cpu_index]}
        if (
            name not in _FUSIBLE_PRIMITIVES
            or (name == "dot_general" and not _is_matvec(shapes, params))
            or (name.startswith("reduce_") and math.prod(shapes[0]) >= _MIN_LIBRARY_REDUCTION_SIZE)
            or not all(map(_is_fusible, core.jaxprs_in_params(params)))
        ):
            return False
    return True


def _is_matvec(shapes: list[tuple[int, ...]], params: dict[str, Any]) -> bool:
    """Return whether a `dot_general` multiplies a vector by a vector or a matrix, or a batch."""
    _, (batch_axes, _) = params["dimension_numbers"]
    ranks = [len(shape) - len(batch_axes) for shape in shapes]
    return min(ranks) == 1 and max(ranks) <= 2


def _make_scatter_loop(equation: Any) -> Callable[..., Array] | None:
    """Rewrite a scatter, which XLA cannot fuse into a kernel, as a loop over its updates.

    Under `vmap`, every `.at[]` update becomes a scatter, so a user's own table needs this.
    """
    is_scatter = equation.primitive.name.startswith("scatter")
    return functools.partial(_run_scatter_loop, equation) if is_scatter else None


def _run_scatter_loop(equation: Any, operand: Array, indices: Array, updates: Array) -> Array:
    dims, batch_shape = equation.params["dimension_numbers"], indices.shape[:-1]
    if not (update_count := math.prod(batch_shape)):
        return operand
    # Batching dimensions become explicit indices, so that all updates lie along one axis.
    batch_indices = [
        lax.broadcasted_iota(jnp.int32, (*batch_shape, 1), axis)
        for axis in dims.scatter_indices_batching_dims
    ]
    indices = lax.collapse(jnp.concatenate([indices.astype(jnp.int32), *batch_indices], -1), 0, -1)
    updates = jnp.moveaxis(updates, dims.update_window_dims, range(len(batch_shape), updates.ndim))
    updates = lax.collapse(updates, 0, len(batch_shape))
    single_update_dims = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(updates.ndim - 1)),
        inserted_window_dims=tuple(sorted(dims.inserted_window_dims + dims.operand_batching_dims)),
        scatter_dims_to_operand_dims=dims.scatter_dims_to_operand_dims + dims.operand_batching_dims,
    )
    params = equation.params | {"dimension_numbers": single_update_dims}
    return lax.fori_loop(
        0,
        update_count,
        lambda i, operand: equation.primitive.bind(operand, indices[i], updates[i], **params),
        operand,
    )
