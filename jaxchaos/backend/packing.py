"""Packing the small leaves of a pytree into one buffer per dtype.

Each array that a compiled program receives or returns adds about a microsecond to a call.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxchaos.backend.leaves import is_key

_MAX_PACKED_SIZE = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PackedTree:
    """A pytree whose small leaves are concatenated.

    Attributes:
        buffers: A vector for each dtype name.
        unpacked_leaves: The PRNG keys and large arrays.
        structure: The structure of the original pytree.
        leaf_specs: The dtype name and shape of each leaf, or None for an unpacked leaf.
    """

    buffers: dict[str, Any]
    unpacked_leaves: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    leaf_specs: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def pack(cls, tree: Any) -> "PackedTree":
        leaves, structure = jax.tree.flatten(tree)
        vectors, unpacked_leaves, leaf_specs = dict[str, list[Any]](), [], list[Any]()
        for leaf in map(jnp.asarray, leaves):
            if is_key(leaf) or leaf.size > _MAX_PACKED_SIZE:
                unpacked_leaves.append(leaf)
                leaf_specs.append(None)
            else:
                vectors.setdefault(leaf.dtype.name, []).append(leaf.ravel())
                leaf_specs.append((leaf.dtype.name, leaf.shape))
        buffers = {dtype: jnp.concatenate(group) for dtype, group in vectors.items()}
        return cls(buffers, unpacked_leaves, structure, tuple(leaf_specs))

    @property
    def tree(self) -> Any:
        """The original pytree."""
        unpacked_leaves, offsets = iter(self.unpacked_leaves), dict.fromkeys(self.buffers, 0)

        def unpack_leaf(dtype: str, shape: tuple[int, ...]) -> Any:
            start, offsets[dtype] = offsets[dtype], offsets[dtype] + math.prod(shape)
            return self.buffers[dtype][start : offsets[dtype]].reshape(shape)

        leaves = [unpack_leaf(*spec) if spec else next(unpacked_leaves) for spec in self.leaf_specs]
        return jax.tree.unflatten(self.structure, leaves)
