"""The linear quadratic regulator, with an extended Kalman filter for partial or noisy sensors."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.backend.numerics import dot
from jaxchaos.backend.rows import take_row
from jaxchaos.backend.tracing import call_compiled
from jaxchaos.control.baselines import Plant, require_natural_target
from jaxchaos.control.kalman import ExtendedKalmanFilter
from jaxchaos.control.state_feedback import StateFeedback
from jaxchaos.control.tracking import TrackingRegulator
from jaxchaos.core.components import component
from jaxchaos.core.components.validation import check_number
from jaxchaos.core.interfaces import Agent, Task
from jaxchaos.dynamics.angles import unwrap_angles
from jaxchaos.dynamics.riccati import solve_periodic_riccati
from jaxchaos.envs.chaotic.flow_control import FlowControl
from jaxchaos.envs.chaotic.system import System
from jaxchaos.training.run import Run

# The values that tuning tries. It starts from the middle of each tuple.
_EFFORTS = tuple(10 ** (k / 2) for k in range(-6, 11))
_SATURATION_RATIOS = (1.0, 3.0, 1e30, 10.0, 30.0)
_TRACKING_EFFORTS = (1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0, 1e3)
_HORIZONS = (5, 20, 80)
_PROCESS_NOISE_FRACTIONS = (1e-4, 1e-3, 1e-2, 0.03, 0.1)  # Of the task's `window`.


def lqr(env: Task, *, effort: float | None = None) -> Run:
    """Design a linear quadratic regulator (LQR) for a map, a flow or a field.

    In the dynamics linearised about the target, the regulator minimises the sum over steps of

        |offset / window|^2 + effort * |(force - trim) / bound|^2

    where `offset` is the state minus the nearest point of the target, and `trim` is the constant
    force that holds a setpoint, or else zero. On a periodic orbit the gains solve the periodic
    Riccati equation. The control input is clipped to the task's bounds.

    A moving setpoint, an `error` function and a driven flow's setpoint have no fixed linear model.
    There `offset` is the error, and each step solves the problem again over a receding horizon,
    linearised along the predicted trajectory (iterative LQR).

    The regulator uses the task's own sensors. If they are partial or noisy, an extended Kalman
    filter estimates the state from the task's equations. Under a `delay`, the equations predict the
    state on which the force will act. Simulated episodes tune `effort`, the filter's process noise,
    and either the horizon or the multiple of the bound above which the feedback is off.

    Args:
        env: A task that controls a map, a flow or a field. Discrete actions are replaced by the
            continuous range that they span.
        effort: The control cost: the positive weight R of the squared control input. With None, it
            is tuned.

    Returns:
        A run of one episode, for `evaluate_control`, `trace` or `lyapunov_spectrum`. Without a
        receding horizon, the gains are `run.agent.gains`, (points, controls, coordinates), and the
        constant force is `run.agent.trim`.

    Raises:
        TypeError: If called under `jit` or `vmap`, or in a sweep's `measure`.
        ValueError: If the linearisation is not stabilisable, or a subclass's `distance` or
            `on_target` puts `target()` off target.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.lqr(jc.LogisticControl()).agent.gains.shape
        (1, 1, 1)
    """
    if effort is not None:
        effort = check_number("effort", effort, {"above": 0})
    plant = Plant.from_task(env)
    system = plant.system
    model = dataclasses.replace(system)  # Without its derived properties.
    prior = call_compiled(_estimate_prior, system) if _needs_estimator(plant) else None
    compute_gains = functools.cache(functools.partial(_compute_gains, plant))

    def make_regulator(effort: float, saturation_ratio: float, noise_fraction: float) -> Agent:
        estimator = prior and make_estimator(system, prior, noise_fraction)
        gains = compute_gains(effort)
        return LinearQuadraticRegulator(
            model,
            estimator,
            system.orbit.points,
            gains,
            effort,
            saturation_ratio,
            system.trim_force,
        )

    def make_tracker(effort: float, horizon: int, noise_fraction: float) -> Agent:
        estimator = prior and make_estimator(system, prior, noise_fraction)
        return TrackingRegulator(model, estimator, effort, horizon)

    noise_fractions = _PROCESS_NOISE_FRACTIONS if prior else [0]
    if not system.has_fixed_linearization:
        _require_default_distance(system)
        efforts = _TRACKING_EFFORTS if effort is None else [effort]
        return plant.tune_controller(
            make_tracker, effort=efforts, horizon=_HORIZONS, noise_fraction=noise_fractions
        )
    require_natural_target(system, "lqr")
    return plant.tune_controller(
        make_regulator,
        effort=_EFFORTS if effort is None else [effort],
        saturation_ratio=_SATURATION_RATIOS,
        noise_fraction=noise_fractions,
    )


@component
class LinearQuadraticRegulator(StateFeedback):
    """The agent of `lqr`: saturated linear feedback on the offset from the nearest target point.

    Attributes:
        points: The target, (points, coordinates).
        gains: The feedback gain at each point, (points, controls, coordinates).
        effort: The control cost for which `gains` is optimal.
        saturation_ratio: The feedback is zero if it would exceed this multiple of its bound.
        trim: The constant control input to which the feedback is added.
    """

    points: Any
    gains: Any
    effort: float
    saturation_ratio: float
    trim: Any = 0.0

    def compute_control(self, x: Array, time: Any, plan: None) -> tuple[Array, None]:
        box: Any = self.model.spec.box
        index, offset = self.model.bind_time(time).find_offset(jnp.asarray(self.points), x)
        feedback = -dot(offset, take_row(jnp.asarray(self.gains), index).T)
        is_active = jnp.abs(feedback) / self.saturation_ratio <= self.model.force_bound
        control = self.trim + jnp.where(jnp.all(is_active), feedback, 0)
        return jnp.clip(control, box.low, box.high), None


def _require_default_distance(system: FlowControl) -> None:
    for name in ("distance", "on_target"):
        if getattr(type(system), name) is not getattr(FlowControl, name):
            raise ValueError(
                f"lqr drives the task's error to zero, but {type(system).__name__} overrides "
                f"{name}: express that goal with error instead"
            )


def _compute_gains(plant: Plant, effort: float) -> np.ndarray:
    """Return the optimal gains, (points, controls, coordinates), in the units of the task."""
    scale = np.asarray(plant.system.force_bound, float) / float(plant.system.window)
    model = plant.linear_model
    gains = solve_periodic_riccati(
        model.state_jacobians, model.control_jacobians * scale, model.next_index, effort
    )
    return gains * scale[None, :, None]


def _needs_estimator(plant: Plant) -> bool:
    has_all_sensors = plant.system.observed_indices == tuple(range(plant.coordinate_count))
    return getattr(plant.system, "noise", 0.0) > 0 or not has_all_sensors


def make_estimator(system: Any, prior: Any, noise_fraction: float) -> ExtendedKalmanFilter:
    """Return a filter for the task's own noise plus `noise_fraction` of its window. That allows
    for the error of linearisation, and keeps the innovation variance positive."""
    added_std = noise_fraction * float(system.window)
    intensity = getattr(system, "process_noise", None)
    process_std = 0.0 if intensity is None else intensity * np.sqrt(system.dt)
    measurement_std = getattr(system, "noise", 0.0)
    return ExtendedKalmanFilter(
        prior, np.hypot(measurement_std, added_std), np.hypot(process_std, added_std)
    )


def _estimate_prior(system: System) -> tuple[Array, Array]:
    """Return the sample mean and covariance of the initial state of an episode."""
    uniforms = jax.random.uniform(jax.random.key(0), (1024, system.spec.reset_draws))
    starts = jax.vmap(lambda draws: system.get_coordinates(system.reset(draws)))(uniforms)
    starts = unwrap_angles(starts, starts[0], getattr(system, "angles", ()))
    offsets = starts - starts.mean(0, keepdims=True)
    return starts.mean(0), dot(offsets.T, offsets) / len(starts)
