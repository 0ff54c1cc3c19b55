"""The shape of a batch, and the choice of its active runs under continuous batching.

Under a budget of episodes, runs end after different numbers of steps. A batch may therefore hold
more runs than it has `vmap` lanes, and replace finished runs with waiting ones. The width stays
constant, since a narrower program could round differently.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxchaos.core.components import component


@component
class BatchLayout:
    """The shape of a batch, which a manifest stores as a list in the order of these fields.

    Arrays omit every batch axis of length 1, since XLA is faster without it.

    Attributes:
        seed_count: The number of seeds in the batch.
        config_count: The number of configurations in the batch, each of which runs every seed.
        lane_count: The number of configurations that are active at a time for each active seed.
        seeds_per_row: The ratio of all seeds to active seeds.
    """

    seed_count: int
    config_count: int
    lane_count: int
    seeds_per_row: int = 1

    @property
    def row_count(self) -> int:
        """The number of seeds that are active at a time."""
        return self.seed_count // self.seeds_per_row

    @property
    def uses_continuous_batching(self) -> bool:
        return self.lane_count < self.config_count or self.seeds_per_row > 1

    def select_active_runs(self, remaining: Array) -> tuple[Array, Array]:
        """Select the runs with the most remaining work, so that all end at about the same time.

        Args:
            remaining: The unfinished fraction of each run, of shape (seeds, configurations).

        Returns:
            Seed indices of shape (row_count, 1), and configuration indices of shape
            (row_count, lane_count).
        """
        seed_indices: Any = jnp.arange(self.seed_count)
        if self.seeds_per_row > 1:
            priorities = jnp.maximum(remaining.sum(1) / self.lane_count, remaining.max(1))
            _, seed_indices = lax.top_k(priorities, self.row_count)
        return seed_indices[:, None], lax.top_k(remaining[seed_indices], self.lane_count)[1]

    def make_index(self, seed_indices: Array, config_indices: Array) -> tuple[Array, ...]:
        """Return the index of these runs in a batched array, which has no axes of length 1."""
        indices = jnp.broadcast_arrays(seed_indices, config_indices)
        sizes = self.seed_count, self.config_count
        return tuple(x.squeeze() for x, size in zip(indices, sizes, strict=True) if size > 1)
