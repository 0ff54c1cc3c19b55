"""Row reads and writes, several times as fast under `vmap` as XLA's gather and scatter."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxchaos.backend.batching import broadcast_unbatched
from jaxchaos.backend.kernels import prevent_fusion
from jaxchaos.backend.rows import Row, take_row

_MIN_ROWS_TO_UNROLL = 32  # From this number of rows on, an unrolled write loop is faster.


class StateTable(NamedTuple):
    """A table with one row per state, and a cached copy of the current state's row.

    Attributes:
        array: The table, of shape (states, columns).
        position: The index of the current row.
        row: `array[position]`, cached to save a read.
    """

    array: Array
    position: Array
    row: Row

    @classmethod
    def create_filled(cls, state_count: int, *values: Any) -> "StateTable":
        """Create a table in which every row is the concatenation of `values`."""
        row = Row.from_values(*values)
        return cls(jnp.tile(row.array, (state_count, 1)), jnp.int32(0), row)

    def read_row(self, position: Array) -> "StateTable":
        """Return the table with `position` as its current row.

        Without `prevent_fusion`, XLA fuses the read into operations that follow this step's write,
        and copies the entire table to make that possible.
        """
        read_fn = prevent_fusion(lambda array, index: Row.from_values(take_row(array, index)))
        return StateTable(self.array, position, read_fn(self.array, position))

    def write_and_seek(self, *values: Any, when: Array, to: "StateTable") -> "StateTable":
        """Write `values` to the current row if `when` is true, and move to the current row of `to`.

        `to` is the result of `read_row` on this table.
        """
        row = Row.from_values(*values).where(when, self.row)
        array = set_row(self.array, self.position, row)
        return StateTable(array, to.position, row.where(to.position == self.position, to.row))


def set_row(table: Array, index: Array, values: Any) -> Array:
    """Return `table.at[index].set(values)` for a two-dimensional `table`."""
    return _make_writer(should_add=False)(table, _make_update(table, index, values))


def add_to_row(table: Array, index: Array, values: Any, when: Array | None = None) -> Array:
    """Return `table.at[index].add(values)` for a two-dimensional `table`.

    If `when` is false, nothing is added. If it is false for an entire batch, the write is skipped.
    """
    values = values if when is None else Row.from_values(values).where(when, 0)
    return _make_writer(should_add=True)(table, _make_update(table, index, values, when))


class _RowUpdates(NamedTuple):
    """Updates to distinct rows, along the first axis of every array."""

    indices: Array
    column_blocks: list[Array]  # Concatenated along the second axis, they are the rows.
    mask: Array | None  # False for an update that may be skipped.


def _make_update(table: Array, index: Array, values: Any, mask: Array | None = None) -> _RowUpdates:
    leaves = jax.tree.leaves(Row.from_values(values))
    return _RowUpdates(
        jnp.clip(jnp.asarray(index, jnp.int32), 0, len(table) - 1)[None],
        [jnp.asarray(leaf, table.dtype).reshape(1, -1) for leaf in leaves],
        None if mask is None else mask[None],
    )


@functools.cache
def _make_writer(should_add: bool) -> Callable[[Array, _RowUpdates], Array]:
    """Return a function that adds or assigns rows, with its own batching and JVP rules."""

    def write_row(update_index: Any, table: Array, updates: _RowUpdates) -> Array:
        index = take_row(updates.indices, update_index)
        values = jnp.concatenate([take_row(x, update_index) for x in updates.column_blocks])
        values = values + take_row(table, index) if should_add else values
        return lax.dynamic_update_index_in_dim(
            table, values, index, 0, allow_negative_indices=False
        )

    def write_sequential(table: Array, updates: _RowUpdates) -> Array:
        count = len(updates.indices) * (1 if updates.mask is None else updates.mask.any())
        unroll = 4 if updates.mask is None and count >= _MIN_ROWS_TO_UNROLL else None
        return lax.fori_loop(
            0, count, lambda i, table: write_row(i, table, updates), table, unroll=unroll
        )

    def write_vectorized(table: Array, updates: _RowUpdates) -> Array:
        scatter = table.at[updates.indices].add if should_add else table.at[updates.indices].set
        values = jnp.concatenate(updates.column_blocks, axis=1)
        return scatter(
            values, mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False
        )

    @custom_vmap
    def write_rows(table: Array, updates: _RowUpdates) -> Array:
        if len(updates.indices) == 1:
            return write_row(0, table, updates)
        return lax.platform_dependent(
            table, updates, cpu=write_sequential, default=write_vectorized
        )

    @write_rows.def_vmap
    def write_batch(batch_size: int, in_batched: list, *args: Any) -> tuple[Array, bool]:
        """Treat the batch of tables as one table, with the row indices offset."""
        tables, updates = broadcast_unbatched(list(args), in_batched, batch_size)
        offsets = tables.shape[1] * jnp.arange(batch_size, dtype=jnp.int32)[:, None]
        updates = updates._replace(indices=updates.indices + offsets)
        flattened = jax.tree.map(lambda x: lax.collapse(x, 0, 2), (tables, updates))
        return write_rows(*flattened).reshape(tables.shape), True

    linear_fn = jax.custom_jvp(write_rows)

    @linear_fn.defjvp
    def compute_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
        update_tangents = primals[1]._replace(column_blocks=tangents[1].column_blocks)
        return linear_fn(*primals), linear_fn(tangents[0], update_tangents)

    return linear_fn
