"""Short vectors unrolled into scalars, and indexing that avoids XLA's general gather.

An agent's step operates on a few numbers. As separate scalars they vectorise across runs, whereas
a reduction or an indexed write along a short axis costs several times the arithmetic.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

MAX_UNROLLED_SIZE = 16  # A vector of up to this length is held as separate scalars.


def _make_elementwise(function: Callable[..., Any]) -> Callable[..., "Row"]:
    """Lift `function` to operands that are rows or scalars. Scalars are broadcast."""

    def apply_to_rows(*operands: Any) -> "Row":
        def apply_to_elements(*elements: Any) -> Any:
            iterator = iter(elements)
            return function(*(next(iterator) if isinstance(x, Row) else x for x in operands))

        return jax.tree.map(apply_to_elements, *(x for x in operands if isinstance(x, Row)))

    return apply_to_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    """An unrolled vector, with an array's arithmetic operators between rows and scalars.

    >>> (Row.from_values(jnp.array([1.0, 2.0]), 3.0).at[0].add(4) / 2).array.tolist()
    [2.5, 1.0, 1.5]
    """

    elements: Any  # A tuple of scalars or, above `MAX_UNROLLED_SIZE`, an array.

    @classmethod
    def from_values(cls, *values: Any) -> "Row":
        """Concatenate scalars, vectors and rows."""
        vectors = [x.elements if isinstance(x, Row) else x for x in values]
        vectors = [x if isinstance(x, tuple) or jnp.ndim(x) else (x,) for x in vectors]
        if sum(map(len, vectors)) > MAX_UNROLLED_SIZE:
            return cls(jnp.concatenate([jnp.asarray(x) for x in vectors if len(x)]))
        return cls(tuple(x[i] for x in vectors for i in range(len(x))))

    @property
    def array(self) -> Array:
        """The elements as one array."""
        return jnp.asarray(self.elements)

    @property
    def at(self) -> "_RowIndexer":
        """The indexer for `row.at[index].add(value)`."""
        return _RowIndexer(self)

    def __len__(self) -> int:
        return len(self.elements)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Row.from_values(self.elements[index])
        if isinstance(index, int):
            return self.elements[index]
        if len(self) > MAX_UNROLLED_SIZE:
            return take_row(self.elements, index)
        selected = self.elements[0]
        for i in range(1, len(self)):
            selected = jnp.where(index == i, self.elements[i], selected)
        return selected

    def sum(self) -> Array:
        return reduce_sum(self.elements)

    def max(self) -> Array:
        return reduce_max(self.elements)

    __add__ = __radd__ = _make_elementwise(operator.add)
    __mul__ = __rmul__ = _make_elementwise(operator.mul)
    __sub__ = _make_elementwise(operator.sub)
    __rsub__ = _make_elementwise(lambda x, other: other - x)
    __truediv__ = _make_elementwise(operator.truediv)
    __rtruediv__ = _make_elementwise(lambda x, other: other / x)
    __pow__ = _make_elementwise(operator.pow)
    __neg__ = _make_elementwise(operator.neg)
    clip = _make_elementwise(jnp.clip)
    where = _make_elementwise(lambda x, condition, on_false: jnp.where(condition, x, on_false))


@dataclasses.dataclass(frozen=True)
class _RowIndexer:
    row: Row
    index: Any = None

    def __getitem__(self, index: Any) -> "_RowIndexer":
        return _RowIndexer(self.row, index)

    def add(self, value: Any) -> Row:
        add_at_index = _make_elementwise(lambda x, i: x + jnp.where(i == self.index, value, 0))
        return add_at_index(self.row, Row.from_values(np.arange(len(self.row))))


def unpack_scalars(values: Any) -> Any:
    """Return a short vector as a tuple of scalars, and a long one unchanged."""
    return (
        tuple(values[i] for i in range(len(values))) if len(values) <= MAX_UNROLLED_SIZE else values
    )


def reduce_sum(values: Any) -> Array:
    """Return `values.sum(axis=0)`, unrolled if `values` is short."""
    values = unpack_scalars(values)
    return functools.reduce(jnp.add, values) if isinstance(values, tuple) else values.sum(0)


def reduce_max(values: Any) -> Array:
    """Return `values.max()` of a vector, unrolled if it is short."""
    values = unpack_scalars(values)
    return functools.reduce(jnp.maximum, values) if isinstance(values, tuple) else values.max()


def compute_quotient(dividend: Any, divisor: int) -> Array:
    """Return `dividend // divisor` for a non-negative `dividend`, without the sign correction."""
    return lax.div(jnp.int32(dividend), jnp.int32(divisor))


def compute_remainder(dividend: Any, divisor: int) -> Array:
    """Return `dividend % divisor` for a non-negative `dividend`, without the sign correction."""
    return lax.rem(jnp.int32(dividend), jnp.int32(divisor))


def take_row(table: Any, index: Any) -> Array:
    """Return `table[index]`, with `index` clamped to the range from 0 to `len(table) - 1`."""
    return lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)
