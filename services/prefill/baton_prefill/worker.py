"""The prefill worker: it computes the prompts that gateways order, and sends their KV to decode workers."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import zmq

from baton_config.settings import TransportSettings
from baton_engine.adapters.adapter import Adapter
from baton_engine.engine import Engine
from baton_engine.sequence import Sequence
from baton_engine.step import Failure
from baton_engine.tokens import Prompt
from baton_prefill.link import DecodeLink
from baton_prefill.sender import KVSender
from baton_wire.cache_key import CacheKey
from baton_wire.codec import Message
from baton_wire.images import ImageError
from baton_wire.messages import Abandon, Cancel, Entered, Phase, Prefill, Reset, Warm
from baton_wire.sockets import Address
from baton_worker.endpoint import Endpoint
from baton_worker.worker import BaseWorker

logger = logging.getLogger(__name__)

_IDLE_LINK_SECONDS = 60
_DOWN_LINK_SECONDS = 3600  # long, since gateways avoid the link only while it is reported as down
_RETRY_SECONDS = 0.001  # for a link that has no room


@dataclass(frozen=True)
class _Warming:
    """KV that is computed into the prefix cache in idle time, for an attempt that nears the rope boundary."""

    gateway: bytes
    sequence: Sequence


class PrefillWorker(BaseWorker):
    def __init__(self, engine: Engine, endpoint: Endpoint, transport: TransportSettings) -> None:
        super().__init__("prefill", engine)
        self._endpoint = endpoint
        self._transport = transport
        self._links: dict[str, DecodeLink] = {}  # by the decode worker's address
        self._senders: dict[str, KVSender] = {}  # by transfer
        self._warmings: dict[str, _Warming] = {}  # by attempt

    # What the main loop calls

    def has_requests(self) -> bool:
        return bool(self._senders)

    def unreachable_workers(self) -> tuple[str, ...]:
        return tuple(address for address, link in self._links.items() if link.is_down)

    def receive(
        self, peer: bytes, message: Message, payload: memoryview, adapter: Adapter | None = None
    ) -> None:
        match message:
            case Prefill() if message.transfer not in self._senders:
                self._start_transfer(message, peer, adapter)
            case Warm() if message.attempt not in self._warmings:
                is_own = message.fingerprint in ("", self.engine.fingerprint_digest)
                if is_own and self.engine.prefix_caching and not self._reason_to_refuse(message):
                    key = CacheKey(message.salt)
                    prompt = Prompt(
                        message.tokens, message.request, key, adapter=adapter, images=message.images
                    )
                    sequence = self.engine.add_prefill(prompt, message.regime, is_background=True)
                    self._warmings[message.attempt] = _Warming(peer, sequence)
            case Abandon():
                self._drop_senders(lambda sender: sender.order.transfer == message.transfer)
            case Cancel():
                self._drop_senders(lambda sender: sender.order.attempt == message.attempt)
                self._stop_warming(message.attempt)
            case Reset():
                self.engine.reset_prefix_cache()

    def drop_requests_of(self, gateway: bytes) -> None:
        self._drop_senders(lambda sender: sender.gateway == gateway)
        for attempt in [attempt for attempt, warming in self._warmings.items() if warming.gateway == gateway]:
            self._stop_warming(attempt)

    def check_timeouts(self) -> None:
        """Tell each decode worker which transfers are pending, and close the links that are idle."""
        now = time.monotonic()
        for address, link in list(self._links.items()):
            transfers = [transfer for transfer, sender in self._senders.items() if sender.link is link]
            if transfers:
                link.last_used = now
            was_down = link.is_down
            if now - link.last_used > (_DOWN_LINK_SECONDS if link.is_down else _IDLE_LINK_SECONDS):
                self._links.pop(address).close(linger_ms=0 if link.is_down else 1000 * _IDLE_LINK_SECONDS)
            elif not link.keep_alive(transfers):
                for sender in map(self._senders.pop, transfers):
                    sender.release()
                    self._give_up(sender.order, sender.gateway, "stalled", "decode does not answer")
            if link.is_down and not was_down:
                logger.warning("The decode worker at %s does not answer; connecting anew", address)
            elif was_down and not link.is_down:
                logger.info("The decode worker at %s answers again", address)

    def step(self) -> float:
        output = self.engine.step(self)
        for failure in output.failures:
            self._discard(failure)
        for sender in list(self._senders.values()):
            self._send_ready_blocks(sender)
        for attempt, warming in list(self._warmings.items()):
            if warming.sequence.num_computed_tokens == warming.sequence.num_tokens:
                self._stop_warming(attempt)
        is_waiting = self._senders or self._warmings
        return min(output.idle_seconds, _RETRY_SECONDS) if is_waiting else output.idle_seconds

    def close_sockets(self) -> None:
        for link in self._links.values():
            link.close(linger_ms=1000)

    # What the engine calls during a step

    def on_first_chunk(self, sequence: Sequence) -> None:
        for sender in self._senders.values():
            if sender.sequence is sequence:
                self._report_phase(sender, "prefill")

    # Transfers

    def _reason_to_refuse(self, order: Prefill | Warm) -> str | None:
        spec, length = self.engine.spec, len(order.tokens)
        start = order.start if isinstance(order, Prefill) else 0
        if length > spec.context_limit:
            return f"the context limit here is {spec.context_limit:,}"
        if length % spec.cache.block_size or start not in range(0, length, spec.cache.block_size):
            return f"they are no whole blocks of {spec.cache.block_size}"
        if not (self.engine.in_vocabulary(order.tokens) and order.regime in spec.rope.rotations):
            return "this model lacks one of them, or their rope regime"
        try:
            self.engine.check_images(order.tokens, order.images)
        except ImageError as error:
            return str(error)
        return None

    def _start_transfer(self, order: Prefill, gateway: bytes, adapter: Adapter | None) -> None:
        is_only_offered = order.fingerprint != self.engine.fingerprint_digest
        refusal = None if is_only_offered else self._reason_to_refuse(order)
        if refusal or (link := self._link_to(order.address)) is None:
            self._give_up(order, gateway, "refused", refusal or f"cannot connect to {order.address!r:.80}")
            return
        sender = KVSender(order, gateway, link, self.engine, adapter)
        if sender.is_wasteful():
            logger.info("%s: leaving it to decode, which has %d of its tokens", order.request, order.start)
            self._endpoint.send(gateway, Abandon(order.attempt, order.transfer))
            return
        if (warming := self._warmings.get(order.attempt)) and warming.sequence.tokens.regime == order.regime:
            self._stop_warming(order.attempt)
        logger.info("%s: prefilling tokens %d to %d", order.request, order.start, len(order.tokens))
        self._senders[order.transfer] = sender
        self._send_ready_blocks(sender)

    def _link_to(self, address: str) -> DecodeLink | None:
        if address not in self._links:
            try:
                link = DecodeLink(self._endpoint.context, Address.parse(address), self._transport)
            except (ValueError, zmq.ZMQError):
                return None
            self._links[address] = link
        self._links[address].last_used = time.monotonic()
        return self._links[address]

    def _send_ready_blocks(self, sender: KVSender) -> None:
        if sender.is_computed:
            self._report_phase(sender, "transfer")
        sender.advance()
        if sender.is_done:
            self._senders.pop(sender.order.transfer).release()

    def _report_phase(self, sender: KVSender, phase: Phase) -> None:
        if sender.phase != phase:
            sender.phase = phase
            self._endpoint.send(sender.gateway, Entered(sender.order.attempt, phase))

    def _give_up(self, order: Prefill, gateway: bytes, reason: str, detail: str) -> None:
        logger.warning(
            "%s: giving up on %d tokens (%s): %s", order.request, len(order.tokens), reason, detail
        )
        self._endpoint.send(gateway, Abandon(order.attempt, order.transfer, reason))

    def _discard(self, failure: Failure) -> None:
        """Forget the transfer or the warming of a sequence that has failed, and so has left the engine."""
        for transfer, sender in list(self._senders.items()):
            if sender.sequence is failure.sequence:
                self._give_up(sender.order, sender.gateway, failure.code, failure.reason)
                del self._senders[transfer]
        for attempt, warming in list(self._warmings.items()):
            if warming.sequence is failure.sequence:
                del self._warmings[attempt]

    def _drop_senders(self, is_dropped: Callable[[KVSender], bool]) -> None:
        for sender in list(filter(is_dropped, self._senders.values())):
            self._senders.pop(sender.order.transfer).release()

    def _stop_warming(self, attempt: str) -> None:
        if warming := self._warmings.pop(attempt, None):
            self.engine.remove(warming.sequence)
