"""What goes into one step of a model, and what comes out."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton_kernels.cache import CacheShape
from baton_kernels.weights import Floats

Ints = NDArray[np.int64]

_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


class BlocksAt(NamedTuple):
    at: int  # in `Chunk.windows`, the first entry's index; in `Chunk.saves`, a number of the chunk's tokens
    ids: Sequence[int]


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
        return cls(tokens, lengths, positions, rotations, outputs, list(map(blocks_of, chunks)), (), adapters)

    def chunks(self) -> list[Chunk]:
        chunks, tokens, end = [], self.tokens.tolist(), 0
        columns = (each.tolist() for each in (self.lengths, self.positions, self.rotations, self.outputs))
        adapters = [0] * len(self.blocks) if self.adapters is None else self.adapters.tolist()
        for length, position, rotation, outputs, own, slot in zip(
            *columns, self.blocks, adapters, strict=True
        ):
            start, end = end, end + length
            hybrid = own.windows, own.state or (), own.saves
            chunks.append(Chunk(tokens[start:end], position, own.full, rotation, outputs, *hybrid, slot))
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
