"""Discretisation of a vector observation."""

import dataclasses
import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.backend.rows import MAX_UNROLLED_SIZE
from jaxchaos.core.components import component
from jaxchaos.core.interfaces import PyTree, Spec, Task
from jaxchaos.envs.wrappers.base import Wrapper


@component
class Partition:
    """A rectangular grid over a vector space. Calling it maps a vector to the index of its cell.

    Cells are numbered in row-major order, and there may be up to 10,000,000.

    Args:
        edges: For each axis, the strictly increasing boundaries between its bins. The outermost
            bins are unbounded, so an axis without edges is ignored.

    Examples:
        >>> import jaxchaos as jc
        >>> partition = jc.Partition([[0.0], [-1.0, 1.0]])
        >>> partition
        Partition(2 x 3 boxes)
        >>> int(partition([0.5, 2.0]))
        5
    """

    edges: tuple[tuple[float, ...], ...]

    @classmethod
    def even(cls, low: Any, high: Any, bins: Any) -> "Partition":
        """Create a partition with bins of equal width between `low` and `high`.

        Args:
            low: Lower bound: a scalar, or one per axis.
            high: Upper bound: a scalar, or one per axis.
            bins: Number of bins: a scalar, or one per axis.

        Returns:
            The partition.
        """
        axes = zip(*np.broadcast_arrays(*np.atleast_1d(low, high, bins)), strict=True)
        edges = (np.linspace(start, stop, count + 1)[1:-1] for start, stop, count in axes)
        return cls(tuple(tuple(axis.tolist()) for axis in edges))

    def validate(self) -> None:
        """Raise `ValueError` if the edges are not increasing, or define too many cells."""
        for axis in self.edges:
            if not isinstance(axis, tuple) or any(a >= b for a, b in itertools.pairwise(axis)):
                raise ValueError(
                    f"Partition.edges needs a strictly increasing list for each axis, not {axis}"
                )
        if self.cell_count > 10**7:
            raise ValueError(f"a Partition may have 10,000,000 cells, not {self.cell_count:,}")

    @property
    def cell_count(self) -> int:
        """The number of cells: the product of the bin counts of all axes."""
        return math.prod(len(axis) + 1 for axis in self.edges)

    def __call__(self, vector: Array) -> Array:
        cell_index = jnp.int32(0)
        for axis, edges in enumerate(self.edges):
            cell_index = cell_index * (len(edges) + 1) + _find_bin(vector[axis], edges)
        return cell_index

    def __repr__(self) -> str:
        return f"Partition({' x '.join(str(len(axis) + 1) for axis in self.edges)} boxes)"


def _find_bin(value: Array, edges: tuple[float, ...]) -> Array:
    """Return `np.digitize(value, edges)`, by the method that is fastest for these edges."""
    widths = [b - a for a, b in itertools.pairwise(edges)]
    if len(widths) > 1 and math.isclose(min(widths), max(widths)):
        position = (value - edges[0]) * (len(widths) / (edges[-1] - edges[0])) + 1
        return jnp.clip(position, 0, len(edges)).astype(jnp.int32)
    if len(edges) > MAX_UNROLLED_SIZE:
        return jnp.searchsorted(jnp.array(edges), value, side="right")
    return sum((value >= edge for edge in edges), jnp.int32(0))


@component
class Binned(Wrapper):
    """A wrapper that discretises a vector observation to the index of its cell in a partition.

    Args:
        env: A task with a vector observation.
        partition: A partition with one axis per element of the observation.

    Examples:
        >>> import jaxchaos as jc
        >>> by_angle = jc.Partition([[], [], [-0.05, 0, 0.05], [0]])
        >>> jc.Binned(jc.CartPole(), by_angle).spec.states
        8
    """

    env: Task
    partition: Partition

    def validate(self) -> None:
        """Raise `ValueError` unless `partition` has one axis per element of the observation."""
        size, axis_count = self.env.spec.features, len(self.partition.edges)
        if size != axis_count:
            actual = f"has length {size}" if size else "is already discrete"
            raise ValueError(
                f"Binned.partition has {axis_count} axes, but the task's observation {actual}"
            )

    @property
    def spec(self) -> Spec:
        return dataclasses.replace(self.env.spec, states=self.partition.cell_count, features=None)

    def observe(self, state: PyTree) -> Array:
        return self.partition(self.inner.observe(state))
