"""Packs a step's metadata into one int32 buffer, which reaches the GPU in one copy.

The arrays that kernels take as arguments have lengths that depend only on the `StepSize`, as CUDA graphs
need. The rest (block tables, saves, attention's work items) is in a heap after them, and is found by offsets.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from baton_kernels.graph import Graph
from baton_kernels.ops import Attention
from baton_kernels.step import ROPE_AXES, StepInputs
from baton_kernels.weights import Floats

Words = NDArray[np.int32]

SEGMENT = 256  # the keys in one split of split-KV attention
SEQUENCE_FIELDS = 6  # first row, tokens, position, state's offset, saves' offset, number of saves

_ENOUGH_ITEMS = 64  # attention work items that keep a GPU busy
_ALIGNMENT = 4  # in int32. Triton compiles another kernel for a pointer that is not a multiple of 16 bytes


class StepSize(NamedTuple):
    """Everything that a step's launches depend on. Steps of one size replay the same CUDA graph."""

    rows: int
    sequences: int  # also the number of rows of logits
    one_tile: bool = False  # force every kernel to use its smallest tile


class DeviceBatch(NamedTuple):
    size: StepSize
    tokens: Tensor
    positions: Tensor
    rotations: Tensor
    owners: Tensor  # each row's sequence, or -1 for a padding row
    broken: Tensor  # the step sets this for each row whose KV is not finite
    adapters: Tensor  # each row's slot
    image_rows_left: Tensor  # how many rows of its image begin with each row, which for text is 0
    axis_positions: Tensor  # [axis, row], flattened
    outputs: Tensor  # the rows that get logits
    sequences: Tensor
    narrow: Tensor  # offset and count of items: row, tokens, position, sequence, first key, end key, slot
    wide: Tensor  # the same, for wide tiles
    merges: Tensor  # offset and count of split rows: row, first slot, slots between its partials, partials
    tables: tuple[Tensor, ...]  # for each block table and sequence, the heap offset of entry 0
    heap: Tensor


