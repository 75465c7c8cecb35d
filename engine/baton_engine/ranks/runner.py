"""The runner of a tensor-parallel worker: rank 0 broadcasts each call, and all ranks then make it together.

A step that raises on any rank raises on rank 0, where the engine finds the request that is to blame. A failed
collective ends the worker instead, and its streams fail over.
"""

import logging
import os
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn, TypeVar

import msgpack
import numpy as np

from baton_engine.adapters.adapter import flatten, unflatten
from baton_engine.ranks.group import OtherRankRaised, RankGroup, RankLost
from baton_engine.ranks.kv_shards import KVShards
from baton_kernels import sharding
from baton_kernels.backend import AdapterPart, Launch, Runner, run_at_once
from baton_kernels.cache import Bytes, CacheShape
from baton_kernels.step import (
    ROPE_AXES,
    BlocksAt,
    Chunk,
    ChunkBlocks,
    ImageRows,
    SamplingRow,
    StepInputs,
    StepResult,
)
from baton_kernels.weights import Floats

logger = logging.getLogger(__name__)

T = TypeVar("T")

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


class _GroupLaunch:
    """Rank 0's launch of a step. Only rank 0 samples, but every rank has a say in the result."""

    def __init__(self, own: Launch, result: Callable[[], StepResult]) -> None:
        self.own = own
        self.sample = own.sample
        self.result = result


class GroupRunner:
    def __init__(self, own: Runner, group: RankGroup, whole: CacheShape) -> None:
        self.device, self.arithmetic, self.layout = own.device, own.arithmetic, own.layout
        self.balanced_rows, self.is_asynchronous = own.balanced_rows, own.is_asynchronous
        self._own = own
        self._group = group
        self._kv_shards = KVShards(whole, group.size)
        self._block_bytes = sharding.cache_shape(whole, group.rank, group.size).block_bytes
        self._queued_writes: deque[tuple[Sequence[int], list[Bytes], int]] = deque()
        self._launches: dict[int, tuple[Launch, int]] = {}  # the latest two, and their numbers of chunks
        self._num_launches = 0
        self._idle_check_time = 0.0  # of the last one, or zero after a step

    def follow(self) -> NoReturn:
        """Carry out rank 0's commands until the worker ends. Every other rank calls this."""
        with _exit_on_error():
            while True:
                outcome: object = None
                match msgpack.unpackb(self._group.broadcast()):
                    case "launch", packed:
                        outcome = self._launch(_unpack_inputs(*packed), None)
                    case "result", number:
                        outcome = self._result(number)
                    case "adapter", slot, packed:
                        outcome = self._load_adapter(slot, unflatten(packed))
                    case "read", blocks, table:
                        self._read(blocks, table)
                    case "write", blocks, table:
                        self._write(blocks, [], table)
                    case ("idle",):
                        self._on_idle()
                if isinstance(outcome, Exception) and not isinstance(outcome, OtherRankRaised):
                    logger.warning("A step raised %.200r on rank %d", outcome, self._group.rank)

    def _on_all_ranks(self, command: tuple[object, ...], own_part: Callable[[], T | Exception]) -> T:
        """Broadcast a command, after the block writes that wait for one, and do rank 0's part of it."""
        message = msgpack.packb(command, default=lambda array: array.tobytes())
        with _exit_on_error():
            while self._queued_writes:
                blocks, parts, table = self._queued_writes.popleft()
                self._group.broadcast(msgpack.packb(("write", blocks, table)))
                self._write(blocks, parts, table)
            self._group.broadcast(message)
            outcome = own_part()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def run(self, chunks: Sequence[Chunk], draws: Sequence[SamplingRow]) -> StepResult:
        return run_at_once(self, chunks, draws)

    def launch(self, inputs: StepInputs, earlier: _GroupLaunch | None = None) -> _GroupLaunch:
        self._idle_check_time = 0.0
        own = self._on_all_ranks(
            ("launch", _pack_inputs(inputs)),
            partial(self._launch, inputs, earlier and earlier.own),
        )
        number = self._num_launches
        return _GroupLaunch(
            own, partial(self._on_all_ranks, ("result", number), partial(self._result, number))
        )

    def _launch(self, inputs: StepInputs, earlier: Launch | None) -> Launch | Exception:
        def launch() -> Launch:
            own = self._own.launch(inputs, earlier)
            if self._group.rank:
                own.sample([], np.empty(0, np.int64))
            self._group.end_step([])
            self._launches[self._num_launches] = own, len(inputs.lengths)
            return own

        self._num_launches += 1
        self._launches.pop(self._num_launches - 2, None)
        return self._in_step(launch, 0)

    def _result(self, number: int) -> StepResult | Exception:
        def result() -> StepResult:
            own = launch.result()
            return own._replace(broken=self._group.end_step(own.broken))

        launch, num_chunks = self._launches[number]
        return self._in_step(result, num_chunks)

    def _in_step(self, stage: Callable[[], T], num_chunks: int) -> T | Exception:
        """Run a stage that ends with `end_step`. An exception that leaves the ranks in step is returned."""
        self._group.begin_step(num_chunks)
        try:
            return stage()
        except RankLost:
            raise
        except OtherRankRaised as error:
            return error
        except Exception as error:
            self._group.end_step([False] * num_chunks, raised=True)
            return error

    def logits(self, rows: int) -> Floats:
        return self._own.logits(rows)

    def load_adapter(self, slot: int, matrices: Mapping[int, AdapterPart]) -> None:
        self._on_all_ranks(("adapter", slot, flatten(matrices)), partial(self._load_adapter, slot, matrices))

    def _load_adapter(self, slot: int, matrices: Mapping[int, AdapterPart]) -> Exception | None:
        def load() -> None:
            self._own.load_adapter(slot, matrices)
            self._group.end_step([])

        return self._in_step(load, 0)

    def read_blocks(self, blocks: Sequence[int], table: int = 0) -> Bytes:
        parts = self._on_all_ranks(("read", list(blocks), table), partial(self._read, blocks, table))
        return self._kv_shards.join(parts, table)

    def _read(self, blocks: Sequence[int], table: int) -> list[Bytes]:
        padded = np.zeros((len(blocks), self._kv_shards.max_bytes), np.uint8)
        padded[:, : self._block_bytes] = self._own.read_blocks(blocks, table)
        return self._group.gather(padded)

    def stage_blocks(self, data: Bytes, table: int = 0) -> Callable[[Sequence[int]], None]:
        """The write is queued for the next command, since another thread may ask for it during a step."""
        return lambda blocks: self._queued_writes.append(
            (list(blocks), self._kv_shards.split(data, table), table)
        )

    def _write(self, blocks: Sequence[int], parts: Sequence[Bytes], table: int) -> None:
        own = np.empty((len(blocks), self._kv_shards.max_bytes), np.uint8)
        self._group.scatter(parts, own)
        self._own.stage_blocks(own[:, : self._block_bytes], table)(blocks)

    def prepare_blocks(self, unused: int) -> bool:
        return False

    def on_idle(self) -> None:
        if self._queued_writes or time.monotonic() > self._idle_check_time + _IDLE_CHECK_SECONDS:
            self._on_all_ranks(("idle",), self._on_idle)
            self._idle_check_time = time.monotonic()

    def _on_idle(self) -> None:
        self._own.on_idle()
        self._group.barrier()  # so that a lost rank shows before a request meets it

    def is_contended(self) -> bool:
        return self._own.is_contended()


