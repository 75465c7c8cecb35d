"""What goes into one step of a model, and what comes out."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton_kernels.cache import CacheShape
from baton_kernels.weights import Floats

Ints = NDArray[np.int64]

ROPE_AXES = 3  # of M-RoPE: time, height and width

_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


class BlocksAt(NamedTuple):
    at: int  # in `Chunk.windows`, the first entry's index; in `Chunk.saves`, a number of the chunk's tokens
    ids: Sequence[int]


class ImageRows(NamedTuple):
    """A run of an image's embeddings, for `Splice`. If attention sees whole images, it reaches the end."""

    at: int  # the offset in its chunk
    rows: Floats  # [tokens, width]


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, and its blocks in each of the cache's tables."""

    tokens: Sequence[int]
    position: int  # of the first token
    blocks: Sequence[int]  # the full-attention block table, from the sequence's start
    rotation: int = 0  # the RoPE regime, as an index into each `RopeTable`
    outputs: int = 0  # how many of the last tokens get logits
    windows: Sequence[BlocksAt] = ()  # each sliding-window table, from entry `at` on
    state: Sequence[int] = ()  # the blocks that hold the initial recurrent state; unread at position 0
    saves: Sequence[BlocksAt] = ()  # blocks that receive the recurrent state after `at` tokens
    adapter: int = 0  # the slot of its LoRA adapter. Slots count from 1, and 0 is the base model
    images: Sequence[ImageRows] = ()  # in ascending order, with no overlap
    # For a `RopeTable` with axes, a token's position is on every axis its index in the sequence plus
    # `rope_shift`, unless `rope_positions` gives them all, as [axis, token].
    rope_shift: int = 0
    rope_positions: Ints | None = None


@dataclass(slots=True)
class ChunkBlocks:
    """A chunk's blocks, as in `Chunk`. The ids are `array("i")`, so that a step joins them as they are."""

    full: Sequence[int] = ()
    windows: list[BlocksAt] = field(default_factory=list)
    state: Sequence[int] = b""
    saves: Sequence[BlocksAt] = ()  # in ascending order


class StepInputs(NamedTuple):
    """A step's chunks as columns."""

    tokens: Ints  # of all chunks, end to end. `~n` stands for the token that the step before samples in row n
    lengths: Ints
    positions: Ints
    rotations: Ints
    outputs: Ints
    blocks: Sequence[ChunkBlocks]
    hidden_states: Sequence[Floats] = ()  # a row for each token, if the graph takes them
    adapters: Ints | None = None  # each chunk's slot, as in `Chunk`. None stands for all zeros
    rope_shifts: Ints | None = None  # likewise
    # These two are keyed by a chunk's index, and hold only the chunks that have any.
    images: Mapping[int, Sequence[ImageRows]] = MappingProxyType({})
    rope_positions: Mapping[int, Ints] = MappingProxyType({})

    @classmethod
    def from_chunks(cls, chunks: Sequence[Chunk]) -> "StepInputs":
        def packed(lists: Sequence[BlocksAt]) -> list[BlocksAt]:
            return [BlocksAt(at, array("i", ids)) for at, ids in lists]

        def blocks_of(chunk: Chunk) -> ChunkBlocks:
            full, state = array("i", chunk.blocks), array("i", chunk.state)
            return ChunkBlocks(full, packed(chunk.windows), state, sorted(packed(chunk.saves)))

        rows = [(len(own.tokens), own.position, own.rotation, own.outputs, own.adapter) for own in chunks]
        lengths, positions, rotations, outputs, adapters = np.array(rows).T
        tokens = np.array([token for each in chunks for token in each.tokens])
        return cls(
            tokens, lengths, positions, rotations, outputs, list(map(blocks_of, chunks)),
            adapters=adapters,
            rope_shifts=np.array([own.rope_shift for own in chunks]),
            images={at: own.images for at, own in enumerate(chunks) if own.images},
            rope_positions={
                at: own.rope_positions for at, own in enumerate(chunks) if own.rope_positions is not None
            },
        )  # fmt: skip

    def chunks(self) -> list[Chunk]:
        chunks, tokens, end = [], self.tokens.tolist(), 0
        columns = (each.tolist() for each in (self.lengths, self.positions, self.rotations, self.outputs))
        zeros = [0] * len(self.blocks)
        adapters = zeros if self.adapters is None else self.adapters.tolist()
        shifts = zeros if self.rope_shifts is None else self.rope_shifts.tolist()
        for length, position, rotation, outputs, own, slot, shift in zip(
            *columns, self.blocks, adapters, shifts, strict=True
        ):
            start, end = end, end + length
            rest = own.windows, own.state or (), own.saves, slot, (), shift
            chunks.append(Chunk(tokens[start:end], position, own.full, rotation, outputs, *rest))
        for at in (*self.images, *self.rope_positions):
            images, rope_positions = self.images.get(at, ()), self.rope_positions.get(at)
            chunks[at] = chunks[at]._replace(images=images, rope_positions=rope_positions)
        return chunks


def dummy_chunk(shape: CacheShape, tokens: Sequence[int], block: int) -> Chunk:
    """Make a chunk for a dummy run. All its tables share `block`, so its results mean nothing."""
    windows = [BlocksAt(0, [block] * table.columns) for table in shape.tables[1:] if not table.is_state]
    return Chunk(tokens, 0, [block], 0, 1, windows)


class SamplingRow(NamedTuple):
    """The sampling parameters for one row of logits. Penalties, mask and filters apply in field order."""

    forced: int | None = None  # report this token's log-probability instead of sampling
    logprobs: int | None = None  # alternatives to report; None leaves out the token's own too
    repeated: Sequence[int] = ()  # the tokens that the repetition penalty applies to
    repetition_penalty: float = 1.0
    biased: Sequence[int] = ()
    biases: Sequence[float] = ()
    allowed: bytes = b""  # a little-endian bitmask over the vocabulary; empty allows every token
    temperature: float = 0.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    key: int = 0  # 64 bits that alone decide the random noise
    processed: bool = False  # report log-probabilities after penalties, temperature and filters
    normalized: bool = True  # if false, report logits in place of log-probabilities


def noise_keys(rows: Sequence[SamplingRow], indices: Ints) -> NDArray[np.uint64]:
    """Return each row's key at its index: that state of a SplitMix64 generator seeded by the row's key."""
    return np.array([row.key for row in rows], np.uint64) + indices.astype(np.uint64) * _SPLITMIX_INCREMENT


class SampledToken(NamedTuple):
    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]
    rank: int = 0  # counts from 1; 0 if no log-probabilities were asked for


class StepResult(NamedTuple):
    sampled: list[SampledToken | None]  # for each output row; None where a logit was not finite
    broken: list[bool]  # for each chunk, whether a key or value was not finite
    hidden_states: Floats | None = None  # for each output row, if the graph has that output
