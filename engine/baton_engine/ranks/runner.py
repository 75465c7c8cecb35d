"""Rank 0 tells the others of each thing that its runner is asked to do, and all do it together."""

import logging
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import msgpack
import numpy as np

from baton_engine.ranks.group import Group
from baton_engine.ranks.heads import Heads
from baton_kernels import sharding
from baton_kernels.backend import Runner
from baton_kernels.cache import Bytes, CacheShape
from baton_kernels.step import Blocks, Chunk, Draw, StepResult
from baton_kernels.weights import Floats

logger = logging.getLogger(__name__)

_ROLL_CALL_SECONDS = 0.5  # of an idle worker


@contextmanager
def _together() -> Iterator[None]:
    """Ranks that are out of step cannot get back in, so the worker is lost, and its streams fail over."""
    try:
        yield
    except Exception as error:
        logger.error(
            "Lost a rank, so this one exits too: %.300s", error, exc_info=not isinstance(error, RuntimeError)
        )
        os._exit(1)


class GroupRunner:
    def __init__(self, own: Runner, group: Group, whole: CacheShape) -> None:
        self.device, self.arithmetic, self.layout = own.device, own.arithmetic, own.layout
        self.balanced_rows = own.balanced_rows
        self._own = own
        self._group = group
        self._heads = Heads(whole, group.size)
        self._block_bytes = sharding.cache_shape(whole, group.rank, group.size).block_bytes
        self._unwritten: deque[tuple[Sequence[int], list[Bytes], int]] = deque()
        self._rested = 0.0  # when, unless there has been a step since

    def follow(self) -> NoReturn:
        """The whole life of every other rank."""
        with _together():
            while True:
                match msgpack.unpackb(self._group.broadcast()):
                    case "run", chunks:
                        self._run([_chunk(*fields) for fields in chunks], [])
                    case "read", blocks, table:
                        self._read(blocks, table)
                    case "write", blocks, table:
                        self._write(blocks, [], table)
                    case ("rest",):
                        self._rest()

    def _announce(self, *command: object) -> None:
        while self._unwritten:
            blocks, parts, table = self._unwritten.popleft()
            self._group.broadcast(msgpack.packb(("write", blocks, table)))
            self._write(blocks, parts, table)
        self._group.broadcast(msgpack.packb(command))

    def run(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> StepResult:
        with _together():
            self._rested = 0.0
            self._announce("run", chunks)
            return self._run(chunks, draws)

    def _run(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> StepResult:
        picks, broken = self._own.run(chunks, draws)
        return StepResult(picks, [*map(any, self._group.everyones(np.array(broken, np.uint8)).T)])

    def logits(self, rows: int) -> Floats:
        return self._own.logits(rows)

    def read_blocks(self, blocks: Sequence[int], table: int = 0) -> Bytes:
        with _together():
            self._announce("read", list(blocks), table)
            return self._heads.join(self._read(blocks, table), table)

    def _read(self, blocks: Sequence[int], table: int) -> list[Bytes]:
        padded = np.zeros((len(blocks), self._heads.widest), np.uint8)
        padded[:, : self._block_bytes] = self._own.read_blocks(blocks, table)
        return self._group.gather(padded)

    def write_blocks(self, blocks: Sequence[int], data: Bytes, table: int = 0) -> None:
        """Before the next command, since another thread may call this while the ranks are in a step."""
        self._unwritten.append((list(blocks), self._heads.split(data, table), table))

    def _write(self, blocks: Sequence[int], parts: Sequence[Bytes], table: int) -> None:
        own = np.empty((len(blocks), self._heads.widest), np.uint8)
        self._group.scatter(parts, own)
        self._own.write_blocks(blocks, own[:, : self._block_bytes], table)

    def prepare_blocks(self, unused: int) -> bool:
        return False

    def rest(self) -> None:
        if self._unwritten or time.monotonic() > self._rested + _ROLL_CALL_SECONDS:
            with _together():
                self._announce("rest")
                self._rest()
            self._rested = time.monotonic()

    def _rest(self) -> None:
        self._own.rest()
        self._group.everyones(np.zeros(1, np.uint8))  # so that a lost rank shows before a request meets it

    def contended(self) -> bool:
        return self._own.contended()


def _chunk(*fields: object) -> Chunk:
    chunk = Chunk._make(fields)
    return chunk._replace(
        windows=[*map(Blocks._make, chunk.windows)], saves=[*map(Blocks._make, chunk.saves)]
    )
