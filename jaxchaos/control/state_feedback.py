"""State feedback through a model, which compensates for partial sensors and an actuator delay."""

from abc import abstractmethod
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxchaos.backend.batching import tree_where
from jaxchaos.control.baselines import ClassicalController
from jaxchaos.control.kalman import ExtendedKalmanFilter, StateEstimate
from jaxchaos.core.components import component
from jaxchaos.core.interfaces import PyTree, Spec, TimeStep
from jaxchaos.envs.chaotic.system import System
from jaxchaos.envs.chaotic.timing import Timing


class FeedbackState(NamedTuple):
    """The state of a `StateFeedback`. Each attribute is None if the controller does not need it.

    Attributes:
        mean: The estimator's mean before the next observation.
        covariance: Its covariance.
        timing: A copy of the task's clock and delay line.
        plan: The subclass's own state.
    """

    mean: Any
    covariance: Any
    timing: Timing
    plan: PyTree


@component
class StateFeedback(ClassicalController):
    """Applies a control law to the state in which the control input will take effect.

    The estimator gives the current state, from which the model predicts that one under the pending
    inputs. For a linear system, this is optimal by the separation principle.

    Attributes:
        model: The system, without its derived properties.
        estimator: The state estimator, or None if the observation is the exact state. It restarts
            from its prior at each episode, and whenever its estimate is not finite.
    """

    model: System
    estimator: ExtendedKalmanFilter | None

    def init_plan(self) -> PyTree:
        return None

    @abstractmethod
    def compute_control(self, x: Array, time: Any, plan: PyTree) -> tuple[Array, PyTree]:
        """Return the control input, within its bounds, for `x` at `time`, and the next `plan`."""

    def init(self, weights: None, spec: Spec) -> FeedbackState:
        mean, covariance = self.estimator.init_state() if self.estimator else (None, None)
        return FeedbackState(mean, covariance, self.model.init_timing(), self.init_plan())

    def step(
        self, weights: None, state: FeedbackState, now: TimeStep, draws: Array
    ) -> tuple[FeedbackState, Array, Array]:
        state = tree_where(now.first, self.init(weights, self.model.spec), state)
        time = state.timing.get_time(self.model.dt)  # type: ignore[attr-defined]
        estimate = self._update_estimate(StateEstimate(*state[:2]), now.observation)
        x, action_time = self._predict_over_delay(estimate.mean, time, state.timing)
        control, plan = self.compute_control(x, action_time, state.plan)
        timing, force = self.model.advance_timing(state.timing, control)
        if self.estimator is None:
            return FeedbackState(None, None, timing, plan), control, jnp.bool(True)
        estimate = self.estimator.predict_state(
            self.model.bind_time(time).dynamics, estimate, force
        )
        return FeedbackState(*estimate, timing, plan), control, jnp.bool(True)

    def _update_estimate(self, estimate: StateEstimate, observation: Array) -> StateEstimate:
        if self.estimator is None:
            return estimate._replace(mean=self.model.decode_observation(observation))
        is_finite = jnp.isfinite(estimate.mean.sum() + estimate.covariance.sum())
        estimate = tree_where(is_finite, estimate, self.estimator.init_state())
        dynamics = self.model.dynamics
        measurement = self.model.decode_observation(observation, dynamics.observe(estimate.mean))
        return self.estimator.update_state(dynamics, estimate, measurement)

    def _predict_over_delay(self, x: Array, time: Any, timing: Timing) -> tuple[Array, Any]:
        """Return the state and the time after the pending control inputs have acted."""
        if timing.pending_forces is None:
            return x, time

        def apply_force(carry: tuple[Array, Array], force: Array) -> tuple[Any, None]:
            model: Any = self.model.bind_time(carry[1])
            return (model.dynamics.step(carry[0], force), carry[1] + model.dt), None

        return lax.scan(apply_force, (x, jnp.asarray(time, float)), timing.pending_forces)[0]
