"""Fitted Q iteration on Peng's λ-returns, with a greedy and an exploratory head."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxchaos.agents.least_squares.action_ridge import ActionRidge, compute_xty, predict_outputs
from jaxchaos.core.components import component
from jaxchaos.learning.replay_buffer import ReplayBuffer, Transition, shift_to_next_step
from jaxchaos.learning.returns import compute_constant_return, compute_lambda_returns

GREEDY, EXPLORATORY = range(2)  # The indices of the two heads.
ERROR_SAMPLE_COUNT = 4  # The number of weight errors from which leverage is estimated.
MAX_LEVERAGE = 100  # Bounds the exploration bonus far from the data.
EMA_TIME_SCALE = 8  # In fits.
MARGIN_STANDARD_ERRORS = 3  # The advantage that a readout must predict to override the planner.
MIN_RESIDUAL_RMS = 1e-6  # Prevents a division by zero where the fit is exact.


class Readout(NamedTuple):
    """Linear Q functions, in units of the largest reward."""

    weights: Array  # (actions, heads, features)
    ema_weights: Array  # Their exponential moving average, which evaluation uses.
    weight_errors: Array  # (actions, ERROR_SAMPLE_COUNT, features)
    residual_rms: Array  # (heads,), of the last fit.

    def predict(self, features: Array) -> tuple[Array, Array]:
        """Return the outputs (actions, heads, ...) and the leverage (actions, ...)."""
        outputs = predict_outputs(jnp.concatenate([self.weights, self.weight_errors], 1), features)
        # This unrolled sum fuses with its neighbours, unlike a reduction.
        squares = sum(outputs[:, 2 + index] ** 2 for index in range(ERROR_SAMPLE_COUNT))
        return outputs[:, :2], jnp.minimum(squares / ERROR_SAMPLE_COUNT, MAX_LEVERAGE)


@component
class FittedQIteration:
    """The learning rule of `LeastSquaresQ`, for rewards from which `reward_offset` is subtracted.

    `reward_bounds` holds the lowest and highest reward after that subtraction, and includes 0.
    """

    discount: Array
    trace_decay: float
    trace_cut: float
    ucb_coefficient: float
    lcb_coefficient: float
    reward_bounds: Array
    reward_offset: Array

    @property
    def reward_scale(self) -> Array:
        max_magnitude = jnp.abs(self.reward_bounds).max()
        return jnp.where(max_magnitude > 0, max_magnitude, 1)

    def compute_action_values(
        self, readout: Readout, outputs: Array, leverage: Array, planner_values: Array | None
    ) -> Array:
        """Compute the values by which each head ranks the actions: (actions, heads, ...).

        Without `planner_values`, they are a lower and an upper confidence bound. Given those in the
        same shape, the greedy output corrects them, but changes the best action only by a margin.
        """
        greedy, residual_rms = outputs[:, GREEDY], readout.residual_rms[GREEDY]
        if planner_values is None:
            lower_bound = greedy - self.lcb_coefficient * residual_rms * jnp.sqrt(leverage)
            upper_bound = outputs[:, EXPLORATORY] + self.ucb_coefficient * leverage
            return jnp.stack([lower_bound, upper_bound], 1)
        # The residuals measure noise in the returns, which more data do not reduce. The standard
        # error of the fitted mean is that noise, plus 1 for the prior, times the root of leverage.
        standard_error = (1 + residual_rms) * jnp.sqrt(leverage)
        is_suboptimal = planner_values < planner_values.max(0, keepdims=True)
        margin = MARGIN_STANDARD_ERRORS * standard_error[:, None] * is_suboptimal
        return planner_values + greedy[:, None] - margin

    def compute_residuals(
        self, readout: Readout, q_table: Array | None, segments: Transition
    ) -> Array:
        """Compute the λ-return minus the prediction at each step: (heads, segments, steps).

        `q_table` holds the planner's greedy values (states, actions), if there is a planner.
        """
        action_mask = segments.get_action_mask(len(readout.weights))[:, None]
        outputs, leverage = readout.predict(segments.float_features)
        predictions, planner_values = (action_mask * outputs).sum(0), None
        if q_table is not None:
            planner_values = jnp.moveaxis(q_table[segments.observation], -1, 0)[:, None].repeat(
                2, 1
            )
            predictions += (action_mask * planner_values).sum(0)
        action_values = self.compute_action_values(readout, outputs, leverage, planner_values)
        values = action_values.max(0)
        regret = (action_mask * (values[None] - action_values)).sum(0)
        if q_table is None:
            # Slow units encode the time, and no target is ever fitted at the time limit. The value
            # there can diverge, so the greedy value of the previous step replaces it.
            is_last = shift_to_next_step(segments.is_first)[None]
            values = jnp.where(is_last, jnp.roll(values[:1], 1, -1), values)

        low, high = compute_constant_return(self.reward_bounds / self.reward_scale, self.discount)
        high += jnp.array([0, MAX_LEVERAGE])[:, None, None]  # The exploratory head adds a bonus.
        is_valid = action_mask.sum(0)
        cut_factor = jnp.exp(-self.trace_cut * regret / readout.residual_rms[:, None, None])
        terms = (
            (segments.reward[None] - self.reward_offset) / self.reward_scale,
            jnp.clip(values, low, high),
            self.discount * ~segments.is_terminal[None],
            is_valid * self.trace_decay * cut_factor,
        )
        returns = compute_lambda_returns(
            *(jnp.moveaxis(shift_to_next_step(x), -1, 0) for x in terms)
        )
        return is_valid * jnp.moveaxis(returns, 0, -1) - predictions

    def fit_readout(
        self, readout: Readout, q_table: Array | None, ridge: ActionRidge, buffer: ReplayBuffer
    ) -> Readout:
        """Run one iteration: regress `readout` on its own λ-returns over `buffer`."""

        def sum_block(segments: Transition) -> tuple[Array, Array]:
            residuals = self.compute_residuals(readout, q_table, segments)
            action_mask = segments.get_action_mask(len(readout.weights))
            xty = compute_xty(segments.float_features, action_mask, residuals)
            return xty, (residuals**2).sum((1, 2))

        zeros = jnp.zeros_like(readout.weights), jnp.zeros(2)
        residual_xty, squares = buffer.sum_over_blocks(sum_block, zeros)
        residual_rms = jnp.sqrt(squares / jnp.maximum(buffer.count_transitions(), 1))
        weights = ridge.refine(readout.weights, residual_xty)
        ema_weights = readout.ema_weights + (weights - readout.ema_weights) / EMA_TIME_SCALE
        return Readout(weights, ema_weights, readout.weight_errors, residual_rms + MIN_RESIDUAL_RMS)
