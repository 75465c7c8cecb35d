"""What goes into one step of a model, and what comes out."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton_kernels.cache import CacheShape

Ints = NDArray[np.int64]

_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


class BlocksAt(NamedTuple):
    at: int
    ids: Sequence[int]


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, and its blocks in each of the cache's tables."""

    tokens: Sequence[int]
    position: int  # of the first
    blocks: Sequence[int]  # from the sequence's start
    rotation: int = 0  # the regime, as an index into each rope table
    outputs: int = 0  # how many of the last tokens get logits
    windows: Sequence[BlocksAt] = ()  # each table's entries, from entry `at` on
    state: Sequence[int] = ()  # holds the recurrent state before the first token, unless the position is 0
    saves: Sequence[BlocksAt] = ()  # each gets the state after `at` of the tokens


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

    @classmethod
    def from_chunks(cls, chunks: Sequence[Chunk]) -> "StepInputs":
        def packed(lists: Sequence[BlocksAt]) -> list[BlocksAt]:
            return [BlocksAt(at, array("i", ids)) for at, ids in lists]

        numbers = np.array(
            [(len(each.tokens), each.position, each.rotation, each.outputs) for each in chunks]
        )
        lengths, positions, rotations, outputs = numbers.T
        blocks = [
            ChunkBlocks(
                array("i", each.blocks),
                packed(each.windows),
                array("i", each.state),
                sorted(packed(each.saves)),
            )
            for each in chunks
        ]
        tokens = np.array([token for each in chunks for token in each.tokens])
        return cls(tokens, lengths, positions, rotations, outputs, blocks)

    def chunks(self) -> list[Chunk]:
        chunks, tokens, end = [], self.tokens.tolist(), 0
        for length, position, rotation, outputs, own in zip(
            *(each.tolist() for each in self[1:5]), self.blocks, strict=True
        ):
            start, end = end, end + length
            chunks.append(
                Chunk(
                    tokens[start:end],
                    position,
                    own.full,
                    rotation,
                    outputs,
                    own.windows,
                    own.state or (),
                    own.saves,
                )
            )
        return chunks


def dummy_chunk(shape: CacheShape, tokens: Sequence[int], block: int) -> Chunk:
    """For trying a runner. Every table has only that block, so the results mean nothing."""
    windows = [BlocksAt(0, [block] * table.columns) for table in shape.tables[1:] if not table.is_state]
    return Chunk(tokens, 0, [block], 0, 1, windows)


class SamplingRow(NamedTuple):
    """How one row of logits becomes a token: the adjustments in this order, then the filters in theirs."""

    forced: int | None = None  # score this token instead
    logprobs: int | None = None  # alternatives to report; None leaves out the token's own too
    repeated: Sequence[int] = ()
    repetition_penalty: float = 1.0
    biased: Sequence[int] = ()
    biases: Sequence[float] = ()
    allowed: bytes = b""  # a bit a token, lowest first; empty allows all
    temperature: float = 0.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    key: int = 0  # 64 bits that alone decide the random noise
    processed: bool = False  # report the distribution that is drawn from, and not the model's own
    normalized: bool = True  # or else logits are reported in place of log-probabilities


def noise_keys(draws: Sequence[SamplingRow], indices: Ints) -> NDArray[np.uint64]:
    """Return each row's key at its index: that state of a SplitMix64 generator seeded by the draw's key."""
    return np.array([draw.key for draw in draws], np.uint64) + indices.astype(np.uint64) * _SPLITMIX_INCREMENT


class SampledToken(NamedTuple):
    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]
    rank: int = 0  # from 1, where log-probabilities are reported


class StepResult(NamedTuple):
    sampled: list[SampledToken | None]  # for each output row; None where a logit was not finite
    broken: list[bool]  # for each chunk, whether a key or value was not finite
