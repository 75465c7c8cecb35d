"""The runner of a tensor-parallel worker: rank 0 broadcasts each call, and all ranks then make it together.

A step that raises on any rank raises on rank 0, where the engine finds the request that is to blame. A failed
collective ends the worker instead, and its streams fail over.
"""

import logging
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import msgpack
import numpy as np

from baton_engine.ranks.group import Group, OtherRankRaised, RankLost
from baton_engine.ranks.heads import Heads
from baton_kernels import sharding
from baton_kernels.backend import Runner
from baton_kernels.cache import Bytes, CacheShape
from baton_kernels.step import Blocks, Chunk, Draw, StepResult
from baton_kernels.weights import Floats

logger = logging.getLogger(__name__)

_IDLE_CHECK_SECONDS = 0.5  # how often an idle worker checks that all its ranks are alive


@contextmanager
def _exit_on_error() -> Iterator[None]:
    """End the process on any exception, since ranks that are out of step cannot get back in."""
    try:
        yield
    except Exception as error:
        logger.error(
            "Lost a rank, so this one exits too: %.300s",
            error,
            exc_info=not isinstance(error, RuntimeError | RankLost),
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
        self._queued_writes: deque[tuple[Sequence[int], list[Bytes], int]] = deque()
        self._idle_check_time = 0.0  # of the last one, or zero after a step

    def follow(self) -> NoReturn:
        """Carry out rank 0's commands until the worker ends. Every other rank calls this."""
        with _exit_on_error():
            while True:
                match msgpack.unpackb(self._group.broadcast()):
                    case "run", chunks:
                        result = self._run([_chunk(*fields) for fields in chunks], [])
                        if isinstance(result, Exception) and not isinstance(result, OtherRankRaised):
                            logger.warning("A step raised %.200r on rank %d", result, self._group.rank)
                    case "read", blocks, table:
                        self._read(blocks, table)
                    case "write", blocks, table:
                        self._write(blocks, [], table)
                    case ("rest",):
                        self._rest()

    def _announce(self, command: bytes) -> None:
        """Broadcast a command, after the block writes that are waiting for one."""
        while self._queued_writes:
            blocks, parts, table = self._queued_writes.popleft()
            self._group.broadcast(msgpack.packb(("write", blocks, table)))
            self._write(blocks, parts, table)
        self._group.broadcast(command)

    def run(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> StepResult:
        command = msgpack.packb(("run", chunks))  # if this raises, the other ranks have heard nothing yet
        with _exit_on_error():
            self._idle_check_time = 0.0
            self._announce(command)
            result = self._run(chunks, draws)
        if isinstance(result, Exception):
            raise result
        return result

    def _run(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> StepResult | Exception:
        """Take this rank's part in a step. An exception that leaves the ranks in step is returned."""
        self._group.begin_step(len(chunks))
        try:
            picks, broken = self._own.run(chunks, draws)
            return StepResult(picks, self._group.end_step(broken))
        except RankLost:
            raise
        except OtherRankRaised as error:
            return error
        except Exception as error:
            self._group.end_step([False] * len(chunks), raised=True)
            return error

    def logits(self, rows: int) -> Floats:
        return self._own.logits(rows)

    def read_blocks(self, blocks: Sequence[int], table: int = 0) -> Bytes:
        with _exit_on_error():
            self._announce(msgpack.packb(("read", list(blocks), table)))
            return self._heads.join(self._read(blocks, table), table)

    def _read(self, blocks: Sequence[int], table: int) -> list[Bytes]:
        padded = np.zeros((len(blocks), self._heads.widest), np.uint8)
        padded[:, : self._block_bytes] = self._own.read_blocks(blocks, table)
        return self._group.gather(padded)

    def write_blocks(self, blocks: Sequence[int], data: Bytes, table: int = 0) -> None:
        """Queue the write for the next command, since another thread may call this during a step."""
        self._queued_writes.append((list(blocks), self._heads.split(data, table), table))

    def _write(self, blocks: Sequence[int], parts: Sequence[Bytes], table: int) -> None:
        own = np.empty((len(blocks), self._heads.widest), np.uint8)
        self._group.scatter(parts, own)
        self._own.write_blocks(blocks, own[:, : self._block_bytes], table)

    def prepare_blocks(self, unused: int) -> bool:
        return False

    def rest(self) -> None:
        if self._queued_writes or time.monotonic() > self._idle_check_time + _IDLE_CHECK_SECONDS:
            with _exit_on_error():
                self._announce(msgpack.packb(("rest",)))
                self._rest()
            self._idle_check_time = time.monotonic()

    def _rest(self) -> None:
        self._own.rest()
        self._group.barrier()  # so that a lost rank shows before a request meets it

    def contended(self) -> bool:
        return self._own.contended()


def _chunk(*fields: object) -> Chunk:
    chunk = Chunk._make(fields)
    return chunk._replace(
        windows=[*map(Blocks._make, chunk.windows)], saves=[*map(Blocks._make, chunk.saves)]
    )
