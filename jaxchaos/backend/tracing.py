"""Tracing and compiling code that may have changed since its last compilation.

JAX reuses a trace for as long as the function is the same object, even if a global that it reads
has changed, as often happens in a notebook. The caller cannot see this package's `jit`, so a stale
trace would silently give a wrong result. User code is therefore retraced at every call, under a new
cache token, and an existing executable is looked up by the fingerprint of the new trace.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import gc
import itertools
import numbers
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxchaos.backend.blas import limit_blas_threads
from jaxchaos.backend.fingerprints import Fingerprint, compute_fingerprint
from jaxchaos.backend.lapack import LAPACK_PRIMITIVES, serialize_lapack_batches
from jaxchaos.backend.leaves import is_concrete
from jaxchaos.backend.platforms import (
    COMPILER_OPTIONS,
    ensure_full_precision,
    get_platform,
    is_staging,
    unwrap_batch_tracers,
)

MAX_CACHED_PROGRAMS = 64  # A run has three, whose traces and executables take 10 to 30 MB together.

_EVICTION_INTERVAL = 100  # In fresh traces. Each training trace adds about 2 MB to JAX's cache.
_LIBRARY_PACKAGES = ("jaxchaos", "optax", "gymnax")  # Their code is assumed not to change.
_DATA_TYPES = numbers.Number | str | np.ndarray | np.generic | jax.Array | jax.ShapeDtypeStruct

_cache_token = jax.make_user_context(None)  # Its value is part of the key of each of JAX's caches.
_fresh_trace_counter = itertools.count(1)
_fingerprint_cache = weakref.WeakKeyDictionary[Any, Fingerprint]()  # Keyed by jaxpr.
_function_cache = collections.OrderedDict[Any, tuple[Any, Any]]()  # Least recently used first.


class _CacheToken:
    """A value of `_cache_token`. Each instance equals only itself, so it matches no older entry."""


class InterfaceError(TypeError, ValueError):
    """A user's agent, task or function violates the contract of its interface."""


@contextlib.contextmanager
def translate_tracer_errors(name: str) -> Iterator[None]:
    """Convert JAX's tracer errors to an `InterfaceError` that names the user's function `name`."""
    try:
        yield
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise InterfaceError(
            f"{name} cannot be traced: it passes a traced value to Python's if, int or float, "
            "or to NumPy. Use jnp.where and other jax.numpy functions"
        ) from error


@contextlib.contextmanager
def check_static_indices() -> Iterator[None]:
    """Make `x[2]` raise `IndexError` during tracing if `x` has two elements."""
    previous = jax.config.values["jax_check_static_indices"]
    jax.config.update("jax_check_static_indices", True)
    try:
        yield
    finally:
        jax.config.update("jax_check_static_indices", previous)


