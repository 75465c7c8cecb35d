"""What goes into one step of a model, and what comes out."""

from collections.abc import Sequence
from typing import NamedTuple

from baton_kernels.cache import CacheShape


class Blocks(NamedTuple):
    at: int
    ids: Sequence[int]


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, and its blocks in each of the cache's tables."""

    tokens: Sequence[int]
    position: int  # of the first
    blocks: Sequence[int]  # from the sequence's start
    rotation: int = 0  # the regime, as an index into each rope table
    outputs: int = 0  # how many of the last tokens get logits
    windows: Sequence[Blocks] = ()  # each table's entries, from entry `at` on
    state: Sequence[int] = ()  # holds the recurrent state before the first token, unless the position is 0
    saves: Sequence[Blocks] = ()  # each gets the state after `at` of the tokens


def first_chunk(shape: CacheShape, tokens: Sequence[int], block: int) -> Chunk:
    """For trying a runner. Every table has only that block, so the results mean nothing."""
    windows = [Blocks(0, [block] * table.columns) for table in shape.tables[1:] if not table.is_state]
    return Chunk(tokens, 0, [block], 0, 1, windows)


class Draw(NamedTuple):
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
    key: int = 0  # 64 bits that alone decide the draw
    processed: bool = False  # report the distribution that is drawn from, and not the model's own
    normalized: bool = True  # or else logits are reported in place of log-probabilities


class Pick(NamedTuple):
    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]
    rank: int = 0  # from 1, where log-probabilities are reported


class StepResult(NamedTuple):
    picks: list[Pick | None]  # for each output row; None where a logit was not finite
    broken: list[bool]  # for each chunk, whether a key or value was not finite
