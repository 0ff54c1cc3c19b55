"""Lyapunov exponents of a map, of a flow, and of a system under a controller."""

import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxchaos.analysis.closed_loop import make_closed_loop
from jaxchaos.backend.leaves import is_concrete
from jaxchaos.backend.tracing import Program, ensure_fresh_traces
from jaxchaos.core.components import check_integer
from jaxchaos.core.components.validation import check_number
from jaxchaos.core.interfaces import Task
from jaxchaos.dynamics import exponents
from jaxchaos.dynamics.identification.exponents import estimate_model_spectrum
from jaxchaos.dynamics.identification.model import ReservoirModel
from jaxchaos.dynamics.signatures import wrap_user_function
from jaxchaos.dynamics.state_space import FlowDynamics
from jaxchaos.dynamics.tangents import MAX_SUBSTEPS, FlowStepper, MapStepper, Stepper, make_stepper
from jaxchaos.envs.chaotic.system import get_system
from jaxchaos.training.run import Run

_INITIAL_MAP_STEPS, _INITIAL_FLOW_STEPS = 10_000, 1000


class _Problem(NamedTuple):
    stepper: Stepper
    x0: Array
    system_size: int  # The leading coordinates of `x0` that belong to the system.
    step_duration: Any
    faults: dict[str, Array]


class _Report(NamedTuple):
    exponents: Array
    standard_errors: Array
    step_count: Array
    is_converged: Array
    faults: OrderedDict[str, Array]  # Each message, by priority, and whether it applies.


def lyapunov_spectrum(
    step: Callable[..., Any] | Task | Run | ReservoirModel,
    x0: Any = None,
    steps: int | None = None,
    *,
    k: int | None = None,
    burn_in: int | None = None,
    dt: float | None = None,
) -> Array:
    """Compute the largest Lyapunov exponents by Benettin's method.

    `k` tangent vectors are propagated by the Jacobian and orthonormalised at every step. Each
    exponent is the mean logarithmic growth rate of one vector. This works under `jit` and `vmap`.

    For a model from `fit_model`, the mean is over 32 free runs that start on its data and receive
    the recorded inputs, so with inputs the exponents are conditional on them. `steps` is then the
    total, by default 128,000, and each run first follows the data for `burn_in` rows, by default
    256. `k` is by default the number of outputs, but at least 2 and at most 8.

    Args:
        step: A map, or with `dt` a vector field. Its first parameter receives the state, one named
            `t` (in any position) the time, and one named `u` or `force` zeros. Alternatively, a
            task that controls a map, a flow or a field, for its exponents without a force; or a
            run on one, for those of the system together with its frozen, greedy controller;
            or a `ReservoirModel`.
        x0: The initial state of a function: a number, an array or a pytree. Otherwise None.
        steps: The number of steps to average over. By default the run is extended until the
            standard errors are 2%. If a given number leaves one over 10%, it warns.
        k: The number of exponents. By default, one for each coordinate of the system.
        burn_in: Steps to discard first. By default a tenth of `steps`. A run that is extended
            also discards its earlier, shorter estimates.
        dt: The duration of a step of a vector field, which an adaptive integrator subdivides. None
            for a map, a task, a run or a model.

    Returns:
        Shape (k,), largest first: per step for a map, and otherwise per unit of time. An exponent
        is NaN, with a warning, if one step of a map contracts by more than the precision resolves.

    Raises:
        TypeError: If a function has no `x0`, or a task, a run or a model has `x0` or `dt`.
        ValueError: If the orbit escapes, the precision cannot resolve the state, the vector field
            is discontinuous, or the default run does not converge. Under `jit` and `vmap` the
            result is NaN instead.

    Examples:
        >>> import jaxchaos as jc
        >>> round(float(jc.lyapunov_spectrum(lambda x: 4 * x * (1 - x), 0.3)[0]), 2)  # log(2)
        0.69
    """
    if isinstance(step, ReservoirModel):
        if x0 is not None or dt is not None:
            raise TypeError("x0 and dt must be None when step is a model, which has its own")
        return estimate_model_spectrum(step, k, steps, burn_in)

    is_adaptive = steps is None
    if steps is None:  # One step of a flow may take any number of substeps.
        is_flow_task = isinstance(step, Task) and type(get_system(step).dynamics) is FlowDynamics
        steps = _INITIAL_FLOW_STEPS if is_flow_task or dt is not None else _INITIAL_MAP_STEPS
    steps = check_integer("steps", steps, at_most=10**9)
    burn_in = check_integer("burn_in", steps // 10 if burn_in is None else burn_in, 0, 10**9)

    if isinstance(step, Task | Run):
        if x0 is not None or dt is not None:
            raise TypeError(
                "x0 and dt must be None when step is a task or a run, which has its own"
            )
        inputs: Any = step
    elif x0 is None:
        raise TypeError("x0, the initial state, is required when step is a function")
    else:
        if isinstance(x0, list | tuple) and all(np.ndim(x) == 0 and is_concrete(x) for x in x0):
            x0 = jnp.array(x0, float)
        if dt is not None and is_concrete(dt):
            dt = check_number("dt", dt, {"above": 0})
        inputs = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), (x0, dt))

    def compute_report(inputs: Any, burn_in: Array, steps: Array) -> _Report:
        is_function = not isinstance(inputs, Task | Run)
        problem = (
            _make_function_problem(step, *inputs) if is_function else _make_system_problem(inputs)
        )
        size = problem.system_size
        result = exponents.estimate_spectrum(
            problem.stepper,
            problem.x0,
            burn_in,
            steps,
            vector_count=check_integer("k", size if k is None else k, at_most=size),
            active_size=size,
            should_extend=is_adaptive,
        )
        tolerance = (
            exponents.ADAPTIVE_TOLERANCE if is_adaptive else exponents.FIXED_LENGTH_TOLERANCE
        )
        return _make_report(problem, result, tolerance, should_suggest_dt=is_function)

    with ensure_fresh_traces(step):
        program = Program(compute_report, inputs, burn_in, steps)
    return _check_report(program(inputs, burn_in, steps), is_adaptive)


