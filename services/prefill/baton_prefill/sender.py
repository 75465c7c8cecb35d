"""One KV transfer, from the side that computes and sends it."""

from baton_engine.adapters.adapter import Adapter
from baton_engine.engine import Engine
from baton_engine.kv.transfer import TransferPart, checksum
from baton_engine.sequence import Sequence
from baton_engine.tokens import Prompt
from baton_prefill.link import MESSAGE_BYTES, MESSAGE_TOKENS, DecodeLink
from baton_wire.cache_key import CacheKey
from baton_wire.messages import Blocks, Offer, Phase, Prefill
from baton_wire.metadata import PROTOCOL, BlockMetadata, Position
from baton_worker.worker import host_id

_BLOCKED_LINK_SECONDS = 0.5  # after which the transfer's blocks are left to others
_MAX_COMPUTED_PER_SENT_TOKEN = 4


class KVSender:
    def __init__(
        self, order: Prefill, gateway: bytes, link: DecodeLink, engine: Engine, adapter: Adapter | None
    ) -> None:
        self.order = order
        self.gateway = gateway
        self.link = link
        self.sequence: Sequence | None = None
        self.phase: Phase = "queue"  # as its gateway last heard
        self._engine = engine
        self._has_offered = False
        self._prompt = Prompt([], order.request, CacheKey(order.salt), scheduling=order.scheduling)
        self._unsent: list[TransferPart] = []
        # Decode is the judge, but KV that it is sure to turn down is only offered, and not computed.
        if order.fingerprint == engine.fingerprint_digest:
            self._prompt = Prompt(
                order.tokens, order.request, CacheKey(order.salt), 0, order.scheduling, adapter, order.images
            )
            self._unsent += engine.kv_cache.parts(order.start, len(order.tokens))

    @property
    def is_done(self) -> bool:
        return self._has_offered and not self._unsent

    @property
    def is_computed(self) -> bool:
        return self.sequence is not None and self.sequence.num_computed_tokens == len(self.order.tokens)

    def is_wasteful(self) -> bool:
        """Whether decode, which has the start of the prompt, would compute far less than this worker."""
        length = len(self._prompt.tokens)
        max_computed = _MAX_COMPUTED_PER_SENT_TOKEN * (length - self.order.start)
        if not 0 < max_computed < length:
            return False
        return length - self._engine.num_cached_tokens(self._prompt, self.order.regime) > max_computed

    def advance(self) -> None:
        """Send what is ready, as far as the link has room."""
        order = self.order
        if self.link.blocked_seconds > _BLOCKED_LINK_SECONDS:
            self.release()  # what was computed stays in the prefix cache for when the peer reads again
            return
        if self.sequence is None and self._unsent:
            self.sequence = self._engine.add_prefill(self._prompt, order.regime)
        if not self._has_offered:
            prefix_hash = self.sequence.tokens.prefix_hash(len(order.tokens)) if self.sequence else ""
            position = Position(order.transfer, order.start, len(order.tokens), prefix_hash)
            adapter = self._prompt.cache_key.adapter
            images = self._prompt.image_digests(order.start, len(order.tokens))
            metadata = BlockMetadata(
                PROTOCOL, self._engine.fingerprint, order.regime, position, "", adapter, images
            )
            self._has_offered = self.link.send(Offer(metadata, host_id()))
        while self._has_offered and self._unsent and self.link.writable() and self._send_blocks():
            pass

    def _send_blocks(self) -> bool:
        """Send one message of blocks. Return False if none is ready, or the link is full."""
        cache, sequence, (table, entries) = self._engine.kv_cache, self.sequence, self._unsent[0]
        # Table 0, full attention, goes out as it fills. Windows and state are final only at the end.
        if sequence is None or (table > 0 and not self.is_computed):
            return False
        ready = range(entries.start, sequence.num_computed_tokens // sequence.block_size)
        max_entries = max(
            MESSAGE_BYTES // cache.entry_bytes(table), -(-MESSAGE_TOKENS // sequence.block_size)
        )
        if not (part := TransferPart(table, ready[:max_entries])).entries:
            return False
        payload = cache.read(sequence, part)
        metadata = cache.describe(self.order.transfer, sequence.tokens, part, checksum(payload))
        if not self.link.send(Blocks(metadata), payload):
            return False
        num_tokens = 0 if table else len(part.entries) * sequence.block_size
        self._engine.counters.update(sent_tokens=num_tokens, sent_bytes=len(payload))
        self._unsent[:1] = self._unsent[0].after(part)
        return True

    def release(self) -> None:
        if self.sequence is not None:
            self._engine.remove(self.sequence)
            self.sequence = None
