"""Optimistic value iteration on a tabular model, with CUSUM change detection."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxchaos.agents.least_squares.fitted_q import EXPLORATORY, GREEDY
from jaxchaos.agents.least_squares.tabular_model import TabularModel
from jaxchaos.core.components import component
from jaxchaos.learning.replay_buffer import Transition

PLANNING_BUDGET = 130_000  # The successor entries that one call of `Planner.plan` may read.
MAX_SWEEPS = 64  # Of value iteration, in one call of `Planner.plan`.
CUSUM_THRESHOLD = 20  # The log-likelihood ratio at which a change is detected.
MAX_CUSUM_INCREMENT = 8  # So a detection needs at least three unlikely transitions.
CUSUM_START_COUNT = 1.5  # Only an outcome whose expected count is below this starts the sum.
CHANGED_LIKELIHOOD = 0.25  # Of any outcome of a changed pair. A change affects half of the pairs.


class PlannerState(NamedTuple):
    """Values are in units of the largest reward. Only `Planner.plan` sets the last five fields."""

    model: TabularModel
    values: Array  # (heads, states + 1)
    cusum_statistic: Array
    max_value: Array  # Of the greedy head.
    optimism_scale: Array  # Multiplies `Planner.optimism`.
    concentration: Array
    unseen_probability: Array  # (states, actions): that of a successor not yet observed.
    reward_standard_error: Array  # (states, actions)

    @classmethod
    def create_empty(cls, state_count: int, action_count: int) -> "PlannerState":
        model = TabularModel.create_empty(state_count, action_count)
        values = jnp.zeros((2, state_count + 1)).at[EXPLORATORY, :-1].set(1)
        zero, one, zeros = jnp.zeros(()), jnp.ones(()), jnp.zeros((state_count, action_count))
        return cls(model, values, zero, zero, one, one, zeros, zeros)

    @property
    def has_changed(self) -> Array:
        return self.cusum_statistic >= CUSUM_THRESHOLD


@component
class Planner:
    """Value iteration on the rewards `(reward - reward_offset) / reward_scale`.

    The greedy head avoids unvisited pairs. For the exploratory head, an unseen successor is worth
    `optimism` rewards more than the best state, and an unvisited pair more than any visited one.

    The largest reward so far does not bound the rewards of unexplored states: after `k` visited
    pairs, the next one exceeds them all with probability `1 / (k + 1)`. With that probability the
    bonus is `optimism` times the best value instead. Otherwise a small recurring reward would
    outweigh the bonus of any state more than `optimism` steps away.
    """

    discount: float
    optimism: float
    reward_scale: Array
    reward_offset: Array

    def compute_action_values(self, state: PlannerState, *observation: Array) -> Array:
        """Return (heads, actions) for an `observation`, or (heads, states, actions) without one."""
        model = state.model.get_entry(*observation)
        rewards = (model.reward_mean - self.reward_offset) / self.reward_scale
        greedy, exploratory = (
            rewards + self.discount * model.compute_next_value(values) for values in state.values
        )
        optimism = self.optimism * state.optimism_scale
        bonus = state.unseen_probability[observation] * (state.max_value + optimism - exploratory)
        exploratory += bonus + state.reward_standard_error[observation] / self.reward_scale
        # The discounted sum of bonuses if every pair has been visited once.
        max_bonus = optimism * state.concentration / (state.concentration + 1 - self.discount)
        is_visited = model.visit_counts > 0
        min_value = greedy.min(-1, keepdims=True) - is_visited.any(-1, keepdims=True)
        greedy = jnp.where(is_visited, greedy, min_value)
        exploratory = jnp.where(is_visited, exploratory, state.max_value + 1 + max_bonus)
        return jnp.stack([greedy, exploratory])

    def step(
        self, state: PlannerState, previous_observation: Array, transition: Transition
    ) -> tuple[PlannerState, Array]:
        """Count `transition`, and back up the state that it reached, as in real-time dynamic
        programming. Return the new planner state and the action values (heads, actions) there."""
        observation, is_valid = transition.observation, transition.is_valid
        pair = previous_observation, transition.action
        successor = jnp.where(transition.is_terminal, len(state.model.counts), observation)
        entry = state.model.get_entry(*pair)
        model = jax.tree.map(
            lambda table, new, old: table.at[pair].set(jnp.where(is_valid, new, old)),
            state.model,
            entry.add_sample(successor, transition.reward),
            entry,
        )
        likelihood = entry.compute_likelihood(successor, transition.reward, state.concentration)
        cusum = _update_cusum(state, likelihood, entry.visit_counts, is_valid)
        state = state._replace(model=model, cusum_statistic=cusum)
        action_values = self.compute_action_values(state, observation)
        should_back_up = is_valid & ~transition.is_terminal
        values = jnp.where(should_back_up, action_values.max(-1), state.values[:, observation])
        return state._replace(values=state.values.at[:, observation].set(values)), action_values

    def plan(self, state: PlannerState, uniform_samples: Array) -> PlannerState:
        """Update the uncertainty estimates, and run sweeps of value iteration.

        Each pair's concentration is scaled by an exponential variable from `uniform_samples`
        (states, actions) until the next call. As in posterior sampling, the agent then commits to
        one action in aliased states, where it would otherwise alternate.
        """
        model, concentration = state.model, state.model.estimate_concentration()
        unseen_counts = -concentration * jnp.log1p(-uniform_samples)
        max_value = state.values[GREEDY].max()
        record_probability = 1 / (model.count_visited_pairs() + 1)
        state = state._replace(
            max_value=max_value,
            optimism_scale=1 + record_probability * jnp.maximum(max_value - 1, 0),
            concentration=concentration,
            unseen_probability=unseen_counts / (jnp.maximum(model.visit_counts, 1) + unseen_counts),
            reward_standard_error=model.estimate_reward_error(),
        )

        def run_sweep(_: Array, values: Array) -> Array:
            action_values = self.compute_action_values(state._replace(values=values))
            return values.at[:, :-1].set(action_values.max(-1))

        sweep_count = min(max(PLANNING_BUDGET // model.counts.size, 1), MAX_SWEEPS)
        return state._replace(values=lax.fori_loop(0, sweep_count, run_sweep, state.values))


def _update_cusum(
    state: PlannerState, likelihood: Array, visit_count: Array, is_valid: Array
) -> Array:
    """Return Page's cumulative sum of the log-likelihood ratio of a change.

    Only a nearly new outcome starts it, since the frequencies of known outcomes drift when states
    are aliased.
    """
    cusum = state.cusum_statistic
    is_started = (cusum > 0) | (likelihood * (visit_count + 1) < CUSUM_START_COUNT)
    log_ratio = jnp.minimum(jnp.log((1 + CHANGED_LIKELIHOOD / likelihood) / 2), MAX_CUSUM_INCREMENT)
    should_update = is_valid & is_started & ~state.has_changed
    return jnp.where(should_update, jnp.maximum(cusum + log_ratio, 0), cusum)
