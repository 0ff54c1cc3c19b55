"""Fitted policy iteration: regress the critic on its λ-returns, then maximise its advantage."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxchaos.agents.actor_critic.critic import Critic, get_outgoing_actions
from jaxchaos.backend.numerics import compute_safe_sqrt
from jaxchaos.core.components import component
from jaxchaos.learning.normalization import RewardStatistics
from jaxchaos.learning.replay_buffer import ReplayBuffer, Transition, shift_to_next_step
from jaxchaos.learning.returns import compute_constant_return, compute_lambda_returns
from jaxchaos.learning.ridge import Ridge

ERROR_SAMPLE_COUNT = 8  # The number of weight errors from which a slope's error is estimated.
MAX_NOISE_TO_SIGNAL = 6  # Bounds the regularisation that grows with this ratio.


class Readout(NamedTuple):
    critic: Critic
    actor: Array  # (actor features, action size)
    mean_slope_magnitude: Array  # (action size,)
    noise_to_signal: Array  # The RMS residual of A over the norm of `mean_slope_magnitude`, from 1.
    td_error_correlation: Array  # The absolute correlation of a TD error with the subsequent ones.
    slope_errors: Array  # (actor features, ERROR_SAMPLE_COUNT): samples of the error in `slope`.


def sample_slope_errors(readout: Readout, ridge: Ridge, normal_samples: Array) -> Array:
    """Transform `normal_samples` to `Readout.slope_errors`, cycling through the action's axes."""
    critic, (size, action_size) = readout.critic, readout.actor.shape
    errors = ridge.sample_weight_errors(normal_samples.T).T[len(critic.value) : -action_size]
    errors = errors.reshape(size, action_size, ERROR_SAMPLE_COUNT)
    samples = [errors[:, index % action_size, index] for index in range(ERROR_SAMPLE_COUNT)]
    return jnp.stack(samples, 1) * jnp.sqrt(readout.noise_to_signal)


@component
class FittedPolicyIteration:
    """The learning rule of `ChaoticActorCritic`, for the rewards minus `rewards.get_offset()`.

    `reward_curvature` is the quadratic cost of each action in the reward itself.
    """

    discount: float
    trace_decay: float
    multistep_scale: float
    step_size: float
    damping: float
    curvature_scale: float
    rewards: RewardStatistics
    reward_curvature: Array

    def compute_residuals(
        self, readout: Readout, segments: Transition
    ) -> tuple[Array, Array, Array, Array]:
        """Compute at each step the residual of V, the one-step residual of A, the λ-return minus
        the one-step return, and the slopes."""
        critic, (is_valid, actions) = readout.critic, get_outgoing_actions(segments)
        values, baselines, slopes, greedy_actions = critic.predict(segments, readout.actor)
        advantages = critic.compute_action_advantage(slopes, actions)
        regret = critic.compute_action_advantage(slopes, greedy_actions) - advantages
        offset = self.rewards.get_offset()
        low, high = compute_constant_return(self.rewards.get_centered_bounds(offset), self.discount)
        rewards, clipped_values = segments.reward - offset, jnp.clip(values, low, high)
        discounts = self.discount * ~segments.is_terminal
        terms = rewards, clipped_values, discounts, self.trace_decay * is_valid
        returns = compute_lambda_returns(*(shift_to_next_step(x).T for x in terms)).T
        one_step_returns = shift_to_next_step(rewards + discounts * clipped_values)
        return (
            jnp.clip(returns + regret, low, high) - values,
            (one_step_returns - values - baselines - advantages) * is_valid,
            (returns - one_step_returns) * is_valid,
            slopes * is_valid[None],
        )

    def fit_critic(self, readout: Readout, ridge: Ridge, buffer: ReplayBuffer) -> Readout:
        """Regress the critic once on its own returns over `buffer`."""
        critic = readout.critic
        multistep_weight = self.multistep_scale * readout.td_error_correlation
        multistep_weight = jnp.minimum(multistep_weight * (1 - 1 / readout.noise_to_signal), 1)

        def sum_block(segments: Transition) -> tuple[Critic, Array, Array]:
            value_residuals, td, future, slopes = self.compute_residuals(readout, segments)
            residuals = td + multistep_weight * future
            return (
                critic.compute_xty(segments, value_residuals, residuals),
                jnp.abs(slopes).sum((1, 2)),
                jnp.stack([residuals**2, td**2, future**2, td * future]).sum((1, 2)),
            )

        zeros = jax.tree.map(jnp.zeros_like, (critic, critic.curvature, jnp.zeros(4)))
        xty, slope_sums, moments = buffer.sum_over_blocks(sum_block, zeros)
        residual_squares, td_squares, future_squares, cross_products = moments
        weights = critic.advantage_weights
        step_size = self.step_size / readout.noise_to_signal**0.5
        weights += step_size * (ridge.refine(weights, xty.advantage_weights) - weights)
        count = jnp.maximum(buffer.count_transitions(), 1)
        slope_norm = compute_safe_sqrt(jnp.sum((slope_sums / count) ** 2))
        ratio = compute_safe_sqrt(residual_squares / count) / slope_norm
        correlation = jnp.abs(cross_products) / jnp.sqrt(td_squares) / jnp.sqrt(future_squares)
        return readout._replace(
            critic=critic.replace_weights(ridge.refine(critic.value, xty.value), weights),
            mean_slope_magnitude=slope_sums / count,
            noise_to_signal=jnp.clip(jnp.nan_to_num(ratio, nan=1), 1, MAX_NOISE_TO_SIGNAL),
            td_error_correlation=jnp.nan_to_num(correlation, posinf=0),
        )

    def update_actor(self, readout: Readout) -> Readout:
        """Set the actor to a damped Newton step on the advantage, from the zero action.

        The fitted curvature is a mean over states, which gives too little gain near a target. It is
        therefore multiplied by `curvature_scale`, but not to below `reward_curvature`.
        """
        critic = readout.critic
        curvature = jnp.maximum(self.curvature_scale * critic.curvature, self.reward_curvature)
        damped = (jnp.maximum(curvature, 0) + self.damping * readout.mean_slope_magnitude)[None]
        return readout._replace(actor=jnp.where(damped > 0, critic.slope / damped, 0))
