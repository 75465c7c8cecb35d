"""One transfer, from the side that sends it."""

from baton_engine.engine import Engine
from baton_engine.intake import TransferPart, blocks_of, checksum
from baton_engine.sequence import Sequence
from baton_prefill.link import MESSAGE_BYTES, MESSAGE_TOKENS, Link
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
        # Decode is the judge, but there is no use in computing what it is sure to turn down.
        foreign = order.fingerprint != engine.fingerprint_digest
        self._end = order.start if foreign else len(order.tokens)
        self._parts = (
            list(engine.cache.parts(order.start, self._end)) if not foreign else []
        )  # yet to be sent
        self._prompt = engine.prompt([] if foreign else order.tokens, order.request, order.salt)

    def is_wasteful(self) -> bool:
        """Whether decode, which has the start of the prompt, would have far less to compute."""
        wanted = self._end - self.order.start
        if not 0 < _WASTEFUL * wanted < self._end:
            return False
        return self._engine.scheduler.uncached(Sequence(self._prompt, self.order.regime)) > _WASTEFUL * wanted

    @property
    def done(self) -> bool:
        return self._offered and not self._parts

    def advance(self) -> None:
        """Send what is ready, as far as the link has room."""
        order = self.order
        if self.link.blocked_seconds > _PATIENCE_SECONDS:
            # Make way for others. What was computed stays in the prefix cache for when the peer reads again.
            self.release()
            return
        if self.sequence is None and self._parts:
            self.sequence = self._engine.add_prefix(self._prompt, order.regime)
        if not self._offered:
            tokens = "" if self.sequence is None else self.sequence.hash_through(self._end)
            position = Position(order.transfer, order.start, len(order.tokens), tokens)
            metadata = BlockMetadata(PROTOCOL, self._engine.fingerprint, order.regime, position, "")
            self._offered = self.link.send(Offer(metadata, host_id()))
        while (
            self._offered
            and self._parts
            and self.sequence
            and self.link.writable()
            and self._send(self.sequence)
        ):
            pass

    def _send(self, sequence: Sequence) -> bool:
        cache, (table, entries) = self._engine.cache, self._parts[0]
        if table and sequence.computed < self._end:
            return False
        ready = range(entries.start, sequence.computed // sequence.block_size)
        most = max(MESSAGE_BYTES // cache.entry_bytes(table), -(-MESSAGE_TOKENS // sequence.block_size))
        if not (part := TransferPart(table, ready[:most])).entries:
            return False
        payload = cache.runner.read_blocks(blocks_of(sequence, part), table).reshape(-1).data
        if not self.link.send(
            Blocks(cache.describe(self.order.transfer, sequence, part, checksum(payload))), payload
        ):
            return False
        self._engine.counters.update(
            sent_tokens=0 if table else len(part.entries) * sequence.block_size, sent_bytes=len(payload)
        )
        self._parts[:1] = [TransferPart(table, rest)] if (rest := entries[len(part.entries) :]) else []
        return True

    def release(self) -> None:
        if self.sequence is not None:
            self._engine.remove(self.sequence)
            self.sequence = None
