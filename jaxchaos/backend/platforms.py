"""The platform that a program runs on, and the compiler options and precision that it needs."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxchaos.backend.leaves import is_concrete

COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},
    # Autotuning selects kernels by timing them, so results would differ between compilations.
    "gpu": {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False},
}
if jax.__version_info__ < (0, 11):  # The older emitters compile in two thirds of the time.
    COMPILER_OPTIONS["cpu"]["xla_cpu_use_fusion_emitters"] = False

_is_precision_set = contextvars.ContextVar("is_precision_set", default=False)


def is_staging() -> bool:
    """Return whether an enclosing `jit` or `scan` is recording operations, not running them.

    The `device_put` is never compiled, but each call adds one to the enclosing fingerprint.
    """
    return not is_concrete(jax.device_put(0))


def is_in_library_trace() -> bool:
    """Return whether the caller is being traced inside one of this package's programs."""
    return _is_precision_set.get()


def unwrap_batch_tracers(tree: Any) -> list[Any]:
    """Return the leaves of `tree`, with each `vmap` tracer replaced by the batch that it wraps."""

    def unwrap(leaf: Any) -> Any:
        is_batched = isinstance(leaf, jax.core.Tracer) and hasattr(leaf, "batch_dim")
        return unwrap(leaf.val) if is_batched else leaf  # type: ignore[attr-defined]

    return [unwrap(leaf) for leaf in jax.tree.leaves(tree)]


def get_default_platform() -> str:
    if (device := jax.default_device.value) is None:
        return jax.default_backend()
    return (jax.devices(device)[0] if isinstance(device, str) else device).platform


def get_platform(arguments: Any) -> str | None:
    """Return the platform on which JAX would run a function of `arguments` now.

    Returns None under any transformation but `vmap`. The function then becomes part of another
    program, which decides the platform and the compiler options.
    """
    leaves = unwrap_batch_tracers(arguments)
    if not is_concrete(leaves) or is_staging():
        return None
    for leaf in leaves:
        if isinstance(leaf, jax.Array) and leaf.committed:
            return next(iter(leaf.devices())).platform
    return get_default_platform()


@contextlib.contextmanager
def ensure_full_precision(arguments: Any) -> Iterator[None]:
    """Trace matrix products in full float32, where a GPU would use TF32 and a TPU bfloat16.

    An explicit `jax_default_matmul_precision` is respected. A program that is known to run on the
    CPU has full precision already, and is left unchanged so that stores keep its fingerprint.
    """
    with contextlib.ExitStack() as stack:
        if not is_in_library_trace():
            stack.callback(_is_precision_set.reset, _is_precision_set.set(True))
            is_on_cpu = get_default_platform() == get_platform(arguments) == "cpu"
            if not is_on_cpu and jax.default_matmul_precision.value is None:
                stack.enter_context(jax.default_matmul_precision("highest"))
        yield


def get_local_devices() -> list[Any]:
    """Return every local device, or the one that `jax.default_device` names."""
    if jax.default_device.value is None:
        return jax.local_devices()
    with jax.core.eval_context():
        return list(jnp.zeros(()).devices())
