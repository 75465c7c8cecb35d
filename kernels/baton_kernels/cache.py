"""The shape of the KV cache, as far as all back ends agree on it.

A block holds every group's part of its tokens: [group][layer][head][slab]. A slab holds 16 tokens: their
keys, their values and, for 8-bit types, 16 key scales and 16 value scales as float32. The order inside the
keys and values is the back end's own.
"""

from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

SLAB = 16
LARGEST_HEAD = 512
ELEMENT_BYTES = MappingProxyType(
    {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}
)


@dataclass(frozen=True)
class Full:
    """A cache group: layers of one shape, which keep the keys and values of every token."""

    layers: int
    heads: int
    head_size: int


@dataclass(frozen=True)
class LayerShape:
    """One layer's part of a block."""

    dtype: str
    block_size: int
    heads: int
    head_size: int
    offset: int  # in the block, in bytes

    @property
    def scaled(self) -> bool:
        return ELEMENT_BYTES[self.dtype] == 1

    @property
    def padded_head(self) -> int:
        return -(-self.head_size // SLAB) * SLAB

    @property
    def key_bytes(self) -> int:
        """Of one slab. Its values take as many."""
        return SLAB * self.padded_head * ELEMENT_BYTES[self.dtype]

    @property
    def slab_bytes(self) -> int:
        return 2 * self.key_bytes + (2 * SLAB * 4 if self.scaled else 0)

    @property
    def end(self) -> int:
        return self.offset + self.heads * (self.block_size // SLAB) * self.slab_bytes


@dataclass(frozen=True)
class CacheShape:
    dtype: str
    block_size: int
    groups: tuple[Full, ...]

    @property
    def scaled(self) -> bool:
        return ELEMENT_BYTES[self.dtype] == 1

    @cached_property
    def layers(self) -> dict[tuple[int, int], LayerShape]:
        """By group, and layer in the group."""
        layers, offset = {}, 0
        for index, group in enumerate(self.groups):
            for layer in range(group.layers):
                shape = LayerShape(self.dtype, self.block_size, group.heads, group.head_size, offset)
                layers[index, layer], offset = shape, shape.end
        return layers

    @cached_property
    def block_bytes(self) -> int:
        return max((layer.end for layer in self.layers.values()), default=0)

    def scales(self, blocks: Bytes) -> NDArray[np.float32]:
        """Every scale in whole blocks. There are none unless the type has 8 bits."""
        rows, found = blocks.reshape(-1, self.block_bytes), []
        for index, group in enumerate(self.groups):
            first, last = self.layers[index, 0], self.layers[index, group.layers - 1]
            slabs = rows[:, first.offset : last.end].reshape(len(rows), -1, first.slab_bytes)
            found.append(slabs[..., 2 * first.key_bytes :].ravel())
        return np.concatenate(found).view(np.float32)
