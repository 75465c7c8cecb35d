"""The pool of blocks on the device. Inside a slab, keys and values are [token][dimension]."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.cache import ELEMENT_BYTES, SLAB, Bytes, CacheShape, RecurrentStateSpec
from baton_kernels.step import StepInputs
from baton_kernels.triton.device import DTYPES, Device

LAYOUT = "rows-1"
_SLAB = tl.constexpr(SLAB)


@dataclass(frozen=True)
class Slabs:
    """What kernels are compiled for. Sizes are in elements of the stored type."""

    dtype: str
    heads: int
    key_size: int
    value_size: int
    key_row: int  # with its padding
    value_row: int
    scales_at: int  # in a slab
    slab: int
    block: int
    block_size: int
    columns: int

    @property
    def scaled(self) -> bool:
        return self.scales_at < self.slab


@triton.jit
def block_of(table: tl.tensor, position: tl.tensor, present: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The block that holds a token. `table` points at the layer's column of the sequence's entry 0."""
    return tl.load(table + position // S.block_size * S.columns, present, 0)


@triton.jit
def slab_offset(block: tl.tensor, position: tl.tensor, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Where a token's slab starts, in a layer's data."""
    slab = head * (S.block_size // _SLAB) + position % S.block_size // _SLAB
    return block.to(tl.int64) * S.block + slab * S.slab


class Layer(NamedTuple):
    slabs: Slabs
    data: Tensor  # from the layer's place in block 0 on
    table: int
    column: int


class StateLayer(NamedTuple):
    group: RecurrentStateSpec
    data: Tensor  # [block, float]
    first_piece: int
    columns: int


@dataclass
class _Written:
    inputs: StepInputs | None
    size: int

    @cached_property
    def blocks(self) -> set[int]:
        """All the blocks of a window count, though only its last are written."""
        written: set[int] = set()
        for tokens, first, blocks, _, _, windows, _, saves in self.inputs.chunks() if self.inputs else ():
            written.update(blocks[first // self.size : (first + len(tokens) - 1) // self.size + 1])
            written.update(*(ids for _, ids in (*windows, *saves)))
        return written


class Pool:
    """Blocks come and go through pinned memory on a stream of their own, beside a running step."""

    def __init__(self, device: Device, shape: CacheShape, blocks: int) -> None:
        self.shape = shape
        self._is_card = device.is_card
        self._step = _Written(None, shape.block_size)
        self._bytes = torch.empty(blocks, shape.block_bytes, dtype=torch.uint8, device=device.place)
        self._stream = torch.cuda.Stream() if device.is_card else None  # type: ignore[no-untyped-call]

    def layer(self, group: int, index: int) -> Layer:
        own = self.shape.layers[group, index]
        element = ELEMENT_BYTES[own.dtype]
        slabs = Slabs(
            own.dtype, own.heads, own.head_size, own.value_size, own.padded_head,
            (own.data_bytes - own.key_bytes) // SLAB // element,
            own.data_bytes // element, own.slab_bytes // element, self.shape.block_bytes // element,
            own.block_size, self.shape.tables[own.table].columns,
        )  # fmt: skip
        data = self._bytes.view(-1)[own.offset :].view(DTYPES.get(own.dtype, torch.int8))
        return Layer(slabs, data, own.table, own.column)

    def state_layer(self, group: int, index: int) -> StateLayer:
        own, shape = self.shape.groups[group], self.shape
        assert isinstance(own, RecurrentStateSpec)
        return StateLayer(
            own, self._bytes.view(torch.float32), shape.first_piece(group, index), shape.state_blocks
        )

    def read(self, blocks: Sequence[int]) -> Bytes:
        """The steps that wrote them have ended."""
        host = torch.empty(len(blocks), self.shape.block_bytes, dtype=torch.uint8, pin_memory=self._is_card)
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for row, block in zip(host, blocks, strict=True):
                row.copy_(self._bytes[block], non_blocking=True)
        if self._stream:
            self._stream.synchronize()
        return host.numpy()

    def staged(self, data: Bytes) -> Tensor:
        host = torch.empty(data.shape, dtype=torch.uint8, pin_memory=self._is_card)
        host.numpy()[:] = data
        return host

    def write(self, staged: Tensor, blocks: Sequence[int]) -> None:
        """Returns before they have arrived: torch keeps the pinned copy until then."""
        # A sequence that ends may have a row in the running step, which still writes to its last block.
        if self._stream and not self._step.blocks.isdisjoint(blocks):
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for row, block in zip(staged, blocks, strict=True):
                self._bytes[block].copy_(row, non_blocking=True)

    def begin_step(self, inputs: StepInputs) -> None:
        """It waits, on the device, for what has been written so far."""
        self._step = _Written(inputs, self.shape.block_size)
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
