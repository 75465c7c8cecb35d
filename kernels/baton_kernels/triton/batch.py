"""A step as integer arrays, which reach the device in one copy."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton_kernels.step import Chunk

SEGMENT = 256  # keys
TILE_FIELDS = 4  # first row, tokens, first position, and where the sequence's blocks are in `tables`

_MOST_PARTIALS = 2048  # rows times parts; with more there is work enough without splitting the keys
_ALIGNMENT = 4  # in int32. Triton compiles another kernel for a pointer that is not a multiple of 16 bytes


class Batch(NamedTuple):
    tokens: Tensor
    positions: Tensor
    rotations: Tensor
    blocks: Tensor  # that each row is written to, or -1
    broken: Tensor  # set by the step, for each row
    outputs: Tensor  # the rows that get logits
    tiles: Tensor
    tables: Tensor
    parts: int  # 1, or enough for every segment to have a program of its own


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Size(NamedTuple):
    """All that a step's launches depend on. Steps of one size can replay one graph."""

    rows: int
    outputs: int
    tiles: int
    blocks: int
    parts: int

    @classmethod
    def of(cls, chunks: Sequence[Chunk], tile_tokens: int, block_size: int, *, padded: bool) -> "Size":
        """`padded` is for steps whose every row is an output, and rounds up so that few sizes occur."""
        rows = sum(len(chunk.tokens) for chunk in chunks)
        segments = -(-max(chunk.position + len(chunk.tokens) for chunk in chunks) // SEGMENT)
        if padded:
            rows, segments = _power_of_two(rows), _power_of_two(segments)
            outputs, tiles, sequences = rows, rows, rows
        else:
            outputs, sequences = sum(chunk.outputs for chunk in chunks), len(chunks)
            tiles = sum(-(-len(chunk.tokens) // tile_tokens) for chunk in chunks)
        parts = segments if rows * segments <= _MOST_PARTIALS else 1
        return cls(rows, outputs, tiles, sequences * -(-segments * SEGMENT // block_size), parts)

    @property
    def _lengths(self) -> list[int]:
        return [*[self.rows] * 5, self.outputs, self.tiles * TILE_FIELDS, self.blocks]

    @property
    def _starts(self) -> list[int]:
        return [0, *accumulate(-(-length // _ALIGNMENT) * _ALIGNMENT for length in self._lengths)]

    def view(self, words: Tensor) -> Batch:
        tokens, positions, rotations, blocks, broken, outputs, tiles, tables = (
            words[start : start + length] for start, length in zip(self._starts, self._lengths, strict=False)
        )
        return Batch(tokens, positions, rotations, blocks, broken, outputs, tiles, tables, self.parts)

    def lay_out(self, chunks: Sequence[Chunk], tile_tokens: int, block_size: int) -> Tensor:
        """The words on the host. Rows and tiles beyond those of the chunks touch no block."""
        words = np.zeros(self._starts[-1], np.int32)
        tokens, positions, rotations, blocks, _, outputs, tiles, tables = np.split(words, self._starts[1:-1])
        blocks[:] = -1
        row = output = tile = table = 0
        for chunk in chunks:
            count, end = len(chunk.tokens), chunk.position + len(chunk.tokens)
            used, rows = -(-end // block_size), slice(row, row + count)
            tables[table : table + used] = chunk.blocks[:used]
            tokens[rows], positions[rows], rotations[rows] = (
                chunk.tokens,
                range(chunk.position, end),
                chunk.rotation,
            )
            blocks[rows] = tables[table + positions[rows] // block_size]
            outputs[output : output + chunk.outputs] = range(rows.stop - chunk.outputs, rows.stop)
            for done in range(0, count, tile_tokens):
                tiles[tile : tile + TILE_FIELDS] = (
                    row + done,
                    min(tile_tokens, count - done),
                    chunk.position + done,
                    table,
                )
                tile += TILE_FIELDS
            row, output, table = rows.stop, output + chunk.outputs, table + used
        return torch.from_numpy(words)