def _pack_inputs(inputs: StepInputs) -> tuple[object, ...]:
    return (
        (inputs.tokens, inputs.lengths, inputs.positions, inputs.rotations, inputs.outputs),
        [(own.full, own.windows, own.state, own.saves) for own in inputs.blocks],
        (inputs.adapters, inputs.rope_shifts),
        [(chunk, [(at, len(rows), rows) for at, rows in runs]) for chunk, runs in inputs.images.items()],
        list(inputs.rope_positions.items()),
    )


def _unpack_inputs(
    columns: list[bytes], blocks: list[Any], optional: list[bytes | None], images: list[Any], axes: list[Any]
) -> StepInputs:
    def image_rows(at: int, count: int, rows: bytes) -> ImageRows:
        return ImageRows(at, np.frombuffer(rows, np.float32).reshape(count, -1))

    def unpacked(lists: list[Any]) -> list[BlocksAt]:
        return [BlocksAt(at, array("i", ids)) for at, ids in lists]

    tokens, lengths, positions, rotations, outputs = (np.frombuffer(column, np.int64) for column in columns)
    chunk_blocks = [
        ChunkBlocks(array("i", full), unpacked(windows), array("i", state), unpacked(saves))
        for full, windows, state, saves in blocks
    ]
    slots, shifts = (None if column is None else np.frombuffer(column, np.int64) for column in optional)
    return StepInputs(
        tokens, lengths, positions, rotations, outputs, chunk_blocks,
        adapters=slots,
        rope_shifts=shifts,
        images={chunk: [image_rows(*run) for run in runs] for chunk, runs in images},
        rope_positions={chunk: np.frombuffer(own, np.int64).reshape(ROPE_AXES, -1) for chunk, own in axes},
    )  # fmt: skip
