"""A count-based model of a task with integer observations.

With one-hot features, least squares reduces to averaging, so these are its sufficient statistics.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

MAX_SUCCESSORS = 6  # Per state-action pair, which keeps the model linear in the number of states.
MIN_PRIOR_OUTCOME_COUNT = 0.001  # Keeps the concentration positive in a deterministic task.


class TabularModel(NamedTuple):
    """The most frequent successors and the reward moments of each state-action pair.

    `add_sample` and `compute_likelihood` apply to the entry of one pair, as `get_entry` returns it.
    """

    successors: Array  # (states, actions, MAX_SUCCESSORS). The index `states` is a termination.
    counts: Array  # (states, actions, MAX_SUCCESSORS)
    reward_mean: Array  # (states, actions)
    reward_m2: Array  # (states, actions): Welford's sum of squared deviations.

    @classmethod
    def create_empty(cls, state_count: int, action_count: int) -> "TabularModel":
        counts = jnp.zeros((state_count, action_count, MAX_SUCCESSORS))
        moments = jnp.zeros((state_count, action_count))
        return cls(jnp.full(counts.shape, state_count, jnp.int32), counts, moments, moments)

    @property
    def visit_counts(self) -> Array:
        return self.counts.sum(-1)

    def count_visited_pairs(self) -> Array:
        return jnp.sum(self.visit_counts > 0).astype(float)

    def get_entry(self, *index: Array) -> "TabularModel":
        return TabularModel(*(x[index] for x in self))

    def add_sample(self, successor: Array, reward: Array) -> "TabularModel":
        """Count a transition. A new successor replaces the rarest one, and inherits its count."""
        index = jnp.argmin(jnp.where(self.successors == successor, -1, self.counts))
        mask = jnp.arange(MAX_SUCCESSORS) == index
        mean = self.reward_mean + (reward - self.reward_mean) / (self.visit_counts + 1)
        return TabularModel(
            successors=jnp.where(mask, successor, self.successors),
            counts=self.counts + mask,
            reward_mean=mean,
            reward_m2=self.reward_m2 + (reward - self.reward_mean) * (reward - mean),
        )

    def clear_outliers(self, low: Array, high: Array) -> "TabularModel":
        """Reset each pair whose reward moments prove a reward outside `[low, high]`.

        Such a reward was counted before it could be recognised as an outlier. The variance of
        rewards within the bounds is at most `(high - low)^2 / 4`, by Popoviciu's inequality.
        """
        is_possible = (self.reward_mean >= low) & (self.reward_mean <= high)
        is_possible &= self.reward_m2 <= self.visit_counts * (high - low) ** 2
        return self._replace(
            counts=jnp.where(is_possible[..., None], self.counts, 0),
            reward_mean=jnp.where(is_possible, self.reward_mean, 0),
            reward_m2=jnp.where(is_possible, self.reward_m2, 0),
        )

    def compute_likelihood(self, successor: Array, reward: Array, concentration: Array) -> Array:
        """Return the lower of the successor's probability and Chebyshev's bound for the reward."""
        visit_count = self.visit_counts
        count = jnp.sum(self.counts * (self.successors == successor))
        probability = jnp.where(count > 0, count, concentration) / (visit_count + concentration)
        error = (reward - self.reward_mean) ** 2
        reward_bound = jnp.where(error > 0, (1 + self.reward_m2 / error) / (visit_count + 1), 1)
        return jnp.minimum(probability, reward_bound)

    def compute_next_value(self, values: Array) -> Array:
        """Return the expectation of `values` (states + 1,) over each pair's successors."""
        weighted_sum = jnp.sum(self.counts * values[self.successors], -1)
        return weighted_sum / jnp.maximum(self.visit_counts, 1)

    def estimate_concentration(self) -> Array:
        """Estimate the concentration `c` of a Dirichlet process over successors, from all pairs.

        After `n` visits, a pair has a new successor with probability `c / (n + c)`, so `c` is near
        0 in a deterministic task. A few pairs are weak evidence for that, so with `k` visited
        pairs the prior adds `1 / k^2` successors to those counted.
        """
        extra_count = jnp.maximum((self.counts > 0).sum(-1) - 1, 0).sum()
        pair_count = self.count_visited_pairs()
        prior_count = jnp.where(pair_count > 0, 1 / pair_count**2, 0)
        prior_count = jnp.maximum(prior_count, MIN_PRIOR_OUTCOME_COUNT)
        return (extra_count + prior_count) / (jnp.log(jnp.maximum(self.visit_counts, 1)).sum() + 1)

    def estimate_reward_error(self) -> Array:
        """Return the standard error of `reward_mean`, with the pooled variance as a prior."""
        visit_counts = self.visit_counts
        variances = self.reward_m2 / jnp.maximum(visit_counts - 1, 1)
        pooled_variance = variances.sum() / jnp.maximum(jnp.sum(visit_counts > 1), 1)
        return jnp.sqrt(pooled_variance + self.reward_m2) / jnp.maximum(visit_counts, 1)
