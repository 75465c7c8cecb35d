"""The layout of the paged KV cache that every back end shares.

Layers of one shape form a cache group, and all groups draw equal-sized blocks from one pool. A sequence has
several block tables: one for all full-attention groups, one for each sliding-window group, and a last one for
all recurrent state. A table's entry covers `block_size` tokens and consists of one or more blocks.

A block of the first table is laid out as [group][layer][head][slab]. A slab holds 16 tokens: their keys,
their values and, for 8-bit types, 16 key scales and 16 value scales as float32. Each back end chooses the
order inside the keys and values.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

SLAB = 16
LARGEST_HEAD = 576
ELEMENT_BYTES = MappingProxyType(
    {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}
)


@dataclass(frozen=True)
class FullAttentionSpec:
    """A cache group of attention layers that keep the keys and values of every token."""

    layers: int
    heads: int
    head_size: int
    value_size: int


@dataclass(frozen=True)
class SlidingWindowSpec(FullAttentionSpec):
    """A cache group of attention layers that keep only the last `window` tokens."""

    window: int
    per_block: int = 1  # layers in a block


@dataclass(frozen=True)
class RecurrentStateSpec:
    """A cache group of recurrent layers. Their float32 state is cut into pieces of 16 channels."""

    layers: int
    pieces: int  # in a layer
    floats: int  # in a piece
    per_block: int = 1  # pieces in a block

    @property
    def blocks(self) -> int:
        return -(-self.layers * self.pieces // self.per_block)


GroupSpec = FullAttentionSpec | RecurrentStateSpec


class Table(NamedTuple):
    """The shape of one of a sequence's block tables."""

    name: str
    lookback: int | None  # how many earlier tokens a position needs; None means all
    columns: int  # blocks in an entry
    block_size: int

    @property
    def is_state(self) -> bool:
        """Whether an entry is a checkpoint of the state after its last token. Only a few entries exist."""
        return self.name == "state"

    def needed(self, position: int) -> range:
        """Return the entries that a sequence must hold to resume at `position`."""
        first = 0 if self.lookback is None else max(0, position - self.lookback) // self.block_size
        return range(first, -(-position // self.block_size))

    def max_blocks(self, entries: int, step_rows: int) -> int:
        """Return the most blocks of this table that a sequence of `entries` entries holds at once."""
        if self.lookback is None:
            return entries
        if self.is_state:  # one to work in, and one to start from or to save to
            return 2 * self.columns
        # At worst a step starts on a block's last token, and that block's first token needs a full window.
        behind = -(-self.lookback // self.block_size)
        written = -(-(self.block_size - 1 + step_rows) // self.block_size)
        return self.columns * min(entries, behind + written)


@dataclass(frozen=True)
class LayerShape:
    """Where one attention layer's keys and values lie in a block."""

    dtype: str
    block_size: int
    heads: int
    head_size: int
    value_size: int
    offset: int = 0  # in the block, in bytes
    table: int = 0
    column: int = 0  # which block of the table's entry

    @property
    def scaled(self) -> bool:
        return ELEMENT_BYTES[self.dtype] == 1

    @property
    def padded_head(self) -> int:
        return -(-self.head_size // SLAB) * SLAB

    @property
    def key_bytes(self) -> int:
        return SLAB * self.padded_head * ELEMENT_BYTES[self.dtype]

    @property
    def data_bytes(self) -> int:
        """The size of a slab's keys and values, without their scales."""
        padded_value = -(-self.value_size // SLAB) * SLAB
        return self.key_bytes + SLAB * padded_value * ELEMENT_BYTES[self.dtype]

    @property
    def slab_bytes(self) -> int:
        return self.data_bytes + (2 * SLAB * 4 if self.scaled else 0)

    @property
    def head_bytes(self) -> int:
        return self.block_size // SLAB * self.slab_bytes

    @property
    def end(self) -> int:
        return self.offset + self.heads * self.head_bytes


@dataclass(frozen=True)
class CacheShape:
    dtype: str
    block_size: int
    groups: tuple[GroupSpec, ...]

    @classmethod
    def of(cls, dtype: str, block_size: int, groups: Iterable[GroupSpec]) -> "CacheShape":
        """Size a block by the full-attention layers, and pack the other groups into blocks of that size."""
        unpacked = cls(dtype, block_size, tuple(groups))

        def packed(index: int, group: GroupSpec) -> GroupSpec:
            if isinstance(group, RecurrentStateSpec):
                return replace(group, per_block=unpacked.block_bytes // (4 * group.floats))
            if isinstance(group, SlidingWindowSpec):
                fitting = unpacked.block_bytes // unpacked.layers[index, 0].end
                return replace(group, per_block=min(group.layers, fitting))
            return group

        return replace(unpacked, groups=tuple(packed(*each) for each in enumerate(unpacked.groups)))

    @property
    def scaled(self) -> bool:
        return ELEMENT_BYTES[self.dtype] == 1

    @cached_property
    def tables(self) -> tuple[Table, ...]:
        found = [Table("full", None, 1, self.block_size)]
        for index, group in enumerate(self.groups):
            if isinstance(group, SlidingWindowSpec):
                columns = -(-group.layers // group.per_block)
                found.append(Table(f"window {index}", max(1, group.window - 1), columns, self.block_size))
        if self.state_blocks:
            found.append(Table("state", 1, self.state_blocks, self.block_size))
        return tuple(found)

    @cached_property
    def state_blocks(self) -> int:
        return sum(group.blocks for group in self.groups if isinstance(group, RecurrentStateSpec))

    def first_piece(self, index: int, layer: int) -> int:
        """Locate a recurrent layer in a state: piece `n` is in block `n // per_block` of the entry."""
        group = self.groups[index]
        assert isinstance(group, RecurrentStateSpec)
        before = sum(other.blocks for other in self.groups[:index] if isinstance(other, RecurrentStateSpec))
        return before * group.per_block + layer * group.pieces

    @cached_property
    def layers(self) -> dict[tuple[int, int], LayerShape]:
        """The attention layers, keyed by their group and their index in it."""
        layers, offset, table = {}, 0, 0
        for index, group in enumerate(self.groups):
            if isinstance(group, RecurrentStateSpec):
                continue
            first = LayerShape(self.dtype, self.block_size, group.heads, group.head_size, group.value_size)
            table += isinstance(group, SlidingWindowSpec)
            for layer in range(group.layers):
                if isinstance(group, SlidingWindowSpec):
                    column, at = divmod(layer, group.per_block)
                    layers[index, layer] = replace(first, offset=at * first.end, table=table, column=column)
                else:
                    layers[index, layer], offset = replace(first, offset=offset), offset + first.end
        return layers

    @cached_property
    def block_bytes(self) -> int:
        states = [group for group in self.groups if isinstance(group, RecurrentStateSpec)]
        ends = [layer.end for layer in self.layers.values()]
        return max([0, *ends, *(4 * group.floats * group.per_block for group in states)])

    def max_blocks(self, tokens: int, step_rows: int) -> int:
        """Return the most blocks that a sequence of `tokens` tokens holds at once, across all its tables."""
        return sum(table.max_blocks(-(-tokens // self.block_size), step_rows) for table in self.tables)

    def scales(self, entries: Bytes, table: int = 0) -> NDArray[np.float32]:
        """Extract every quantization scale from whole entries of a table. Only 8-bit KV has any."""
        blocks = entries.reshape(-1, self.tables[table].columns, self.block_bytes)
        found = [np.empty(0, np.uint8)]
        for layer in self.layers.values() if self.scaled else ():
            if layer.table == table:
                part = blocks[:, layer.column, layer.offset : layer.end]
                slabs = part.reshape(len(blocks), -1, layer.slab_bytes)
                found.append(slabs[..., layer.data_bytes :].ravel())
        return np.concatenate(found).view(np.float32)
