"""The shape of the KV cache, as far as all back ends agree on it.

A block is [layer][head][slab]. A slab holds 16 tokens: their keys, their values and, for 8-bit types, 16 key
scales and 16 value scales as float32. The order inside the keys and values is the back end's own.
"""

from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

SLAB = 16
LARGEST_HEAD = 256
ELEMENT_BYTES = MappingProxyType(
    {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}
)


@dataclass(frozen=True)
class CacheShape:
    dtype: str
    block_size: int
    layers: int
    heads: int
    head_size: int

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
    def block_bytes(self) -> int:
        return self.layers * self.heads * (self.block_size // SLAB) * self.slab_bytes

    def scales(self, blocks: Bytes) -> NDArray[np.float32]:
        """A view of every scale in whole blocks, [slabs, 32], or [slabs, 0] if the type has none."""
        return blocks.reshape(-1, self.slab_bytes)[:, 2 * self.key_bytes :].view(np.float32)
