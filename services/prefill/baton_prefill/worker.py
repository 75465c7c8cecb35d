"""The prefill worker's dealings with gateways and decode workers."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import zmq

from baton_engine.engine import Engine, Outcome
from baton_engine.sequence import Sequence
from baton_engine.steps import Steps
from baton_prefill.link import Link
from baton_prefill.shipment import Shipment
from baton_wire.codec import Message
from baton_wire.endpoint import Endpoint
from baton_wire.identity import Identity
from baton_wire.messages import Abandon, Cancel, Entered, Heartbeat, Phase, Prefill, Reset, Warm
from baton_wire.settings import TransportSettings
from baton_wire.sockets import Address

logger = logging.getLogger(__name__)

_IDLE_LINK_SECONDS = 60
_DOWN_LINK_SECONDS = 3600  # gateways avoid it while it is known, but its peer may be gone for good
_RETRY_SECONDS = 0.001  # for a link that has no room


def run(folder: Path, listen: Address, load: Callable[[], Engine], transport: TransportSettings) -> None:
    endpoint = Endpoint(listen, transport, Identity.read(folder))
    worker = PrefillWorker(load(), endpoint, transport)
    endpoint.serve(worker)
    worker.close()


@dataclass(frozen=True)
class _Warming:
    gateway: bytes
    sequence: Sequence


class PrefillWorker:
    def __init__(self, engine: Engine, endpoint: Endpoint, transport: TransportSettings) -> None:
        self._engine = engine
        self._endpoint = endpoint
        self._transport = transport
        self._steps = Steps(engine, self._discard_failed, endpoint.computing)
        self._links: dict[str, Link] = {}
        self._shipments: dict[str, Shipment] = {}  # by transfer
        self._warmings: dict[str, _Warming] = {}  # by attempt

    @property
    def busy(self) -> bool:
        return bool(self._shipments)

    def heartbeat(self, session: str, draining: bool) -> Heartbeat:
        down = tuple(address for address, link in self._links.items() if link.down)
        return dataclasses.replace(self._engine.heartbeat("prefill", session, draining), unreachable=down)

    def receive(self, peer: bytes, message: Message, payload: memoryview) -> None:
        match message:
            case Prefill() if message.transfer not in self._shipments:
                self._start(message, peer)
            case Warm() if message.attempt not in self._warmings:
                if self._engine.scheduler.pool.caching and self._computable(message):
                    prompt = self._engine.prompt(message.tokens, message.request, message.salt)
                    sequence = self._engine.add_prefix(prompt, message.regime, background=True)
                    self._warmings[message.attempt] = _Warming(peer, sequence)
            case Abandon():
                self._drop(lambda shipment: shipment.order.transfer == message.transfer)
            case Cancel():
                self._drop(lambda shipment: shipment.order.attempt == message.attempt)
                self._stop_warming(message.attempt)
            case Reset():
                self._engine.reset_prefix_cache()

    def _computable(self, order: Prefill | Warm) -> bool:
        spec = self._engine.spec
        return (
            self._engine.knows(order.tokens)
            and 0 < len(order.tokens) <= spec.context_limit
            and len(order.tokens) % spec.cache.block_size == 0
            and order.regime in spec.rope.rotations
        )

    def _start(self, order: Prefill, gateway: bytes) -> None:
        starts = range(0, len(order.tokens), self._engine.spec.cache.block_size)
        foreign = order.fingerprint != self._engine.fingerprint_digest
        link = (
            self._link(order.address)
            if foreign or (self._computable(order) and order.start in starts)
            else None
        )
        if link is None:
            limit = self._engine.spec.context_limit
            self._give_up(order, gateway, "refused", f"the context limit here is {limit:,}")
            return
        shipment = Shipment(order, gateway, link, self._engine)
        if shipment.is_wasteful():
            logger.info("%s: leaving it to decode, which has %d of its tokens", order.request, order.start)
            self._endpoint.send(gateway, Abandon(order.attempt, order.transfer))
            return
        if (warming := self._warmings.get(order.attempt)) and warming.sequence.regime == order.regime:
            self._stop_warming(order.attempt)
        logger.info("%s: prefilling tokens %d to %d", order.request, order.start, len(order.tokens))
        self._shipments[order.transfer] = shipment
        self._ship([shipment])

    def _link(self, address: str) -> Link | None:
        if address not in self._links:
            try:
                self._links[address] = Link(self._endpoint.context, Address.parse(address), self._transport)
            except (ValueError, zmq.ZMQError):
                return None
        self._links[address].last_used = time.monotonic()
        return self._links[address]

    def _give_up(self, order: Prefill, gateway: bytes, reason: str, detail: str) -> None:
        logger.warning(
            "%s: giving up on %d tokens (%s): %s", order.request, len(order.tokens), reason, detail
        )
        self._endpoint.send(gateway, Abandon(order.attempt, order.transfer, reason))

    def _drop(self, chosen: Callable[[Shipment], bool]) -> None:
        for shipment in [shipment for shipment in self._shipments.values() if chosen(shipment)]:
            shipment.release()
            del self._shipments[shipment.order.transfer]

    def _stop_warming(self, attempt: str) -> None:
        if warming := self._warmings.pop(attempt, None):
            self._engine.remove(warming.sequence)

    def forget(self, gateway: bytes) -> None:
        self._drop(lambda shipment: shipment.gateway == gateway)
        for attempt in [attempt for attempt, warming in self._warmings.items() if warming.gateway == gateway]:
            self._stop_warming(attempt)

    def beat(self) -> None:
        now = time.monotonic()
        for address, link in list(self._links.items()):
            transfers = [transfer for transfer, shipment in self._shipments.items() if shipment.link is link]
            if transfers:
                link.last_used = now
            was_down = link.down
            if now - link.last_used > (_DOWN_LINK_SECONDS if link.down else _IDLE_LINK_SECONDS):
                self._links.pop(address).close(linger_ms=0 if link.down else 1000 * _IDLE_LINK_SECONDS)
            elif not link.beat(transfers):
                for shipment in map(self._shipments.pop, transfers):
                    shipment.release()
                    self._give_up(shipment.order, shipment.gateway, "stalled", "decode does not answer")
            if link.down and not was_down:
                logger.warning("The decode worker at %s does not answer; connecting anew", address)
            elif was_down and not link.down:
                logger.info("The decode worker at %s answers again", address)

    def work(self) -> float:
        self._engine.admit()
        plan = self._engine.scheduler.plan()
        planned = {work.sequence for work in plan}
        for shipment in self._shipments.values():
            if shipment.sequence in planned:
                self._announce(shipment, "prefill")
        stepped = self._steps.take(plan)
        self._ship(list(self._shipments.values()))
        for attempt, warming in list(self._warmings.items()):
            if warming.sequence.computed == warming.sequence.goal:
                self._stop_warming(attempt)
        if stepped or self._engine.rest():
            return 0
        return _RETRY_SECONDS if self._shipments or self._warmings else math.inf

    def _discard_failed(self, outcome: Outcome) -> None:
        broken = {failure.sequence: failure for failure in outcome.failures}
        for transfer, shipment in list(self._shipments.items()):
            if shipment.sequence and (failure := broken.get(shipment.sequence)):
                self._give_up(shipment.order, shipment.gateway, failure.code, failure.reason)
                del self._shipments[transfer]
        self._warmings = {key: value for key, value in self._warmings.items() if value.sequence not in broken}

    def _announce(self, shipment: Shipment, phase: Phase) -> None:
        if shipment.phase != phase:
            shipment.phase = phase
            self._endpoint.send(shipment.gateway, Entered(shipment.order.attempt, phase))

    def _ship(self, shipments: list[Shipment]) -> None:
        for shipment in shipments:
            if shipment.sequence and shipment.sequence.computed == shipment.sequence.goal:
                self._announce(shipment, "transfer")
            shipment.advance()
            if shipment.done:
                self._shipments.pop(shipment.order.transfer).release()

    def close(self) -> None:
        for link in self._links.values():
            link.close(linger_ms=1000)
        self._engine.close()
