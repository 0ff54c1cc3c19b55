"""Online centring and scaling of rewards."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxchaos.core.components import component, field
from jaxchaos.core.interfaces import TimeStep
from jaxchaos.learning.normalization import EMPTY_BOUND, RewardStatistics

MAX_HORIZON = 10_000  # Replaces 1 / (1 - discount) where the discount is 1.
STEP_PENALTY_WEIGHT = 0.1  # Of a non-terminal penalty in the scale, since good policies avoid it.
PRIOR_GAIN_RATIO = 10  # A table's assumed gain over its worst loss, until it has observed a gain.


class Interval(NamedTuple):
    low: Array
    high: Array

    def extend_if(self, condition: Array, value: Array) -> "Interval":
        low, high = jnp.minimum(self.low, value), jnp.maximum(self.high, value)
        return Interval(jnp.where(condition, low, self.low), jnp.where(condition, high, self.high))

    def limit_to(self, low: Array, high: Array) -> "Interval":
        return Interval(jnp.maximum(self.low, low), jnp.minimum(self.high, high))

    def get_extents(self, center: Array) -> tuple[Array, Array]:
        """Return how far the interval extends below and above `center`, or zeros if it is empty."""
        return jnp.maximum(center - self.low, 0), jnp.maximum(self.high - center, 0)


class RewardScalingState(NamedTuple):
    """Statistics of the terminal rewards, and of the other rewards, which are step rewards."""

    sample_count: Array  # Of step rewards.
    median_reward: Array  # A streaming estimate of the median step reward.
    step_rewards: Interval
    terminal_rewards: Interval
    episode_length: Array
    min_episode_length: Array  # Of the episodes that terminated, or `EMPTY_BOUND`.
    statistics: RewardStatistics

    @property
    def has_terminated(self) -> Array:
        return self.min_episode_length < EMPTY_BOUND

    def clip_outliers(self, timestep: TimeStep) -> tuple["RewardScalingState", TimeStep]:
        """Clip the reward, and the statistics of earlier rewards, to the robust bounds."""
        statistics = self.statistics.add_reward(timestep.reward, timestep.terminal, timestep.learn)
        low, high = statistics.get_bounds()
        median = self.median_reward
        state = self._replace(
            median_reward=jnp.where(self.sample_count > 0, jnp.clip(median, low, high), median),
            step_rewards=self.step_rewards.limit_to(low, high),
            terminal_rewards=self.terminal_rewards.limit_to(low, high),
            statistics=statistics,
        )
        return state, timestep._replace(reward=jnp.clip(timestep.reward, low, high))

    def add_timestep(self, timestep: TimeStep) -> "RewardScalingState":
        is_step = timestep.learn & ~timestep.terminal
        is_terminal = timestep.learn & timestep.terminal
        count = self.sample_count + is_step
        length = jnp.where(timestep.learn, self.episode_length + 1, 0)
        rewards = self.step_rewards.extend_if(is_step, timestep.reward)
        # Robbins-Monro estimation of the median, with a step size of the range over the count.
        limit = jnp.where(count > 1, (rewards.high - rewards.low) / count, EMPTY_BOUND)
        median = jnp.clip(timestep.reward, self.median_reward - limit, self.median_reward + limit)
        return self._replace(
            sample_count=count,
            median_reward=jnp.where(is_step, median, self.median_reward),
            step_rewards=rewards,
            terminal_rewards=self.terminal_rewards.extend_if(is_terminal, timestep.reward),
            episode_length=length,
            min_episode_length=jnp.where(
                is_terminal, jnp.minimum(self.min_episode_length, length), self.min_episode_length
            ),
        )

    def get_value_range(self, horizon: Array | float) -> tuple[Array, Array]:
        """Return the largest loss and the largest gain in value that one reward has caused."""
        step_loss, step_gain = self.step_rewards.get_extents(self.median_reward)
        loss, gain = self.terminal_rewards.get_extents(horizon * self.median_reward)
        has_terminated = self.has_terminated  # Until then, a reward may recur over the horizon.
        return (
            jnp.maximum(loss, step_loss * jnp.where(has_terminated, STEP_PENALTY_WEIGHT, horizon)),
            jnp.maximum(gain, step_gain * jnp.where(has_terminated, 1, horizon)),
        )


@component
class RewardScaling:
    """Online reward centring and scaling that preserves the optimal policy.

        step reward     = (reward - median) / scale
        terminal reward = (reward - median * horizon) / scale

    `median` is the running median of the non-terminal rewards, and `horizon` is
    `1 / (1 - discount)`. A constant cost per step thus becomes a terminal reward, and a constant
    reward per step a terminal penalty. `scale` is the largest change in value that one reward has
    caused. Outlying rewards are clipped.

    For a vector observation there are two additions. Rewards are shifted so that a value of zero is
    optimistic. And since a network cannot resolve very small values, the horizon is extended to the
    length of the shortest episode that has terminated.

    Args:
        patience: The largest horizon of that extension, in steps. With 0 the agent's discount is
            kept. Default: 100.0.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.ChaoticQ(reward_scaling=jc.RewardScaling(patience=0)).reward_scaling
        RewardScaling(patience=0.0)
    """

    patience: float = field(100.0, at_least=0)

    def init(self) -> RewardScalingState:
        """Create the statistics of an empty stream."""
        zero, bound = jnp.zeros(()), jnp.full((), EMPTY_BOUND, float)
        empty = Interval(bound, -bound)
        return RewardScalingState(
            zero, zero, empty, empty, zero, bound, RewardStatistics.create_empty()
        )

    def step(
        self, state: RewardScalingState, timestep: TimeStep, discount: float, optimism: float
    ) -> tuple[RewardScalingState, TimeStep, Array]:
        """Update the statistics if `timestep.learn` is true, and transform the reward.

        Args:
            state: The statistics so far.
            timestep: The step whose reward is transformed.
            discount: The agent's discount factor.
            optimism: The initial value for a vector observation, relative to the largest gain.

        Returns:
            The next state, `timestep` with the transformed reward, and the discount to use.
        """
        state, timestep = state.clip_outliers(timestep)
        state = state.add_timestep(timestep)
        is_vector, decay_rate = timestep.observation.ndim > 0, jnp.asarray(1 - discount)
        if is_vector:
            min_horizon = jnp.minimum(state.min_episode_length, self.patience)
            decay_rate = jnp.minimum(decay_rate, 1 / min_horizon)
        horizon = 1 / jnp.maximum(decay_rate, 1 / MAX_HORIZON)
        loss, gain = state.get_value_range(horizon)
        if not is_vector:
            loss *= jnp.where((gain > 0) | ~state.has_terminated, 1, PRIOR_GAIN_RATIO)
        scale = jnp.maximum(loss, gain)
        scale, gain = jnp.where(scale > 0, scale, 1), jnp.where(scale > 0, gain, 1)

        reward = timestep.reward - state.median_reward * jnp.where(timestep.terminal, horizon, 1)
        if is_vector:  # Lowering every value by the same amount makes zero optimistic.
            reward -= optimism * gain * jnp.where(timestep.terminal, 1, decay_rate)
        return state, timestep._replace(reward=reward / scale), 1 - decay_rate
