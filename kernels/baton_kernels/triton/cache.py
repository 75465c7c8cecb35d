"""The pool of blocks on the device. Inside a slab, keys and values are [token][dimension]."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.cache import SLAB, Bytes, CacheShape, LayerShape
from baton_kernels.triton.device import DTYPES, Device

LAYOUT = "rows-1"
_SLAB = tl.constexpr(SLAB)


@triton.jit
def locate(
    block: tl.tensor, position: tl.tensor, plane: tl.tensor, BLOCK_BYTES: tl.constexpr, SLABS: tl.constexpr,
    SLAB_BYTES: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The byte at which a token's slab starts, and its slot there. A plane is one head of a group's layer."""
    slab = plane * SLABS + position // _SLAB % SLABS
    return block.to(tl.int64) * BLOCK_BYTES + slab.to(tl.int64) * SLAB_BYTES, position % _SLAB


class Layer(NamedTuple):
    """A group's layers share their compiled kernels, so a layer is its group's memory and an index."""

    shape: LayerShape
    index_in_group: int
    data: Tensor
    scales: Tensor | None
    block_bytes: int

    @property
    def constants(self) -> dict[str, int | str]:
        shape = self.shape
        return {
            "KV": shape.dtype,
            "HEADS": shape.heads,
            "HEAD": shape.head_size,
            "PADDED": shape.padded_head,
            "DIMS": triton.next_power_of_2(shape.padded_head),
            "ELEMENT": self.data.element_size(),
            "BLOCK_BYTES": self.block_bytes,
            "SLABS": shape.block_size // SLAB,
            "SLAB_BYTES": shape.slab_bytes,
        }


class Pool:
    """Blocks come and go through pinned memory on a stream of their own, beside a running step."""

    def __init__(self, device: Device, shape: CacheShape, blocks: int) -> None:
        self.shape = shape
        self._is_card = device.is_card
        self._bytes = torch.empty(blocks, shape.block_bytes, dtype=torch.uint8, device=device.place)
        self._stream = torch.cuda.Stream() if device.is_card else None  # type: ignore[no-untyped-call]

    def layer(self, group: int, index: int) -> Layer:
        shape = self.shape.layers[group, 0]
        memory = self._bytes.view(-1)[shape.offset :]
        data, scales = memory.view(DTYPES.get(shape.dtype, torch.int8)), memory.view(torch.float32)
        return Layer(shape, index, data, scales if shape.scaled else None, self.shape.block_bytes)

    def read(self, blocks: Sequence[int]) -> Bytes:
        """The steps that wrote them have ended."""
        host = torch.empty(len(blocks), self.shape.block_bytes, dtype=torch.uint8, pin_memory=self._is_card)
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for row, block in zip(host, blocks, strict=True):
                row.copy_(self._bytes[block], non_blocking=True)
        if self._stream:
            self._stream.synchronize()
        return host.numpy()

    def write(self, blocks: Sequence[int], data: Bytes) -> None:
        """Returns before they have arrived: torch keeps the pinned copy until then."""
        host = torch.empty(data.shape, dtype=torch.uint8, pin_memory=self._is_card)
        host.numpy()[:] = data
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for row, block in zip(host, blocks, strict=True):
                self._bytes[block].copy_(row, non_blocking=True)

    def await_writes(self) -> None:
        """Make the next step wait, on the device, for what has been written so far."""
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
