"""Wirings: topologies of a reservoir's recurrent matrix."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.backend import spectral_radius, threefry
from jaxchaos.backend.blas import limit_blas_threads
from jaxchaos.backend.leaves import is_concrete
from jaxchaos.backend.matvec.dense import round_to_bfloat16
from jaxchaos.backend.numerics import sample_orthogonal, sample_uniform_weights
from jaxchaos.core.components import component, field, precompute_properties
from jaxchaos.core.components.validation import check_number
from jaxchaos.reservoirs.recurrent import (
    DenseRecurrentMatrix,
    RecurrentMatrix,
    SparseRecurrentMatrix,
)

MAX_UNITS = 10_000
MAX_SPARSE_IN_DEGREE = 128  # Above this, the sparse product is slow to compile.
DIAGONAL_COST, GATHER_COST = 2, 32  # Of one sparse connection, relative to one dense entry.


class Wiring(ABC):
    """Base class of reservoir topologies. A subclass implements `connect`.

    The matrix is then normalised to spectral radius 1, so that `Reservoir.gain` sets the radius.

    Examples:
        >>> import jax
        >>> import jaxchaos as jc
        >>> @jc.component
        ... class Symmetric(jc.Wiring):
        ...     def connect(self, key, units, density):
        ...         matrix = jax.random.normal(key, (units, units))
        ...         return matrix + matrix.T
        >>> jc.ChaoticQ(wiring=Symmetric())
        ChaoticQ(wiring=Symmetric())
    """

    @abstractmethod
    def connect(self, key: Array, units: int, density: Any) -> Array:
        """Sample the recurrent matrix, at any scale.

        Args:
            key: PRNG key.
            units: Number of units.
            density: The reservoir's connection probability, which a wiring may ignore.

        Returns:
            A matrix `w` of shape (units, units), to be applied as `w @ activity`.
        """

    def estimate_spectral_radius(self, matrix: Array) -> Any:
        """Estimate the spectral radius, by which `build` divides the matrix.

        Args:
            matrix: The result of `connect`.

        Returns:
            A non-negative scalar.
        """
        if len(matrix) <= spectral_radius.MAX_DENSE_SIZE:
            return spectral_radius.estimate_by_squaring(matrix)
        return spectral_radius.estimate_by_power_iteration(
            precompute_properties(DenseRecurrentMatrix(matrix.T, 1.0)).matvec, len(matrix)
        )

    def check(self, units: int) -> None:
        """Raise `ValueError` if this wiring does not support the reservoir's size.

        Args:
            units: Number of units.
        """
        return

    def build(self, key: Array, units: int, density: Any) -> RecurrentMatrix:
        """Sample the recurrent matrix, and normalise it to spectral radius 1.

        Args:
            key: PRNG key.
            units: Number of units.
            density: The reservoir's connection probability.

        Returns:
            A dense or sparse matrix, whose `matrix` is indexed by (source unit, target unit).
        """
        matrix = jnp.asarray(self.connect(key, units, density), float)
        if matrix.shape != (units, units):
            raise ValueError(
                f"{self!r}.connect must return shape {(units, units)}, not {matrix.shape}"
            )
        radius = jnp.asarray(self.estimate_spectral_radius(matrix), float)
        return DenseRecurrentMatrix(matrix.T, jnp.where(radius > 0, 1 / radius, 0))


@component
class Random(Wiring):
    """An Erdős-Rényi graph: each connection exists with the reservoir's probability `density`.

    The topology of Matsuki, Inoue and Shibata (2020). In 32-bit mode the weights are rounded to
    bfloat16, by up to 0.4%, which halves the memory traffic of a single run.

    Args:
        weights: Distribution of the weights, "uniform" or "normal". Default: "uniform".

    Examples:
        >>> import jaxchaos as jc
        >>> jc.Reservoir(wiring=jc.Random("normal"), density=0.05)
        Reservoir(wiring=Random(weights='normal'), density=0.05)
    """

    weights: Literal["uniform", "normal"] = "uniform"

    def connect(self, key: Array, units: int, density: Any) -> Array:
        matrix = sample_uniform_weights(key, units, units, density)
        if self.weights == "normal":
            matrix = jax.lax.erf_inv(matrix.clip(-1 + 2**-24, 1 - 2**-24))
        return round_to_bfloat16(matrix)


class _SparseWiring(Wiring):
    """A wiring of constant in-degree, which is stored sparsely if that makes the product faster."""

    @abstractmethod
    def _sample_sparse(self, key: Array, units: int) -> SparseRecurrentMatrix:
        """Sample the connections, with weights in [-1, 1]."""

    def connect(self, key: Array, units: int, density: Any) -> Array:
        return round_to_bfloat16(self._sample_sparse(key, units).matrix.T)

    def build(self, key: Array, units: int, density: Any) -> RecurrentMatrix:
        sparse = self._sample_sparse(key, units)
        in_degree = len(sparse.values)
        cost_per_unit = in_degree * (DIAGONAL_COST if sparse.offsets else GATHER_COST)
        if in_degree > MAX_SPARSE_IN_DEGREE or cost_per_unit > units:
            return super().build(key, units, density)
        radius = spectral_radius.estimate_by_power_iteration(sparse.matvec, units)
        return dataclasses.replace(sparse, values=sparse.values / radius)


@component
class Ring(_SparseWiring):
    """A simple cycle reservoir: each unit drives the next, and all weights are equal.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.ChaoticQ(wiring=jc.Ring())
        ChaoticQ(wiring=Ring())
    """

    def _sample_sparse(self, key: Array, units: int) -> SparseRecurrentMatrix:
        return SparseRecurrentMatrix(jnp.ones((1, units)), offsets=(units - 1,))

    def build(self, key: Array, units: int, density: Any) -> SparseRecurrentMatrix:
        return self._sample_sparse(key, units)  # A permutation matrix has spectral radius 1.


@component
class SmallWorld(_SparseWiring):
    """A Watts-Strogatz graph: a ring lattice with random rewiring, and uniform weights.

    Args:
        neighbours: In-degree: each unit receives from this many nearest units. Default: 20.
        rewiring: Probability that a connection comes from a random unit instead. Default: 0.1.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.ChaoticQ(wiring=jc.SmallWorld(neighbours=6))
        ChaoticQ(wiring=SmallWorld(neighbours=6))
    """

    neighbours: int = field(20, at_least=1)
    rewiring: float = field(0.1, at_least=0, at_most=1)

    def _sample_sparse(self, key: Array, units: int) -> SparseRecurrentMatrix:
        rank = np.arange(min(self.neighbours, max(units - 1, 1)))
        offsets = (rank // 2 + 1) * (-1) ** rank  # 1, -1, 2, -2, ...
        lattice = jnp.add(offsets[:, None], jnp.arange(units)[None])
        weight_samples, rewire_samples, source_samples = threefry.sample_uniform(
            key, 3, *lattice.shape
        )
        sources = jnp.where(
            rewire_samples < self.rewiring, (source_samples * units).astype(jnp.int32), lattice
        )
        return SparseRecurrentMatrix(2 * weight_samples - 1, sources % units)


@component
class Diagonals(_SparseWiring):
    """Wrapped diagonals with uniform random weights, at offsets that are the same for all seeds.

    Args:
        count: Number of diagonals, which is each unit's in-degree. Default: 20.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.ChaoticQ(wiring=jc.Diagonals(count=8))
        ChaoticQ(wiring=Diagonals(count=8))
    """

    count: int = field(20, at_least=1)

    def _sample_sparse(self, key: Array, units: int) -> SparseRecurrentMatrix:
        offsets = tuple(np.random.RandomState(0).permutation(units)[: self.count].tolist())
        return SparseRecurrentMatrix(
            sample_uniform_weights(key, len(offsets), units), offsets=offsets
        )


@component
class Orthogonal(Wiring):
    """A dense random orthogonal matrix, which preserves the norm of every vector.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.ChaoticQ(wiring=jc.Orthogonal())
        ChaoticQ(wiring=Orthogonal())
    """

    def connect(self, key: Array, units: int, density: Any) -> Array:
        return sample_orthogonal(key, units, units)

    def estimate_spectral_radius(self, matrix: Array) -> float:
        return 1


@component
class GivenMatrix(Wiring):
    """A user-supplied recurrent matrix, applied as `matrix @ activity`.

    Args:
        matrix: A real square matrix of shape (units, units), dense or from `scipy.sparse`, with up
            to 10,000 rows.
        scaled: Whether to divide `matrix` by its spectral radius. The reservoir's `gain` multiplies
            it in either case. Default: True.

    Raises:
        ValueError: If `matrix` is not square or not finite, or has spectral radius 0 and `scaled`
            is True.
        TypeError: If `matrix` is not real.

    Examples:
        A delay line has spectral radius 0, so it cannot be scaled:

        >>> import numpy as np
        >>> import jaxchaos as jc
        >>> delay_line = jc.GivenMatrix(np.eye(50, k=-1), scaled=False)
        >>> jc.ChaoticQ(units=50, gain=1, wiring=delay_line).wiring
        GivenMatrix(matrix=<50 x 50 array>, scaled=False)
    """

    matrix: Any
    scaled: bool = True
    divisor: Any = field(init=False)  # The spectral radius, or 1 if `scaled` is False.

    def _convert_fields(self) -> dict[str, Any]:
        shape = np.shape(self.matrix)
        if len(shape) != 2 or not 0 < shape[0] == shape[1] <= MAX_UNITS:
            raise ValueError(
                f"GivenMatrix needs a square matrix of up to {MAX_UNITS:,} rows, not shape {shape}"
            )
        if not is_concrete(self.matrix):
            return {
                "divisor": super().estimate_spectral_radius(self.matrix) if self.scaled else 1.0
            }
        matrix = np.array(self.matrix.toarray() if hasattr(self.matrix, "toarray") else self.matrix)
        if matrix.dtype.kind not in "fiub":
            raise TypeError(f"GivenMatrix needs real numbers, not dtype {matrix.dtype}")
        matrix = matrix.astype(float)
        max_magnitude = check_number("each entry of a GivenMatrix", np.abs(matrix).max(), {})
        if not self.scaled:
            return {"matrix": matrix, "divisor": 1.0}
        with limit_blas_threads():
            radius = spectral_radius.compute_on_host(matrix)
        if radius <= 1e-7 * max_magnitude:
            raise ValueError(
                "GivenMatrix.matrix has spectral radius 0, so it cannot be normalised: "
                "pass scaled=False to use it unscaled"
            )
        return {
            "matrix": matrix,
            "divisor": check_number("the spectral radius", radius, {"above": 0}),
        }

    def check(self, units: int) -> None:
        if (size := len(self.matrix)) != units:
            raise ValueError(
                f"GivenMatrix.matrix is {size} x {size}, but units is {units}: pass units={size}"
            )

    def connect(self, key: Array, units: int, density: Any) -> Array:
        return jnp.asarray(self.matrix) / self.divisor

    def estimate_spectral_radius(self, matrix: Array) -> float:
        return 1  # `connect` has already applied `divisor`.