def _make_function_problem(function: Any, x0: Any, dt: Array | None) -> _Problem:
    (flat_x0, unravel), call_function = ravel_pytree(x0), wrap_user_function(function, x0)

    def evaluate(x: Array, time: Array) -> Array:
        value = ravel_pytree(call_function(unravel(x), time))[0].astype(x.dtype)
        if value.shape != x.shape:
            raise ValueError(
                f"step must return as many numbers as x0 has, {len(x)}, not {len(value)}"
            )
        return value

    stepper = (
        MapStepper(lambda x, time, _: (evaluate(x, time), None))
        if dt is None
        else FlowStepper(evaluate, dt)
    )
    return _Problem(stepper, flat_x0, len(flat_x0), stepper.dt, {})


def _make_system_problem(source: Task | Run) -> _Problem:
    system = get_system(source.env if isinstance(source, Run) else source).prepare()
    state = system.reset(jax.random.uniform(jax.random.key(0), (system.spec.reset_draws,)))
    x0 = system.get_coordinates(state)
    stepper, loop_x0 = (
        make_closed_loop(source)
        if isinstance(source, Run)
        else (make_stepper(system.dynamics, system.spec.make_zero_action()), x0)
    )
    return _Problem(stepper, loop_x0, len(x0), system.dt, system.get_integration_faults())


def _make_report(
    problem: _Problem,
    result: exponents.SpectrumResult,
    tolerance: exponents.Tolerance,
    should_suggest_dt: bool,
) -> _Report:
    escape_message = "the orbit or its Jacobian stopped being finite"
    if isinstance(problem.stepper, FlowStepper):
        escape_message += (
            f", or one step dt needs over {MAX_SUBSTEPS:,} substeps: start on the attractor or, if "
            "the field is stiff, shorten dt"
        )
    elif should_suggest_dt:
        escape_message += (
            ": if the function is a vector field, pass dt; otherwise start on the attractor"
        )
    faults = problem.faults | {
        escape_message: ~result.is_finite,
        "the orbit collapsed onto an unstable fixed point: try another x0": result.is_collapsed,
        "the vector field is discontinuous in the state, and its Jacobian omits the effect of the "
        "jump: smooth it, for example with tanh in place of sign": result.is_discontinuous,
        f"{problem.x0.dtype} cannot resolve the state, as one rounding error changes the Jacobian: "
        "subtract a coordinate's offset, wrap a growing angle, use fewer steps, or enable "
        "jax_enable_x64": result.is_too_coarse,
    }
    estimate = result.estimate
    values = jnp.where(result.is_unresolved, jnp.nan, estimate.exponents)
    values = jnp.where(estimate.is_singular(), -jnp.inf, values)
    order = jnp.argsort(estimate.exponents, descending=True)
    return _Report(
        values[order] / problem.step_duration,
        estimate.standard_errors[order] / problem.step_duration,
        estimate.step_count,
        estimate.is_converged(tolerance, result.is_unresolved | estimate.is_singular()),
        OrderedDict(faults),
    )


def _check_report(report: _Report, is_adaptive: bool) -> Array:
    """Return the exponents, after raising or warning for whatever makes them unreliable."""
    if not is_concrete(report):
        failure_flags = jnp.array([*report.faults.values(), is_adaptive & ~report.is_converged])
        return jnp.where(failure_flags.any(), jnp.nan, report.exponents)
    for message, has_fault in report.faults.items():
        if has_fault:
            raise ValueError(message)

    values, errors = np.asarray(report.exponents), np.asarray(report.standard_errors)
    if not report.is_converged:
        estimates = ", ".join(
            f"{x:.3g} ± {e:.2g}" for x, e in zip(values[:4], errors, strict=False)
        )
        message = (
            f"the exponents have not converged in {int(report.step_count):,} steps, which give "
            f"{estimates}{', ...' * (len(values) > 4)}: "
        )
        if is_adaptive:
            raise ValueError(message + "pass a larger number as steps, or a longer dt")
        warnings.warn(message + "raise steps, or omit it", RuntimeWarning, stacklevel=3)
    if np.isnan(values).any():
        resolved_count = np.isnan(values).argmax()
        warnings.warn(
            f"only {resolved_count} exponents are resolved, and the others are NaN, since one step "
            f"contracts their directions by more than {values.dtype} can represent: pass "
            f"k={resolved_count}, shorten the step, or enable jax_enable_x64",
            RuntimeWarning,
            stacklevel=3,
        )
    return report.exponents
