"""One transfer, from the side that judges it."""

import time
import uuid

import numpy as np

from baton_engine.engine import Engine
from baton_engine.sequence import Sequence
from baton_wire import codec
from baton_wire.metadata import PROTOCOL, BlockMetadata, Mismatch, Position
from baton_wire.verdict import Accept, MismatchPolicy, Recompute, Verdict, judge


class Transfer:
    """Fills the blocks that a sequence has reserved, from where it is computed up to `end`."""

    def __init__(self, sequence: Sequence, end: int, engine: Engine, policy: MismatchPolicy) -> None:
        self.id = uuid.uuid4().hex
        self.start, self.end = sequence.computed, end
        self.asked = time.monotonic()
        self.held_up = self.asked  # when blocks last came that its offer may be queued behind
        self.sender: bytes | None = None
        self._sequence = sequence
        self._engine = engine
        self._policy = policy

    @property
    def complete(self) -> bool:
        return self._sequence.computed == self.end

    def _expected(self, end: int, checksum: str) -> BlockMetadata:
        sequence = self._sequence
        position = Position(self.id, sequence.computed, end, sequence.hash_through(end))
        return BlockMetadata(PROTOCOL, self._engine.fingerprint, sequence.regime, position, checksum)

    def consider(self, offered: BlockMetadata) -> Verdict:
        return judge(offered, self._expected(self.end, ""), self._policy)

    def take(self, offered: BlockMetadata, payload: memoryview) -> Verdict:
        """Write the blocks to the pool if, and only if, they are accepted."""
        sequence, shape = self._sequence, self._engine.spec.cache
        # The sender chooses where a message ends, among the ends that make sense.
        ends = range(sequence.computed + shape.block_size, self.end + 1, shape.block_size)
        end = offered.position.end if offered.position.end in ends else self.end
        verdict = judge(offered, self._expected(end, codec.checksum(payload)), self._policy)
        if not isinstance(verdict, Accept):
            return verdict

        blocks = sequence.blocks[sequence.computed // shape.block_size : end // shape.block_size]
        data = np.frombuffer(payload, np.uint8)
        if len(data) != len(blocks) * shape.block_bytes:
            return Recompute(Mismatch("payload.bytes", str(len(data)), str(len(blocks) * shape.block_bytes)))
        scales = shape.scales(data)
        if not (sound := np.isfinite(scales) & (scales > 0)).all():
            return Recompute(Mismatch("scales", str(scales[~sound][0]), "finite and above zero"))
        self._engine.runner.write_blocks(blocks, data.reshape(len(blocks), -1))
        self._engine.counters["received_tokens"] += end - sequence.computed
        self._engine.scheduler.advance(sequence, end)
        return verdict
