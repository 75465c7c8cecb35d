"""A worker's socket and main loop.

The main thread serves the socket between steps. During a step it lets go of a lock, and a second thread
serves the socket in its place. So a long step delays no heartbeat, and a short one pays for no hand-over.
"""

import contextlib
import dataclasses
import gc
import logging
import os
import signal
import socket
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import zmq

from baton_config.settings import TransportSettings
from baton_wire import codec, sockets
from baton_wire.codec import Message
from baton_wire.identity import Identity
from baton_wire.messages import (
    HEARTBEAT_SECONDS,
    SILENCE_SECONDS,
    Blocks,
    Heartbeat,
    Offer,
    Pending,
    Ping,
    Receipt,
    Reset,
    Served,
)
from baton_worker.watchdog import Watchdog

logger = logging.getLogger(__name__)

_IO_THREADS = max(1, min(4, (os.cpu_count() or 1) // 4))  # each connection is served by one
_STAND_IN_SECONDS = 0.05
_HUNG_CHECKS = round(2.5 / _STAND_IN_SECONDS)  # with the silence that follows, under 10 s
_YOUNG_OBJECTS = 50_000  # more than a step makes, so that those die before any collection sees them
_READING_SECONDS = 0.05  # between two steps, so that a flood stops neither them nor the heartbeats


class WorkerHost(Protocol):
    """What a decode worker needs from whatever runs it: an `Endpoint`, or `baton.LLM` with no socket."""

    def send(self, gateway: bytes, message: Message) -> None: ...

    def wake(self, *_: object) -> None: ...

    def computing(self) -> contextlib.AbstractContextManager[None]: ...


class Worker(Protocol):
    @property
    def busy(self) -> bool: ...

    def receive(self, peer: bytes, message: Message, payload: memoryview) -> None: ...

    def forget(self, gateway: bytes) -> None:
        """Drop all that this gateway asked for."""

    def beat(self) -> None:
        """Called once every heartbeat."""

    def heartbeat(self, session: str, draining: bool) -> Heartbeat: ...

    def work(self) -> float:
        """Take a step if there is one. Returns how many seconds may pass before the next call."""


@dataclass
class _Gateway:
    session: str
    heard: float
    reachable: bool = True
    has_asked: bool = False  # a health check only pings
    numbering: codec.Numbering = field(default_factory=codec.Numbering)
    gaps: int = 0
    resets: int = 0


class Endpoint:
    def __init__(self, address: sockets.Address, transport: TransportSettings, identity: Identity) -> None:
        self.context: zmq.Context[zmq.Socket[bytes]] = zmq.Context(_IO_THREADS)
        self.counters: Counter[str] = Counter()
        self._address = address
        self._identity = identity
        self._boot = uuid.uuid4().hex
        self._socket = sockets.listen(self.context, address, transport)
        self._gateways: dict[bytes, _Gateway] = {}
        self._served = Served()
        self._lock = threading.Lock()
        self._next_beat = 0.0
        self._draining = False
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)

    def wake(self, *_: object) -> None:
        """From any thread: end the wait for a message, since there is other work."""
        with contextlib.suppress(BlockingIOError):
            self._waker.send(b"!")

    def send(self, gateway: bytes, message: Message) -> None:
        """A gateway that misses one message is dropped whole, so that it never sees a stream with a hole."""
        known = self._gateways.get(gateway)
        if known is None or not known.reachable:
            return
        try:
            self._socket.send_multipart([gateway, *known.numbering.seal(message)], zmq.NOBLOCK)
        except zmq.ZMQError:
            known.reachable = False

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()

    def serve(self, worker: Worker) -> None:
        """Returns after SIGTERM, once the work in hand is done."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_draining", True))
        self._lock.acquire()  # never released here, so the stand-in cannot touch a closed socket
        threading.Thread(target=self._stand_in, args=[worker, Watchdog(_HUNG_CHECKS)], daemon=True).start()
        gc.freeze()  # or a full collection would walk all that was imported, and pause every stream
        gc.set_threshold(_YOUNG_OBJECTS)
        logger.info("Ready on %s", self._address)
        drained_beats, poller = 0, zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._woken.fileno(), zmq.POLLIN)
        # Two beats give gateways time to hear of the drain, and what they sent meanwhile time to arrive.
        while drained_beats < 2:
            beaten = self._service(worker)
            drained_beats = drained_beats + beaten if self._draining and not worker.busy else 0
            pause = min(worker.work(), self._next_beat - time.monotonic())
            if pause > 0 and self._woken.fileno() in dict(poller.poll(1 + int(pause * 1000))):
                self._woken.recv(4096)
        self._socket.close(linger=1000)
        logger.info("Drained")

    def _stand_in(self, worker: Worker, pulse: Watchdog) -> None:
        """Falls silent while the step hangs, so that everyone treats the worker as frozen."""
        hung = False
        try:
            while True:
                time.sleep(_STAND_IN_SECONDS)
                with self._lock:
                    was_hung, hung = hung, not pulse.is_making_progress()
                    if not hung:
                        self._service(worker)
                    elif not was_hung:
                        logger.warning("A step has stopped using the processor; silent until it moves again")
        except Exception:
            # Carrying on would leave a worker that looks frozen in every long step.
            logger.exception("Failed while serving the socket")
            os._exit(1)

    def _service(self, worker: Worker) -> bool:
        deadline = time.monotonic() + _READING_SECONDS
        while sockets.is_ready(self._socket, zmq.POLLIN) and time.monotonic() < deadline:
            sender, *frames = self._socket.recv_multipart(copy=False)
            self._dispatch(worker, sender.bytes, [frame.buffer for frame in frames])
        now = time.monotonic()
        if now < self._next_beat:
            return False
        self._next_beat = now + HEARTBEAT_SECONDS
        worker.beat()
        for peer, gateway in list(self._gateways.items()):
            if gateway.reachable and now - gateway.heard < SILENCE_SECONDS:
                self._send_heartbeat(worker, peer)
            else:
                if gateway.has_asked:
                    logger.info("Lost a gateway; dropping its requests")
                del self._gateways[peer]
                worker.forget(peer)
        return True

    def _dispatch(self, worker: Worker, peer: bytes, frames: list[memoryview]) -> None:
        try:
            message = codec.decode(frames)
        except codec.MalformedMessage as error:
            self.counters["malformed_messages"] += 1
            if self.counters["malformed_messages"].bit_count() == 1:  # ever more rarely
                logger.warning("Dropped a malformed message: %.200r", str(error))
            return
        if isinstance(message, Offer | Blocks | Pending):  # from a prefill worker
            with contextlib.suppress(zmq.ZMQError):
                self._socket.send_multipart([peer, *codec.encode(Receipt())], zmq.NOBLOCK)
        else:
            self._hear_gateway(worker, peer, message, frames)
        worker.receive(peer, message, frames[2] if len(frames) == 3 else memoryview(b""))

    def _hear_gateway(self, worker: Worker, peer: bytes, message: Message, frames: list[memoryview]) -> None:
        if peer not in self._gateways:
            self._gateways[peer] = _Gateway(uuid.uuid4().hex, 0)
            self._send_heartbeat(worker, peer)
        gateway = self._gateways[peer]
        gateway.heard = time.monotonic()
        if gateway.numbering.follows_gap(frames):
            # It may have been a `Cancel`. The next heartbeat makes the gateway send what it still wants.
            gateway.gaps += 1
            worker.forget(peer)
        if isinstance(message, Ping):
            self._served = max(self._served, message.served)
        else:
            gateway.has_asked = True
            gateway.resets += isinstance(message, Reset)

    def _send_heartbeat(self, worker: Worker, peer: bytes) -> None:
        gateway = self._gateways[peer]
        heartbeat = dataclasses.replace(
            worker.heartbeat(gateway.session, self._draining),
            identity=self._identity,
            boot=self._boot,
            served=self._served,
            gaps=gateway.gaps,
            resets=gateway.resets,
        )
        heartbeat.counters.update(self.counters)
        self.send(peer, heartbeat)
