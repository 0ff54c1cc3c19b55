"""Pyragas's time-delayed feedback, which vanishes on the target without knowing its location."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.backend.numerics import dot
from jaxchaos.backend.rows import take_row
from jaxchaos.control.baselines import ClassicalController, Plant
from jaxchaos.core.components import component
from jaxchaos.core.components.validation import check_number
from jaxchaos.core.interfaces import Spec, Task, TimeStep
from jaxchaos.training.run import Run

# The values that tuning tries. A loop gain is the fraction of a difference that one step removes.
_LOOP_GAINS = np.geomspace(1e-3, 2, 23)
_DELAY_FRACTIONS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)  # Of the oscillation's period.
_MAX_DELAY_STEPS = 100_000


def pyragas(env: Task, *, gain: float | None = None, delay: float | None = None) -> Run:
    """Design Pyragas's time-delayed feedback controller for a map, a flow or a field.

    The control input, clipped to the task's bounds, is

        force(t) = gain * (y(t - delay) - y(t))

    For each control input, `y` is the observation projected on the direction in which that input
    moves it within one step. Such feedback cannot stabilise a fixed point that the flow leaves
    without oscillating.

    Args:
        env: A task that controls a map, a flow or a field. Discrete actions are replaced by the
            continuous range that they span.
        gain: The feedback gain. With None, simulated episodes tune it.
        delay: The delay in units of time, or in steps for a map, from 1 to 100,000 steps. With
            None, it is the target's period or, at a fixed point of a flow or field, it is tuned.

    Returns:
        A run of one episode, for `evaluate_control`, `trace` or `lyapunov_spectrum`. The values
        used are `run.agent.gain` and `run.agent.delay`.

    Raises:
        TypeError: If called under `jit` or `vmap`, or in a sweep's `measure`.
        ValueError: If no control input affects a sensor within one step, or the task has a
            `setpoint` or an `error`.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.pyragas(jc.LogisticControl(), gain=-2).agent.delay
        1.0
    """
    plant = Plant.from_task(env)
    system, dt = plant.system, plant.system.dt
    if not system.has_natural_target:
        raise ValueError(
            "delayed feedback vanishes on the target, so it cannot hold the task's "
            f"{'error' if system.setpoint is None else 'setpoint'}: use lqr"
        )
    model = plant.linear_model
    if not (response_norms := np.linalg.norm(model.sensor_response, axis=0)).any():
        raise ValueError("delayed feedback needs a sensor that the force affects within one step")
    sensor_weights = model.sensor_response / np.where(response_norms > 0, response_norms, 1)

    if delay is not None:
        delays = [check_number("delay", delay, {"at least": dt, "at most": _MAX_DELAY_STEPS * dt})]
    elif not system.is_continuous_time:
        delays = [float(len(model.next_index))]
    elif len(model.next_index) > 1:
        delays = [float(system.orbit.duration)]
    else:  # A fixed point has no period, so use that of its dominant mode.
        multipliers = np.linalg.eigvals(model.state_jacobians[0])
        angle = abs(np.angle(multipliers[np.argmax(abs(multipliers))]))
        period_steps = 2 * np.pi / max(angle, 2 * np.pi / system.spec.max_steps)
        delays = [dt * max(fraction * period_steps, 1) for fraction in _DELAY_FRACTIONS]
    gains = (np.concatenate([-_LOOP_GAINS[::2], _LOOP_GAINS]) / response_norms.max()).tolist()
    buffer_length = math.ceil(max(delays) / dt) + 2
    return plant.tune_controller(
        lambda gain, delay: DelayedFeedback(sensor_weights, gain, delay, dt, buffer_length),
        gain=gains if gain is None else [gain],
        delay=delays,
    )


@component
class DelayedFeedback(ClassicalController):
    """The agent of `pyragas`. It applies zero until the episode has lasted `delay`.

    Attributes:
        sensor_weights: The projection of the observation for each control, (sensors, controls).
        gain: The feedback gain.
        delay: The delay, in the units of `dt`. Outputs are interpolated linearly between steps.
        dt: The duration of a step.
        buffer_length: The number of outputs that the delay line holds.
    """

    sensor_weights: Any
    gain: float
    delay: float
    dt: float
    buffer_length: int

    def init(self, weights: None, spec: Spec) -> tuple[Array, Array]:
        return jnp.zeros((self.buffer_length, self.sensor_weights.shape[1])), jnp.int32(0)

    def step(
        self, weights: None, state: tuple[Array, Array], now: TimeStep, draws: Array
    ) -> tuple[tuple[Array, Array], Array, Array]:
        output = dot(now.observation, jnp.asarray(self.sensor_weights))
        buffer = jnp.concatenate([output[None], state[0][:-1]])
        step_count = jnp.where(now.first, 0, jnp.minimum(state[1] + 1, self.buffer_length))
        delay_steps = jnp.asarray(self.delay / self.dt)
        index = delay_steps.astype(jnp.int32)
        delayed_output = take_row(buffer, index) + (delay_steps - index) * (
            take_row(buffer, index + 1) - take_row(buffer, index)
        )
        control = jnp.where(step_count >= delay_steps, self.gain * (delayed_output - output), 0)
        return (buffer, step_count), control, jnp.bool(True)
