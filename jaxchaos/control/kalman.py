"""The extended Kalman filter (EKF), for any `Dynamics`."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxchaos.backend.numerics import dot
from jaxchaos.backend.small_matrices import matmul
from jaxchaos.core.components import component
from jaxchaos.dynamics.state_space import Dynamics, linearize


class StateEstimate(NamedTuple):
    """A Gaussian distribution over the state."""

    mean: Array  # (coordinates,)
    covariance: Array  # (coordinates, coordinates)


@component
class ExtendedKalmanFilter:
    """Estimates the state of a `Dynamics` with additive white Gaussian noise.

        next_state = dynamics.step(state, control) + process_noise_std * w
        observation = dynamics.observe(state) + measurement_noise_std * v

    Attributes:
        prior: The mean and the covariance of the initial state, before its process noise.
        measurement_noise_std: The standard deviation of each sensor's noise.
        process_noise_std: The standard deviation of the noise in one step: a number, or one for
            each coordinate.
    """

    prior: Any
    measurement_noise_std: float
    process_noise_std: Any

    def init_state(self) -> StateEstimate:
        """Return the estimate before the first observation."""
        return self._add_process_noise(*map(jnp.asarray, self.prior))

    def predict_state(
        self, dynamics: Dynamics, estimate: StateEstimate, control: Array
    ) -> StateEstimate:
        """Return the estimate one step later, under `control` (the time update)."""
        mean, jacobian = linearize(lambda x: dynamics.step(x, control), estimate.mean)
        covariance = matmul(matmul(jacobian, estimate.covariance), jacobian.T)
        return self._add_process_noise(mean, covariance)

    def update_state(
        self, dynamics: Dynamics, estimate: StateEstimate, observation: Array
    ) -> StateEstimate:
        """Return `estimate` conditioned on `observation` (the measurement update).

        The sensors are processed sequentially, with one linearisation at the mean of `estimate`.
        Since their noise is independent, this equals the joint update and needs no matrix inverse.
        """
        predicted_observation, jacobian = linearize(dynamics.observe, estimate.mean)

        def update_scalar(carry: StateEstimate, sensor: Any) -> tuple[StateEstimate, None]:
            gradient, innovation = sensor
            cross_covariance = dot(gradient, carry.covariance)
            variance = dot(gradient, cross_covariance) + self.measurement_noise_std**2
            gain = cross_covariance / variance
            mean = carry.mean + gain * (innovation - dot(gradient, carry.mean - estimate.mean))
            return StateEstimate(mean, carry.covariance - jnp.outer(gain, cross_covariance)), None

        return lax.scan(update_scalar, estimate, (jacobian, observation - predicted_observation))[0]

    def _add_process_noise(self, mean: Array, covariance: Array) -> StateEstimate:
        noise = jnp.atleast_2d(self.process_noise_std) ** 2 * jnp.eye(len(mean))
        # Symmetrise, since rounding errors would otherwise accumulate in the antisymmetric part.
        return StateEstimate(mean, (covariance + covariance.T) / 2 + noise)
