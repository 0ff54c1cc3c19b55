"""Control in continuous time: drive an ordinary differential equation to a target."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.backend.numerics import normal
from jaxchaos.backend.rows import take_row
from jaxchaos.backend.tracing import compute_constant
from jaxchaos.core.components import (
    component,
    derived,
    field as component_field,  # `FlowControl` has an attribute named `field`.
    precompute_properties,
)
from jaxchaos.core.components.decorator import replace_unchecked
from jaxchaos.core.interfaces import Box, Spec
from jaxchaos.dynamics.angles import (
    TWO_PI,
    decode_angles,
    encode_angles,
    evaluate_modulo_angles,
    unwrap_angles,
    wrap_angles,
)
from jaxchaos.dynamics.driven_orbits import find_point_in_phase
from jaxchaos.dynamics.orbits import Orbit, find_nearest_point
from jaxchaos.dynamics.signatures import call_with_time, has_time_parameter, select_parameters
from jaxchaos.dynamics.state_space import FlowDynamics
from jaxchaos.envs.chaotic.flow_analysis import (
    INITIAL_STATE_COUNT,
    FlowAnalysis,
    compute_flow_analysis,
)
from jaxchaos.envs.chaotic.flow_faults import add_fault_values, get_fault_flags
from jaxchaos.envs.chaotic.flow_fields import MovingSetpoint, check_fields, convert_fields
from jaxchaos.envs.chaotic.system import System
from jaxchaos.envs.chaotic.timing import Timing

DEFAULT_CONTROL_COST, MAX_DELAY = 0.1, 1000


class FlowState(NamedTuple):
    x: Array
    observation: Array  # With its measurement noise.
    timing: Timing


@component
class FlowControl(System):
    """Drive an ordinary differential equation to a fixed point, an orbit, a setpoint or zero error.

    A step integrates

        dx = field(x, u, **parameters) dt + process_noise dW

    over the time `dt` by the classical Runge-Kutta method (RK4), with the action `u` held constant.
    If it ends at the Euclidean `distance` from the target, its reward is

        (1 - control_cost * mean((u / bound)^2)) / sqrt(1 + (distance / window)^2)

    where `bound` is the largest magnitude in `force`. Without a `setpoint` or an `error`, the
    target is a solution of the unforced flow, which Newton's method finds and `target()` returns.

    The observation has the sensors, each angle as its cosine and sine; then the cosine and sine of
    the drive's phase, if there is a `drive_period`; and then a moving setpoint.

    A subclass may override `reward`, `distance` and `on_target`, in which `self.time` is the time.
    A missing or unreachable target, an inaccurate step and a diverging state are faults (runtime
    errors).

    Args:
        field: The vector field: a JAX function of `x`, (coordinates,), and `u`, (controls,), that
            returns dx/dt. A parameter named `t`, in any position, receives the time since the start
            of the episode.
        force: The `Box` of the control input `u`, with finite bounds.
        dt: The duration of a step.
        start: The range (low, high) of each coordinate in which episodes start uniformly.
        near: Of several candidates, the target is the one closest to this point, (coordinates,).
            With None, it is the most central fixed point, the orbit with the shortest period or,
            in a driven flow, the least unstable orbit.
        period: 0 for a fixed point. Otherwise the target is a periodic orbit on which the first
            coordinate has this many local maxima, at most 16. In a driven flow it is the number of
            drive periods, and 0 means 1. Default: 0.
        parameters: The keyword arguments of `field`, `setpoint` and `error`, as a dict of numbers
            or arrays. Each function receives those that it accepts. They are traced, so a sweep
            over them does not recompile.
        sensors: The indices of the observed coordinates. With None, all are observed.
        noise: The standard deviation of the Gaussian measurement noise. Default: 0.0.
        window: The tolerance: the distance from the target below which a state is on target. With
            None, it is 5% of the attractor's RMS distance from the centre of the target or, without
            an attractor, of that of the initial states. `prepare().window` gives the number.
        max_steps: The length of an episode. Default: 400.
        settle: The number of burn-in steps, without force or noise, between `start` and an episode.
            Default: 0.
        substeps: The number of Runge-Kutta steps in `dt`. Default: 4.
        control_cost: The weight of the squared control input in the reward. Default: 0.1.
        drive_period: The period in time of a `field` that depends on `t`. It may be None if the
            goal is a `setpoint` or an `error`.
        setpoint: The target, instead of a solution of the unforced flow: a point that a constant
            force can hold, (coordinates,), or a function of the time that returns a point.
        error: Instead of a target, a function of `x`, and optionally `t`, that returns a vector to
            drive to zero. Its norm is the distance. If it depends on `t`, the observation ends with
            its value at the centre of `start`.
        angles: The indices of the coordinates that wrap at 2 pi. They stay in [-pi, pi].
        delay: The number of steps before an action takes effect, at most 1,000. The control input
            is zero until the first one does. Default: 0.
        process_noise: The standard deviation per square root of time of the white noise on `x`: a
            number, or one for each coordinate. None omits it.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxchaos as jc
        >>> def pendulum(x, u, gravity):
        ...     return jnp.array([x[1], u[0] - gravity * jnp.sin(x[0])])
        >>> start, parameters = [[-1, 1], [-1, 1]], {"gravity": 9.8}
        >>> env = jc.FlowControl(
        ...     pendulum, jc.Box(-5, 5), 0.05, start, near=[3, 0], parameters=parameters
        ... )
        >>> round(float(env.target()[0, 0]), 4)
        3.1416
    """

    field: Callable[..., Array]
    force: Box
    dt: float = component_field(above=0)
    start: tuple[tuple[float, ...], ...] = component_field()
    near: Any = None
    period: int = component_field(0, at_least=0, at_most=16)
    parameters: dict[str, Any] = component_field(default_factory=dict)
    sensors: tuple[int, ...] | None = None
    noise: float = component_field(0.0, at_least=0)
    window: float | None = component_field(None, above=0)
    max_steps: int = component_field(400, at_least=1, at_most=10**9)
    settle: int = component_field(0, at_least=0, at_most=10**6)
    substeps: int = component_field(4, at_least=1, at_most=10_000)
    control_cost: float = component_field(DEFAULT_CONTROL_COST, at_least=0, kw_only=True)
    drive_period: float | None = component_field(None, above=0, kw_only=True)
    setpoint: Any = component_field(None, kw_only=True)
    error: Callable[..., Any] | None = component_field(None, kw_only=True)
    angles: tuple[int, ...] = component_field((), kw_only=True)
    delay: int = component_field(0, at_least=0, at_most=MAX_DELAY, kw_only=True)
    process_noise: Any = component_field(None, kw_only=True)

    time = 0.0  # Not a field: `bind_time` sets it.

    def _convert_fields(self) -> dict[str, Any]:
        return convert_fields(self)

    def validate(self) -> None:
        """Raise `ValueError` if the fields conflict, or a function returns the wrong shape."""
        check_fields(self)

    # The equations.

    @property
    def is_driven(self) -> bool:
        """Whether `field` depends on the time."""
        return has_time_parameter(self.field, self.parameters)

    @property
    def is_time_dependent(self) -> bool:
        """Whether `field` or the target depends on the time."""
        return self.is_driven or self.has_moving_target

    @property
    def dynamics(self) -> FlowDynamics:
        def evaluate_field(x: Array, u: Array, time: Any) -> Array:
            return jnp.asarray(call_with_time(self.field, (x, u), time, self.parameters), float)

        time = self.time if self.is_driven else None
        return FlowDynamics(
            evaluate_field, self.dt, self.substeps, self.observed_indices, time, self.angles
        )

    def bind_time(self, time: Any) -> Self:
        return replace_unchecked(self, time=time)

    def bind_state_time(self, state: FlowState) -> Self:
        return self.bind_time(state.timing.get_time(self.dt))

    @property
    def _period_steps(self) -> Any:
        """The steps after which the clock wraps, which keeps a phase exact in a long episode."""
        is_periodic = self.drive_period is not None and not self.has_moving_target
        return self.drive_period / self.dt if is_periodic else None  # type: ignore[operator]

    def init_timing(self) -> Timing:
        elapsed_steps = jnp.zeros((), jnp.int32 if self._period_steps is None else float)
        return Timing(
            elapsed_steps if self.is_time_dependent else None,
            jnp.zeros((self.delay, len(self.force))) if self.delay else None,
        )

    def advance_timing(self, timing: Timing, force: Array) -> tuple[Timing, Array]:
        return timing.advance(force, self._period_steps)

    # The goal.

    @property
    def has_natural_target(self) -> bool:
        return self.setpoint is None and self.error is None

    @property
    def has_moving_target(self) -> bool:
        """Whether `setpoint` or `error` depends on the time."""
        if self.error is not None:
            return has_time_parameter(self.error, self.parameters)
        return isinstance(self.setpoint, MovingSetpoint)

    @property
    def has_fixed_linearization(self) -> bool:
        return self.has_natural_target or not (self.error or self.is_time_dependent)

    @property
    def trim_force(self) -> Array:
        return super().trim_force if self.analysis.trim is None else self.analysis.trim.control

    def get_setpoint(self) -> Array:
        """Evaluate `setpoint` at the current time.

        Returns:
            The point, (coordinates,).
        """
        point = self.setpoint
        if isinstance(point, MovingSetpoint):
            point = point(self.time, **select_parameters(point.function, self.parameters))
        return jnp.atleast_1d(jnp.asarray(point, float))

    def _evaluate_error(self, x: Array) -> Array:
        value = call_with_time(self.error, (x,), self.time, self.parameters)  # type: ignore[arg-type]
        return jnp.atleast_1d(jnp.asarray(value, float))

    def compute_error(self, x: Array) -> Array:
        """Compute the vector that a `setpoint` or an `error` requires to be zero.

        Args:
            x: The state, (coordinates,).

        Returns:
            The offset from the setpoint or the value of `error`, with angles wrapped.
        """
        if self.error is None:
            return wrap_angles(x - self.get_setpoint(), self.angles)
        return evaluate_modulo_angles(self._evaluate_error, x, self.angles)

    def find_offset(self, points: Array, x: Array) -> tuple[Array, Array]:
        if not self.has_natural_target:
            return jnp.int32(0), self.compute_error(x)
        if self.drive_period is None:
            return find_nearest_point(points, x, is_polyline=True, angles=self.angles)
        phase = jnp.asarray(self.time / self.drive_period)
        return find_point_in_phase(points, x, phase, self.angles)

    def distance(self, x: Array) -> Array:
        return jnp.linalg.norm(self.find_offset(self.orbit.points, jnp.asarray(x, float))[1])

    def on_target(self, x: Array) -> Array:
        return System.on_target(self._resolve_window(), x)

    def reward(self, x: Array, force: Array) -> Array:
        """Compute the reward of a step. A subclass may override this.

        Args:
            x: The state at the end of the step, (coordinates,).
            force: The step's action, (controls,).

        Returns:
            A scalar.
        """
        env = self._resolve_window()
        cost = self.control_cost * jnp.mean(self.get_force_fraction(force) ** 2)
        # The cost decays with distance. Otherwise, far from the target, u = 0 is a local optimum.
        return (1 - cost) / jnp.hypot(1, env.distance(x) / env.window)

    @derived
    def analysis(self) -> FlowAnalysis:
        """The target, the attractor's size and the initial states, from the unforced flow."""
        return compute_constant(compute_flow_analysis, self)

    def _resolve_window(self) -> Any:
        """Return a copy that carries its derived properties, and whose `window` is a number."""
        env = precompute_properties(self)
        if env.window is not None:
            return env
        return replace_unchecked(env, window=env.analysis.default_window)

    def prepare(self) -> "FlowControl":
        return FlowControl._resolve_window(super().prepare())  # type: ignore[arg-type]

    @property
    def orbit(self) -> Orbit:
        return self.analysis.orbit

    # The observation.

    @property
    def observed_indices(self) -> tuple[int, ...]:
        return tuple(range(len(self.start))) if self.sensors is None else self.sensors

    @property
    def _angle_sensors(self) -> tuple[int, ...]:
        return tuple(i for i, index in enumerate(self.observed_indices) if index in self.angles)

    def _get_time_features(self) -> list[Array]:
        """Return the parts of the observation that depend only on the time."""
        signals = []
        if self.drive_period is not None:
            phase = TWO_PI * self.time / self.drive_period
            signals.append(jnp.stack([jnp.cos(phase), jnp.sin(phase)]))
        if self.has_moving_target and self.error is None:
            signals.append(encode_angles(self.get_setpoint(), self.angles))
        elif self.has_moving_target:
            signals.append(self.compute_error(jnp.asarray(np.mean(self.start, axis=1))))
        return signals

    def encode_measurement(self, measurement: Array) -> Array:
        encoded = encode_angles(measurement, self._angle_sensors)
        return jnp.concatenate([encoded, *self._get_time_features()])

    def decode_observation(self, observation: Array, expected: Array | float = 0.0) -> Array:
        angles = self._angle_sensors
        measurement = decode_angles(observation[: len(self.observed_indices) + len(angles)], angles)
        return unwrap_angles(measurement, expected, angles)

    def observe(self, state: FlowState) -> Array:
        return state.observation

    def get_coordinates(self, state: FlowState) -> Array:
        return state.x

    def signals(self, state: FlowState) -> dict[str, Array]:
        if self.setpoint is None:
            return super().signals(state)
        setpoint = wrap_angles(self.bind_state_time(state).get_setpoint(), self.angles)
        return super().signals(state) | {"setpoint": setpoint}

    # The episode.

    @property
    def spec(self) -> Spec:
        size, sensor_count = len(self.start), len(self.observed_indices)
        feature_count = (
            sensor_count + len(self._angle_sensors) + 2 * (self.drive_period is not None)
        )
        if self.has_moving_target and self.error is None:
            feature_count += size + len(self.angles)
        elif self.has_moving_target:
            feature_count += jax.eval_shape(lambda: self._evaluate_error(jnp.zeros(size))).size
        return Spec(
            self.force,
            features=feature_count,
            max_steps=self.max_steps,
            reset_draws=sensor_count + size,
            step_draws=sensor_count + (0 if self.process_noise is None else self.substeps * size),
        )

    def reset(self, draws: Array) -> FlowState:
        uniforms = draws[len(self.observed_indices) :]
        if self.settle:
            index = (uniforms[0] * INITIAL_STATE_COUNT).astype(jnp.int32)
            x = take_row(self.analysis.initial_states, index)
        else:
            low, high = jnp.array(self.start, float).T
            x = wrap_angles(low + uniforms * (high - low), self.angles)
        return self._make_state(x, self.init_timing(), draws)

    def step(self, state: FlowState, action: Array, draws: Array) -> tuple[FlowState, Array, Array]:
        timing, force = self.advance_timing(state.timing, action)
        x = self.bind_state_time(state).dynamics.step(
            state.x, force, self._sample_disturbances(draws)
        )
        state = self._make_state(x, timing, draws)
        return (
            state,
            self._resolve_window().bind_state_time(state).reward(x, action),
            jnp.bool(False),
        )

    def _sample_disturbances(self, draws: Array) -> Array | None:
        """Return dW/dt, held constant over each substep, for which the variance is second order."""
        if self.process_noise is None:
            return None
        normals = normal(draws[len(self.observed_indices) :]).reshape(self.substeps, -1)
        return jnp.atleast_2d(self.process_noise) * jnp.sqrt(self.substeps / self.dt) * normals

    def _make_state(self, x: Array, timing: Timing, draws: Array) -> FlowState:
        measurement = self.dynamics.observe(x)
        measurement += self.noise * normal(draws[: len(measurement)])
        observation = self.bind_time(timing.get_time(self.dt)).encode_measurement(measurement)
        return FlowState(x, observation, timing)

    def get_integration_faults(self) -> dict[str, Array]:
        return {
            f"the step dt is too long to integrate in {self.substeps} substeps: shorten dt or, "
            "especially if the flow is stiff, raise substeps": self.analysis.is_step_too_long
        }

    def faults(self, state: FlowState) -> dict[str, Array]:
        return get_fault_flags(self._resolve_window().bind_state_time(state), state.x)

    def describe_fault(self, message: str) -> str:
        return add_fault_values(self, message)