@contextlib.contextmanager
def ensure_fresh_traces(*values: Any) -> Iterator[None]:
    """Enter the context in which every program is traced.

    Matrix products have full precision. If `values` contain user code, no trace from outside the
    outermost such context is reused.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(ensure_full_precision(values))
        if _needs_fresh_trace(values):
            if next(_fresh_trace_counter) % _EVICTION_INTERVAL == 0:
                _discard_expired_traces()
            stack.enter_context(_cache_token(_CacheToken()))
        yield


def _discard_expired_traces() -> None:
    """Evict the functions that were traced under a `_CacheToken` from JAX's trace cache.

    That cache has no size limit, and keeps an entry for as long as its function exists. A fresh
    trace adds one for each `jax.numpy` function and jitted helper that it calls, and no later
    lookup matches them. JAX's other caches are bounded, or hold these traces only weakly.

    JAX can only evict all entries of a function together. Functions that no fresh trace called are
    unaffected, and a direct call of any jitted function keeps its executable in another cache.
    """
    was_gc_enabled = gc.isenabled()
    gc.disable()  # A collection could delete entries while `cache_keys` iterates over them in C++.
    try:
        from jax._src.interpreters.partial_eval import trace_to_jaxpr

        for reference, context, _, _ in trace_to_jaxpr.cache_keys():
            if _CacheToken in map(type, context) and (function := reference()) is not None:
                trace_to_jaxpr.evict_weakref(function)
    except (ImportError, AttributeError, TypeError, ValueError):
        pass  # The cache is private. If JAX changes it, memory grows, but results remain correct.
    finally:
        if was_gc_enabled:
            gc.enable()


def is_under_trace(tree: Any) -> bool:
    """Return whether `tree` contains a tracer, or an enclosing `jit` is staging operations."""
    return is_staging() or not is_concrete(tree)


def call_compiled(function: Callable[..., Any], *args: Any) -> Any:
    """Return `jax.jit(function)(*args)`, using the current version of any user code in `args`."""
    if _needs_fresh_trace(args) or not is_staging():
        return Program(function, *args)(*args)
    with ensure_fresh_traces(args):
        return jax.jit(get_evictable_alias(function, args))(*args)


def compute_constant(function: Callable[[Any], Any], argument: Any) -> Any:
    """Return `call_compiled(function, argument)`, as a constant if it depends on no tracer.

    XLA does not constant-fold loops. Without this, `jax.jit(env.step)` would repeat the search for
    the task's target at every call.
    """
    if is_concrete(argument):
        with jax.core.eval_context():
            program = Program(function, argument)
            if "tracer" not in program.fingerprint.unhashable_inputs:  # A closure can hold one.
                return program(argument)
    return call_compiled(function, argument)


def get_evictable_alias(function: Callable[..., Any], args: Any) -> Callable[..., Any]:
    """Return a wrapper of `function` to trace with `args`, whose traces can be freed.

    JAX keeps a function's traces for as long as the function exists, which for a module-level
    function is forever. An alias is evicted when it is the least recently used, with its traces.
    """
    leaves, structure = jax.tree.flatten(args)
    shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
    return _make_alias(function, structure, shapes, _cache_token.value)


@functools.lru_cache(maxsize=MAX_CACHED_PROGRAMS)
def _make_alias(function: Callable[..., Any], *cache_key: Any) -> Callable[..., Any]:
    return functools.partial(function)


class Program:
    """A trace of `function` for the shapes of `args`, which is compiled when first called.

    Args:
        function: The function to trace.
        *args: Example arguments, as arrays or `jax.ShapeDtypeStruct`s.
        donate: The index of an argument whose buffers each call may reuse.

    Attributes:
        jaxpr: The closed jaxpr.
        structure: The pytree structure of the result.
        shapes: The result, with a `jax.ShapeDtypeStruct` for each leaf.
        fingerprint: The `Fingerprint` of `jaxpr`.
        calls_lapack: Whether `jaxpr` has an operation that calls LAPACK on the CPU.
        platform: The platform that it runs on, or None if an enclosing program decides that.
    """

    def __init__(self, function: Callable[..., Any], *args: Any, donate: int | None = None) -> None:
        with ensure_fresh_traces(args):
            alias = get_evictable_alias(function, args)
            self.jaxpr, shapes = jax.make_jaxpr(alias, return_shape=True)(*args)
        self.structure = jax.tree.structure(shapes)
        self.shapes = jax.tree.unflatten(
            self.structure, map(get_shape_struct, self.jaxpr.out_avals)
        )
        if self.jaxpr.jaxpr not in _fingerprint_cache:
            _fingerprint_cache[self.jaxpr.jaxpr] = compute_fingerprint(self.jaxpr)
        self.fingerprint = _fingerprint_cache[self.jaxpr.jaxpr]
        self.calls_lapack = not LAPACK_PRIMITIVES.isdisjoint(self.fingerprint.primitives)
        self.platform = get_platform((args, self.jaxpr.consts))
        arg_indices = [index for index, arg in enumerate(args) for _ in jax.tree.leaves(arg)]
        self._donated_indices = tuple(i for i, index in enumerate(arg_indices) if index == donate)

    @functools.cached_property
    def flat_function(self) -> Any:
        """The jitted function from the leaves of the arguments to the leaves of the result."""
        key = self.fingerprint, self._donated_indices, self.platform
        jaxpr, function = _function_cache.pop(key, (None, None))
        # A constant of the cached jaxpr may have been mutated since it was hashed.
        if jaxpr is None or (
            jaxpr.jaxpr is not self.jaxpr.jaxpr and compute_fingerprint(jaxpr) != self.fingerprint
        ):
            jaxpr, function = self.jaxpr, self._make_jitted_function()
        if not self.fingerprint.unhashable_inputs:
            _function_cache[key] = jaxpr, function
        if len(_function_cache) > MAX_CACHED_PROGRAMS:
            _function_cache.popitem(last=False)
        return function

    def copy_for_platform(self, platform: str | None) -> "Program":
        program = copy.copy(self)
        if platform != self.platform:
            program.platform = platform
            vars(program).pop("flat_function", None)
        return program

    def call_flat(self, *leaves: Any) -> list[Any]:
        """Call `flat_function`, with BLAS limited to one thread until its LAPACK calls finish."""
        if not (self.calls_lapack and self.platform == "cpu"):
            return self.flat_function(*leaves)
        with limit_blas_threads():
            results = self.flat_function(*leaves)
            jax.block_until_ready(unwrap_batch_tracers(results))
        return results

    def __call__(self, *args: Any) -> Any:
        return jax.tree.unflatten(self.structure, self.call_flat(*jax.tree.leaves(args)))

    def _make_jitted_function(self) -> Any:
        needs_rewrite = self.calls_lapack and self.platform == "cpu"
        function = core.jaxpr_as_fun(
            serialize_lapack_batches(self.jaxpr) if needs_rewrite else self.jaxpr
        )
        return jax.jit(
            lambda *leaves: function(*leaves),
            donate_argnums=self._donated_indices,
            compiler_options=COMPILER_OPTIONS.get(self.platform or ""),
        )


def get_shape_struct(aval: Any, sharding: Any = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)


def _needs_fresh_trace(values: Any) -> bool:
    return _cache_token.value is None and _has_user_code(values)


def _has_user_code(value: Any) -> bool:
    """Return whether `value` is, or contains, an object defined outside `_LIBRARY_PACKAGES`."""
    if isinstance(value, Mapping | tuple | list):
        return any(map(_has_user_code, value.values() if isinstance(value, Mapping) else value))
    if value is None or isinstance(value, _DATA_TYPES):
        return False
    if str(getattr(value, "__module__", "")).partition(".")[0] not in _LIBRARY_PACKAGES:
        return True
    return dataclasses.is_dataclass(value) and _has_user_code(vars(value))
