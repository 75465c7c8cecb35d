"""The paged KV pool in GPU memory. Inside a 16-token slab, keys and values are [token][dimension]."""

from collections import deque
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
_STEPS_IN_FLIGHT = 2  # the one that runs, and the one that is queued behind it


@dataclass(frozen=True)
class Slabs:
    """The layout of one layer's KV, as a compile-time constant. Sizes are in elements of the stored type."""

    dtype: str
    heads: int
    key_size: int
    value_size: int
    key_row: int  # `key_size` with padding
    value_row: int
    scales_at: int  # the offset of the scales in a slab
    slab: int
    block: int
    block_size: int
    columns: int

    @property
    def scaled(self) -> bool:
        return self.scales_at < self.slab


@triton.jit
def block_of(table: tl.tensor, position: tl.tensor, present: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Load the id of a token's block. `table` points at this layer's column in the table's entry 0."""
    return tl.load(table + position // S.block_size * S.columns, present, 0)


@triton.jit
def slab_offset(block: tl.tensor, position: tl.tensor, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Compute the offset of a token's slab in a layer's data."""
    slab = head * (S.block_size // _SLAB) + position % S.block_size // _SLAB
    return block.to(tl.int64) * S.block + slab * S.slab


class KVLayer(NamedTuple):
    slabs: Slabs
    data: Tensor  # the pool, from this layer's offset in block 0
    table: int
    column: int


class StateLayer(NamedTuple):
    group: RecurrentStateSpec
    data: Tensor  # [block, float]
    first_piece: int
    columns: int


@dataclass
class _StepWrites:
    inputs: StepInputs
    size: int

    @cached_property
    def blocks(self) -> set[int]:
        """The blocks that the step may write. For a sliding window, this counts all of its blocks."""
        written: set[int] = set()
        for chunk in self.inputs.chunks():
            first, last = chunk.position, chunk.position + len(chunk.tokens) - 1
            written.update(chunk.blocks[first // self.size : last // self.size + 1])
            written.update(*(ids for _, ids in (*chunk.windows, *chunk.saves)))
        return written


class DevicePool:
    """The KV blocks. Copies to and from the host use pinned memory and a side stream, to overlap steps."""

    def __init__(self, device: Device, shape: CacheShape, blocks: int) -> None:
        self.shape = shape
        self._is_card = device.is_card
        self._steps = deque[_StepWrites](maxlen=_STEPS_IN_FLIGHT)
        self._bytes = torch.empty(blocks, shape.block_bytes, dtype=torch.uint8, device=device.place)
        self._stream = torch.cuda.Stream() if device.is_card else None  # type: ignore[no-untyped-call]

    def layer(self, group: int, index: int) -> KVLayer:
        spec = self.shape.layers[group, index]
        element = ELEMENT_BYTES[spec.dtype]
        slabs = Slabs(
            spec.dtype, spec.heads, spec.head_size, spec.value_size, spec.padded_head,
            (spec.data_bytes - spec.key_bytes) // SLAB // element,
            spec.data_bytes // element, spec.slab_bytes // element, self.shape.block_bytes // element,
            spec.block_size, self.shape.tables[spec.table].columns,
        )  # fmt: skip
        data = self._bytes.view(-1)[spec.offset :].view(DTYPES.get(spec.dtype, torch.int8))
        return KVLayer(slabs, data, spec.table, spec.column)

    def state_layer(self, group: int, index: int) -> StateLayer:
        spec, shape = self.shape.groups[group], self.shape
        assert isinstance(spec, RecurrentStateSpec)
        return StateLayer(
            spec, self._bytes.view(torch.float32), shape.first_piece(group, index), shape.state_blocks
        )

    def read(self, blocks: Sequence[int]) -> Bytes:
        """Copy blocks to the host. The steps that wrote them must have ended."""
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
        """Queue a copy to the GPU and return at once. torch keeps the pinned source alive until it ends."""
        # A finished sequence may still have a row in a step in flight, which writes to its freed block.
        # The deque is copied, since the step's thread may append to it meanwhile.
        if self._stream and any(step.blocks.intersection(blocks) for step in self._steps.copy()):
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for row, block in zip(staged, blocks, strict=True):
                self._bytes[block].copy_(row, non_blocking=True)

    def begin_step(self, inputs: StepInputs) -> None:
        """Make the compute stream wait for all the copies that `write` has queued."""
        self._steps.append(_StepWrites(inputs, self.shape.block_size))
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
