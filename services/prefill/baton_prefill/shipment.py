"""One transfer, from the side that sends it."""

from baton_engine.engine import Engine
from baton_engine.sequence import Sequence
from baton_prefill.link import MESSAGE_BYTES, Link
from baton_wire import codec
from baton_wire.host import host_id
from baton_wire.messages import Blocks, Offer, Phase, Prefill
from baton_wire.metadata import PROTOCOL, BlockMetadata, Position

_PATIENCE_SECONDS = 0.5
_WASTEFUL = 4  # times as many tokens computed as sent


class Shipment:
    def __init__(self, order: Prefill, gateway: bytes, link: Link, engine: Engine) -> None:
        self.order = order
        self.gateway = gateway
        self.link = link
        self.sequence: Sequence | None = None
        self.phase: Phase = "queue"  # as its gateway last heard
        self._engine = engine
        self._offered = False
        self._sent = order.start
        # Decode is the judge, but there is no use in computing what it is sure to turn down.
        foreign = order.fingerprint != engine.fingerprint_digest
        self._end = order.start if foreign else len(order.tokens)
        self._prompt = engine.prompt([] if foreign else order.tokens, order.request, order.salt)

    def is_wasteful(self) -> bool:
        """Whether decode, which has the start of the prompt, would have far less to compute."""
        wanted = self._end - self._sent
        if not 0 < _WASTEFUL * wanted < self._end:
            return False
        return self._engine.scheduler.uncached(Sequence(self._prompt, self.order.regime)) > _WASTEFUL * wanted

    @property
    def done(self) -> bool:
        return self._offered and self._sent == self._end

    def advance(self) -> None:
        """Send what is ready, as far as the link has room."""
        order = self.order
        if self.link.blocked_seconds > _PATIENCE_SECONDS:
            # Make way for others. What was computed stays in the prefix cache for when the peer reads again.
            self.release()
            return
        if self.sequence is None and self._sent < self._end:
            self.sequence = self._engine.add_prefix(self._prompt, order.regime)
        if not self._offered:
            tokens = "" if self.sequence is None else self.sequence.hash_through(self._end)
            self._offered = self.link.send(Offer(self._metadata(len(order.tokens), tokens, ""), host_id()))
        while (
            self._offered and self.sequence is not None and self.link.writable() and self._send(self.sequence)
        ):
            pass

    def _send(self, sequence: Sequence) -> bool:
        shape = self._engine.spec.cache
        first = self._sent // shape.block_size
        last = min(sequence.computed // shape.block_size, first + max(1, MESSAGE_BYTES // shape.block_bytes))
        if last <= first:
            return False
        end = last * shape.block_size
        payload = self._engine.runner.read_blocks(sequence.blocks[first:last]).reshape(-1).data
        metadata = self._metadata(end, sequence.hash_through(end), codec.checksum(payload))
        if not self.link.send(Blocks(metadata), payload):
            return False
        self._engine.counters["sent_tokens"] += end - self._sent
        self._sent = end
        return True

    def _metadata(self, end: int, tokens: str, checksum: str) -> BlockMetadata:
        position = Position(self.order.transfer, self._sent, end, tokens)
        return BlockMetadata(PROTOCOL, self._engine.fingerprint, self.order.regime, position, checksum)

    def release(self) -> None:
        if self.sequence is not None:
            self._engine.remove(self.sequence)
            self.sequence = None
