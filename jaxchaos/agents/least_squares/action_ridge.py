"""Ridge regression with weights for each discrete action, which are shrunk towards a shared fit.

An `action_mask` has shape (actions, ...), with at most one 1 for each row of `features`, which has
shape (..., features). Weights and X^T y have shape (actions, targets, features).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxchaos.backend.numerics import dot
from jaxchaos.learning.ridge import Ridge

MAX_TILE_SIZE = 128  # The rows in one matrix product of `accumulate_grams`.


def accumulate_grams(grams: Array, features: Array, action_mask: Array) -> Array:
    """Add each action's X^T X to `grams`, which has shape (actions, features, features).

    The rows are sorted into tiles of one action each, so the cost hardly grows with the actions.
    """
    features = features.reshape(-1, grams.shape[-1])
    mask = action_mask.reshape(len(grams), -1).astype(jnp.int32)
    action_count, row_count = mask.shape
    tile_size = min(max(row_count // 4, 1), MAX_TILE_SIZE)
    slot_count = (row_count // tile_size + action_count) * tile_size
    tile_counts = -(-mask.sum(1) // tile_size)
    tile_ends = jnp.cumsum(tile_counts)
    slots = tile_size * (tile_ends - tile_counts)[:, None] + jnp.cumsum(mask, 1) - 1
    slots = jnp.where(mask.any(0), (mask * slots).sum(0), slot_count)
    rows = jnp.full(slot_count, row_count).at[slots].set(jnp.arange(row_count), mode="drop")

    def add_tile(index: Array, sums: Array) -> Array:
        tile = features.at[rows.reshape(-1, tile_size)[index]].get(mode="fill", fill_value=0)
        action = jnp.minimum(jnp.sum(tile_ends <= index), action_count - 1)
        return lax.dynamic_update_index_in_dim(sums, sums[action] + dot(tile.T, tile), action, 0)

    # Summing the tiles first rounds `grams` once, rather than once per tile.
    return grams + lax.fori_loop(0, tile_ends[-1], add_tile, jnp.zeros_like(grams))


def compute_xty(features: Array, action_mask: Array, targets: Array) -> Array:
    """Compute each action's X^T y, for `targets` of shape (targets, ...)."""
    rows = features.reshape(-1, features.shape[-1])
    masked_targets = (action_mask[:, None] * targets[None]).reshape(-1, len(rows))
    return dot(masked_targets, rows).reshape(len(action_mask), len(targets), -1)


def predict_outputs(weights: Array, features: Array) -> Array:
    """Return the outputs for every action, with shape (actions, targets, ...)."""
    columns = features.reshape(-1, features.shape[-1]).T if features.ndim > 1 else features
    outputs = dot(weights.reshape(-1, len(columns)), columns)
    return outputs.reshape(*weights.shape[:2], *features.shape[:-1])


class ActionRidge(NamedTuple):
    """One `Ridge` on the data of all actions, and one for each action on its residuals.

    An action with few samples is thus predicted to be like the others, rather than zero. The
    methods are those of `Ridge`, with a leading axis of actions.

    The regressions are solved sequentially, because a batched LAPACK call waits for XLA's thread
    pool, for which a sweep would have to keep a core free.
    """

    grams: Array  # (actions, features, features)
    factors: Array  # (1 + actions, features, features), with the shared fit first.

    @classmethod
    def from_grams(cls, grams: Array, shared_penalty: float, own_penalty: float) -> "ActionRidge":
        all_grams = jnp.concatenate([grams.sum(0)[None], grams])
        penalties = jnp.array([shared_penalty] + len(grams) * [own_penalty])
        return cls(grams, lax.map(lambda x: Ridge.from_gram(*x).factor, (all_grams, penalties)))

    def solve(self, xty: Array) -> Array:
        shared_weights = Ridge(self.grams.sum(0), self.factors[0]).solve(xty.sum(0))
        residual_xty = xty - dot(self.grams, shared_weights.T).mT
        return shared_weights[None] + self._map_actions(Ridge.solve, residual_xty)

    def refine(self, weights: Array, residual_xty: Array) -> Array:
        return self.solve(residual_xty + jax.vmap(dot)(weights, self.grams))

    def sample_weight_errors(self, noise: Array) -> Array:
        return self._map_actions(Ridge.sample_weight_errors, noise)

    def _map_actions(self, method: Callable[[Ridge, Array], Array], arrays: Array) -> Array:
        return lax.map(
            lambda x: method(Ridge(self.grams[x[0]], self.factors[1 + x[0]]), x[1]),
            (jnp.arange(len(arrays)), arrays),
        )
