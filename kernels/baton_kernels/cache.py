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
    """A cache group: layers of one shape, which keep the keys and values of every token."""

    layers: int
    heads: int
    head_size: int
    value_size: int


@dataclass(frozen=True)
class SlidingWindowSpec(FullAttentionSpec):
    """Layers that keep only what a query can still see."""

    window: int
    per_block: int = 1  # layers in a block


@dataclass(frozen=True)
class RecurrentStateSpec:
    """Layers that carry float32 values from token to token, in pieces of 16 channels."""

    layers: int
    pieces: int  # of a layer
    floats: int  # of a piece
    per_block: int = 1  # pieces in a block

    @property
    def blocks(self) -> int:
        return -(-self.layers * self.pieces // self.per_block)


GroupSpec = FullAttentionSpec | RecurrentStateSpec


class Table(NamedTuple):
    name: str
    lookback: int | None  # how many of the tokens before it a position needs, if not all
    columns: int  # blocks in an entry
    block_size: int

    @property
    def is_state(self) -> bool:
        """Then an entry is the state after its last token, and few entries are ever made."""
        return self.name == "state"

    def needed(self, position: int) -> range:
        """The entries from which a sequence can go on at this position."""
        first = 0 if self.lookback is None else max(0, position - self.lookback) // self.block_size
        return range(first, -(-position // self.block_size))

    def max_blocks(self, entries: int, step_rows: int) -> int:
        """That a sequence of so many entries holds at one time."""
        if self.lookback is None:
            return entries
        if self.is_state:  # one to work in, and one to start from or to save to
            return 2 * self.columns
        size = (
            self.block_size
        )  # a step may begin at the end of a block, whose first token has the whole reach
        return self.columns * min(entries, -(-self.lookback // size) + -(-(size - 1 + step_rows) // size))


@dataclass(frozen=True)
class LayerShape:
    """One layer's part of a block."""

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

    def _part_bytes(self, size: int) -> int:
        return SLAB * -(-size // SLAB) * SLAB * ELEMENT_BYTES[self.dtype]

    @property
    def padded_head(self) -> int:
        return -(-self.head_size // SLAB) * SLAB

    @property
    def key_bytes(self) -> int:
        """Of one slab."""
        return self._part_bytes(self.head_size)

    @property
    def data_bytes(self) -> int:
        """Of one slab's keys and values."""
        return self.key_bytes + self._part_bytes(self.value_size)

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
        loose = cls(dtype, block_size, tuple(groups))

        def filled(index: int, group: GroupSpec) -> GroupSpec:
            if isinstance(group, RecurrentStateSpec):
                return replace(group, per_block=loose.block_bytes // (4 * group.floats))
            if isinstance(group, SlidingWindowSpec):
                return replace(
                    group, per_block=min(group.layers, loose.block_bytes // loose.layers[index, 0].end)
                )
            return group

        return replace(loose, groups=tuple(filled(*each) for each in enumerate(loose.groups)))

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
        return (
            (*found, Table("state", 1, self.state_blocks, self.block_size))
            if self.state_blocks
            else (*found,)
        )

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
        """Those with keys and values: by group, and layer in the group."""
        layers, offset, table = {}, 0, 0
        for index, group in enumerate(self.groups):
            if isinstance(group, RecurrentStateSpec):
                continue
            first = LayerShape(self.dtype, self.block_size, group.heads, group.head_size, group.value_size)
            table += isinstance(group, SlidingWindowSpec)
            for layer in range(group.layers):
                if isinstance(group, SlidingWindowSpec):
                    column, place = divmod(layer, group.per_block)
                    layers[index, layer] = replace(
                        first, offset=place * first.end, table=table, column=column
                    )
                else:
                    layers[index, layer], offset = replace(first, offset=offset), offset + first.end
        return layers

    @cached_property
    def block_bytes(self) -> int:
        states = (
            4 * group.floats * group.per_block
            for group in self.groups
            if isinstance(group, RecurrentStateSpec)
        )
        return max([0, *states, *(layer.end for layer in self.layers.values())])

    def max_blocks(self, tokens: int, step_rows: int) -> int:
        """That a sequence of this length holds at one time."""
        return sum(table.max_blocks(-(-tokens // self.block_size), step_rows) for table in self.tables)

    def scales(self, entries: Bytes, table: int = 0) -> NDArray[np.float32]:
        """Every scale in whole entries of a table. There are none unless the type has 8 bits."""
        blocks, found = (
            entries.reshape(-1, self.tables[table].columns, self.block_bytes),
            [np.empty(0, np.uint8)],
        )
        for layer in self.layers.values() if self.scaled else ():
            if layer.table == table:
                slabs = blocks[:, layer.column, layer.offset : layer.end].reshape(
                    len(blocks), -1, layer.slab_bytes
                )
                found.append(slabs[..., layer.data_bytes :].ravel())
        return np.concatenate(found).view(np.float32)