def padded(rows: int) -> int:
    """Round a row count up to one of a few sizes. Padding within a matmul's tile is nearly free."""
    step = 16 if rows <= 16 else 64 if rows <= 256 else max(128, 1 << (rows - 1).bit_length() - 3)
    return -(-rows // step) * step


def aligned(words: int) -> int:
    return -(-words // _ALIGNMENT) * _ALIGNMENT


def runs(counts: Words) -> tuple[Words, Words]:
    """Lay runs of these lengths end to end, and return each element's run and its index in the run."""
    run = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return run, np.arange(len(run), dtype=np.int32) - (counts.cumsum(dtype=np.int32) - counts)[run]


def image_runs(inputs: StepInputs) -> Iterator[tuple[int, Floats]]:
    """Yield each run of image rows, and the row of the step at which it begins."""
    for chunk, images in inputs.images.items():
        first = int(inputs.lengths[:chunk].sum())
        yield from ((first + at, rows) for at, rows in images)


class _Heap:
    def __init__(self) -> None:
        self.parts: list[Any] = []
        self._used = 0

    def add(self, parts: Sequence[Any]) -> Words:
        """Append arrays of words, and return where each starts."""
        starts = np.fromiter(accumulate(map(len, parts), initial=self._used), np.int32)
        self.parts += parts
        self._used = int(starts[-1])
        return starts[:-1]

    def add_records(self, records: Words) -> tuple[int, int]:
        return self.add([records.ravel().data])[0], len(records)


@dataclass(frozen=True)
class Tiling:
    """How attention is divided into work items."""

    narrow: int  # tokens per tile
    wide: int  # tokens per wide tile, or 0 if there are none
    slots: int  # the split-KV buffer's capacity. A slot holds one token's partial for one segment

    def has_wide(self, size: StepSize) -> bool:
        return self.wide > 0 and size.rows >= 64 and not size.one_tile

    def work(
        self,
        size: StepSize,
        firsts: Words,
        counts: Words,
        positions: Words,
        image_rows_left: Words | None = None,
    ) -> tuple[Words, Words, Words]:
        """Return the narrow items, the wide items and the merges. Only straggling tiles are split.

        With `image_rows_left`, a tile that ends inside an image also gets that image's later keys.
        """
        is_wide = (counts > self.narrow) & self.has_wide(size)
        tile_size = np.where(is_wide, self.wide, self.narrow).astype(np.int32)
        sequence, index = runs(-(-counts // tile_size))
        done = index * tile_size[sequence]
        tokens = np.minimum(tile_size[sequence], counts[sequence] - done)
        position = positions[sequence] + done
        tiles = np.stack([firsts[sequence] + done, tokens, position, sequence], 1)
        tiles = tiles[np.argsort(-position, kind="stable")]  # so that the longest start first
        row, tokens, position, _ = tiles.T

        ahead = 0 if image_rows_left is None else np.maximum(image_rows_left[row + tokens - 1] - 1, 0)
        segments = -(-(position + tokens + ahead) // SEGMENT)
        fair = np.maximum(tokens // 4, max(1, segments.sum() // _ENOUGH_ITEMS))  # splitting costs per token
        split = (segments > fair) & (tokens * segments <= self.slots)
        ends = (split * tokens * segments).cumsum()
        split &= ends <= self.slots
        first_slot = ends - tokens * segments

        tile, part = runs(np.where(split, segments, 1))
        end = np.where(split[tile], part + 1, segments[tile]) * SEGMENT
        slot = np.where(split[tile], first_slot[tile] + part * tokens[tile], -1)
        items = np.column_stack([tiles[tile], part * SEGMENT, end, slot]).astype(np.int32)
        tile, token = runs(tokens * split)
        merges = np.stack([row[tile] + token, first_slot[tile] + token, tokens[tile], segments[tile]], 1)
        in_wide = is_wide[items[:, 3]]
        return items[~in_wide], items[in_wide], merges.astype(np.int32)


class BatchLayout:
    """Packs a step into int32 words on the host, and views those words as a `DeviceBatch` on the GPU."""

    def __init__(self, tiling: Tiling, window_columns: Sequence[int], graph: Graph | None = None) -> None:
        """Without a `graph`, steps hold only text."""
        graph = graph or Graph({})
        self._takes_images = graph.image_width > 0
        self._sees_whole_images = any(isinstance(n, Attention) and n.sees_whole_images for n in graph.nodes)
        self._axes = ROPE_AXES if any(table.axes for table in graph.rope_tables) else 0
        self.tiling = tiling
        self._window_columns = window_columns

    def _starts(self, size: StepSize) -> list[int]:
        lengths = [*[size.rows] * 7, self._axes * size.rows]
        lengths += [size.sequences, size.sequences * SEQUENCE_FIELDS, 2, 2, 2]
        lengths += [size.sequences] * (1 + len(self._window_columns))
        return [0, *accumulate(map(aligned, lengths))]

    def view(self, size: StepSize, words: Tensor) -> DeviceBatch:
        parts = words.tensor_split(self._starts(size)[1:])
        return DeviceBatch(size, *parts[:13], tuple(parts[13:-1]), parts[-1])  # type: ignore[call-arg, arg-type]

    def broken(self, size: StepSize) -> slice:
        return slice(*self._starts(size)[4:6])

    def words(self, size: StepSize, inputs: StepInputs) -> Words:
        starts, heap = self._starts(size), _Heap()
        fixed = np.zeros(starts[-1], np.int32)
        arrays = [fixed[start:end] for start, end in pairwise(starts)]
        tokens, positions, rotations, owners, _, adapters, image_rows_left, axis_positions = arrays[:8]
        outputs, sequences, *rest = arrays[8:]
        work_lists, full, windows = rest[:3], rest[3], rest[4:]
        counts, position, rotation, output = np.array(inputs[1:5], np.int32)
        ends, (owner, index) = counts.cumsum(dtype=np.int32), runs(counts)
        rows, count = len(owner), len(counts)
        tokens[:rows] = inputs.tokens
        positions[:rows], rotations[:rows] = position[owner] + index, rotation[owner]
        owners[:rows], owners[rows:] = owner, -1
        if inputs.adapters is not None:
            adapters[:rows] = inputs.adapters[owner]
        if inputs.images and not self._takes_images:
            raise ValueError("this model takes no images")
        for row, image in image_runs(inputs):
            image_rows_left[row : row + len(image)] = np.arange(len(image), 0, -1)
        if self._axes:
            by_axis = axis_positions.reshape(self._axes, -1)
            shifts = 0 if inputs.rope_shifts is None else inputs.rope_shifts[owner]
            by_axis[:, :rows] = positions[:rows] + shifts
            for chunk, given in inputs.rope_positions.items():
                by_axis[:, ends[chunk] - counts[chunk] : ends[chunk]] = given
        owner, index = runs(output)
        outputs[: len(owner)] = (ends - output)[owner] + index

        full[:count] = heap.add([chunk.full for chunk in inputs.blocks])
        for number, (table, columns) in enumerate(zip(windows, self._window_columns, strict=True)):
            firsts, ids = zip(*[chunk.windows[number] for chunk in inputs.blocks], strict=True)
            table[:count] = heap.add(ids) - np.array(firsts) * columns
        fields = sequences[: count * SEQUENCE_FIELDS].reshape(count, -1).T
        fields[:3] = ends - counts, counts, position
        fields[3] = heap.add([chunk.state for chunk in inputs.blocks])
        if saves := [save for chunk in inputs.blocks for save in chunk.saves]:
            offsets, ids = zip(*saves, strict=True)
            blocks = np.frombuffer(b"".join(ids), np.int32).reshape(len(saves), -1)
            records = np.column_stack([np.array(offsets, np.int32), blocks])
            fields[5] = [len(chunk.saves) for chunk in inputs.blocks]
            fields[4] = heap.add_records(records)[0] + (fields[5].cumsum() - fields[5]) * records.shape[1]
        seen_ahead = image_rows_left if inputs.images and self._sees_whole_images else None
        work = self.tiling.work(size, ends - counts, counts, position, seen_ahead)
        for where, records in zip(work_lists, work, strict=True):
            where[:2] = heap.add_records(records)
        return np.frombuffer(bytearray().join([fixed.data, *heap.parts]), np.int32)
