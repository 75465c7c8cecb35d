"""The reference's KV cache. Inside a slab, keys and values are [token][dimension]."""

from collections.abc import Sequence
from types import MappingProxyType

import torch
from torch import Tensor

from baton_kernels.cache import SLAB, LayerShape

DTYPES = MappingProxyType(
    {
        "float32": torch.float32,
        "bfloat16": torch.bfloat16,
        "float16": torch.float16,
        "int8": torch.int8,
        "fp8_e4m3": torch.float8_e4m3fn,
        "fp8_e5m2": torch.float8_e5m2,
    }
)


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Codes and one scale for each vector along the last axis, from that vector alone."""
    largest = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    scale = (x.abs().amax(-1) / largest).clamp(min=1e-30)
    scaled = (x / scale[..., None]).clamp(-largest, largest)
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scale


def spread(x: Tensor) -> Tensor:
    """A Hadamard transform along the last axis, in runs of the largest power of two that divides it.

    Queries and keys get it when the cache is 8-bit. It changes no score, and evens out a key's dimensions.
    """
    run = x.shape[-1] & -x.shape[-1]
    x = x * (1 / torch.tensor(float(run)).sqrt())
    for level in range(run.bit_length() - 1):
        low, high = torch.unflatten(x, -1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack([low + high, low - high], -2).flatten(-3)
    return x


class Layer:
    """One layer's part of the pool."""

    def __init__(self, shape: LayerShape, pool: Tensor) -> None:
        self.shape = shape
        slabs = torch.unflatten(pool[:, shape.offset : shape.end], 1, (shape.heads, -1, shape.slab_bytes))
        # Both are [block, head, slab, key or value, token, ...]; data stays bytes, to index fp8.
        self._data = torch.unflatten(slabs[..., : 2 * shape.key_bytes], -1, (2, SLAB, -1))
        if shape.scaled:
            self._scales = torch.unflatten(
                slabs[..., 2 * shape.key_bytes :].view(torch.float32), -1, (2, SLAB)
            )

    def _index(self, blocks: Sequence[int], positions: Tensor) -> tuple[Tensor | slice, ...]:
        block, within = positions // self.shape.block_size, positions % self.shape.block_size
        return torch.tensor(blocks)[block], slice(None), within // SLAB, slice(None), within % SLAB

    def write(self, blocks: Sequence[int], positions: Tensor, kv: Tensor) -> None:
        """`kv` is [token, head, 2, head size]."""
        index, dtype = self._index(blocks, positions), DTYPES[self.shape.dtype]
        kv = torch.nn.functional.pad(kv, (0, self.shape.padded_head - self.shape.head_size))
        if self.shape.scaled:
            kv, self._scales[index] = quantize(kv, dtype)
        self._data[index] = kv.to(dtype).contiguous().view(torch.uint8)

    def read(self, blocks: Sequence[int], positions: Tensor) -> Tensor:
        index = self._index(blocks, positions)
        kv: Tensor = self._data[index].contiguous().view(DTYPES[self.shape.dtype]).float()
        kv = kv[..., : self.shape.head_size]
        return torch.mul(kv, self._scales[index][..., None]) if self.shape.scaled else kv
