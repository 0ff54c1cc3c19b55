"""Dense and sparse storage of a reservoir's recurrent matrix."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.backend.matvec.dispatch import PackedMatrix, matvec, pack_matrix
from jaxchaos.backend.numerics import sum_interleaved, tile_twice
from jaxchaos.core.components import component, derived
from jaxchaos.core.interfaces import HasErrorFlags


@component
class DenseRecurrentMatrix(HasErrorFlags):
    """The matrix `scale * entries`, indexed by (source unit, target unit).

    `scale` is 0 if `entries` has spectral radius 0, and so cannot be normalised.
    """

    entries: Any
    scale: Any

    @property
    def matrix(self) -> Array:
        return self.scale * self.entries

    def faults(self) -> dict[str, Array]:
        message = (
            "the reservoir's connection graph has no cycle, so its spectral radius is 0 and cannot "
            "be scaled to gain: increase units or density"
        )
        return {message: self.scale == 0}

    def matvec(self, activity: Array, is_needed: Array | bool = True) -> Array:
        """Return `activity @ matrix`. The result is unspecified if `is_needed` is False."""
        return self.scale * matvec(activity, self.entries, self._packed, jnp.asarray(is_needed))

    @derived
    def _packed(self) -> PackedMatrix:
        return pack_matrix(self.entries)


@component
class SparseRecurrentMatrix:
    """A matrix in which every unit has the same in-degree, in ELL or wrapped-diagonal format.

    The k-th connection into unit `i` has weight `values[k, i]` and comes from unit `sources[k, i]`.
    If `sources` is None, it comes from unit `(i + offsets[k]) % units`, and the product reads
    contiguous slices instead of gathering.
    """

    values: Any
    sources: Any = None
    offsets: tuple[int, ...] = ()

    @property
    def matrix(self) -> Array:
        """The dense matrix, indexed by (source unit, target unit)."""
        units = self.values.shape[1]
        targets = np.arange(units)[None]
        sources = np.add.outer(self.offsets, targets[0]) % units if self.offsets else self.sources
        return jnp.zeros((units, units)).at[sources, targets].add(self.values)

    def matvec(self, activity: Array, is_needed: Array | bool = True) -> Array:
        """Return `activity @ matrix`."""
        if self.sources is not None:
            return (activity.at[self.sources].get(mode="promise_in_bounds") * self.values).sum(0)
        tiled = tile_twice(activity)
        shifted = (tiled[offset : offset + len(activity)] for offset in self.offsets)
        return sum_interleaved([x * self.values[k] for k, x in enumerate(shifted)])


RecurrentMatrix = DenseRecurrentMatrix | SparseRecurrentMatrix
