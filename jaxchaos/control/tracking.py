"""The receding-horizon linear quadratic regulator, for a target that has no fixed linear model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxchaos.backend.batching import tree_where
from jaxchaos.backend.numerics import dot
from jaxchaos.backend.small_matrices import matmul, solve_positive_definite
from jaxchaos.control.state_feedback import StateFeedback
from jaxchaos.core.components import component
from jaxchaos.dynamics.angles import wrap_angles
from jaxchaos.dynamics.state_space import linearize
from jaxchaos.envs.chaotic.flow_control import FlowControl


class Plan(NamedTuple):
    """The policy `u = controls[k] + gains[k] (x - states[k])` for each of the next steps `k`.

    Controls are fractions of their bounds.
    """

    states: Array  # (horizon, coordinates)
    controls: Array  # (horizon, controls)
    gains: Array  # (horizon, controls, coordinates)


class _Stage(NamedTuple):
    """One step of a predicted trajectory, linearised. The error is at its end, in windows."""

    control: Array
    state_jacobian: Array
    control_jacobian: Array
    error: Array
    error_jacobian: Array


@component
class TrackingRegulator(StateFeedback):
    """The agent of `lqr` for a moving setpoint, an `error` function, or a driven flow's setpoint.

    Each step is one iteration of iterative LQR (Li and Todorov, 2004). It predicts a trajectory
    under the previous plan, linearises the dynamics and the error along it, and solves the Riccati
    recursion backwards. A control input at its bound has no feedback (Tassa et al., 2014).

    Attributes:
        effort: The weight of the squared control input.
        horizon: The number of steps to predict.
    """

    model: FlowControl
    effort: float
    horizon: int

    def init_plan(self) -> Plan:
        size, control_count = len(self.model.start), len(self.model.force)
        shapes = (size,), (control_count,), (control_count, size)
        return Plan(*(jnp.zeros((self.horizon, *shape)) for shape in shapes))

    def compute_control(self, x: Array, time: Any, plan: Plan) -> tuple[Array, Plan]:
        times = time + self.model.dt * jnp.arange(self.horizon)
        # The previous plan only sets the point of linearisation. Rounding errors in its derivative
        # would add spurious Lyapunov exponents.
        states, controls, next_states = self._predict_trajectory(x, times, lax.stop_gradient(plan))
        stages = jax.vmap(self._linearize_stage)(states, controls, times)
        plan = Plan(states, *self._solve_backward(stages))
        is_finite = jnp.isfinite(sum(values.sum() for values in plan))
        control = self._clip(jnp.where(is_finite, plan.controls[0], 0)) * self.model.force_bound
        next_plan = Plan(next_states, *(jnp.concatenate([x[1:], x[-1:]]) for x in plan[1:]))
        return control, tree_where(is_finite, next_plan, self.init_plan())

    def _clip(self, control: Array) -> Array:
        box, get_fraction = self.model.force, self.model.get_force_fraction
        return jnp.clip(control, get_fraction(box.low), get_fraction(box.high))

    def _step_model(self, x: Array, control: Array, time: Array) -> Array:
        return self.model.bind_time(time).dynamics.step(x, control * self.model.force_bound)

    def _predict_trajectory(self, x: Array, times: Array, plan: Plan) -> tuple[Array, Array, Array]:
        """Return the state, the control and the next state of each step under `plan`."""

        def take_step(x: Array, inputs: tuple[Array, Plan]) -> tuple[Array, Any]:
            time, policy = inputs
            offset = wrap_angles(x - policy.states, self.model.angles)
            control = self._clip(policy.controls + dot(offset, policy.gains.T))
            next_x = self._step_model(x, control, time)
            return next_x, (x, control, next_x)

        return lax.scan(take_step, x, (times, plan))[1]

    def _linearize_stage(self, x: Array, control: Array, time: Array) -> _Stage:
        model: Any = self.model.bind_time(time + self.model.dt)
        next_x, a, b = linearize(lambda x, u: self._step_model(x, u, time), x, control)
        error, error_jacobian = linearize(lambda x: model.compute_error(x) / model.window, next_x)
        return _Stage(control, a, b, error, error_jacobian)

    def _solve_backward(self, stages: _Stage) -> tuple[Array, Array]:
        """Return the optimal controls and gains. The cost-to-go of a deviation `d` from the
        predicted trajectory is `d P d + 2 p d`, with `P = hessian` and `p = gradient`."""

        def solve_stage(cost_to_go: tuple[Array, Array], stage: _Stage) -> tuple[Any, Any]:
            a, b = stage.state_jacobian, stage.control_jacobian
            hessian = cost_to_go[0] + matmul(stage.error_jacobian.T, stage.error_jacobian)
            gradient = cost_to_go[1] + dot(stage.error, stage.error_jacobian)
            bt_p = matmul(b.T, hessian)
            control_hessian = self.effort * jnp.eye(len(bt_p)) + matmul(bt_p, b)
            control_gradient = self.effort * stage.control + dot(gradient, b)
            right_side = jnp.column_stack([control_gradient, matmul(bt_p, a)])
            solution = -solve_positive_definite(control_hessian, right_side)

            unclipped_control = stage.control + solution[:, 0]
            control = self._clip(unclipped_control)
            gain = jnp.where((control == unclipped_control)[:, None], solution[:, 1:], 0)
            closed_loop = a + matmul(b, gain)
            gradient += dot(control - stage.control, bt_p)
            gradient = self.effort * dot(control, gain) + dot(gradient, closed_loop)
            hessian = matmul(closed_loop.T, matmul(hessian, closed_loop))
            hessian += self.effort * matmul(gain.T, gain)
            return (hessian, gradient), (control, gain)

        size = len(self.model.start)
        final_cost = jnp.zeros((size, size)), jnp.zeros(size)
        return lax.scan(solve_stage, final_cost, stages, reverse=True)[1]
