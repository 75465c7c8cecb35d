"""A worker's listening socket, its sessions with the gateways that connect to it, and their heartbeats."""

import contextlib
import logging
import os
import socket
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field

import zmq

from baton_config.settings import TransportSettings
from baton_wire import codec, messages, sockets
from baton_wire.codec import Message
from baton_wire.identity import Identity
from baton_wire.metadata import PROTOCOL
from baton_worker.worker import Worker

logger = logging.getLogger(__name__)

_IO_THREADS = max(1, min(4, (os.cpu_count() or 1) // 4))  # ZeroMQ's; one of them serves each connection
_MAX_RECEIVE_SECONDS = 0.05  # at a time, so that a flood of messages stops neither steps nor heartbeats


@dataclass
class _Session:
    id: str
    last_heard: float = 0.0
    is_reachable: bool = True
    has_sent_work: bool = False  # a health check only pings
    numbering: codec.Numbering = field(default_factory=codec.Numbering)
    num_gaps: int = 0
    num_resets: int = 0


class Endpoint:
    """Binds at once, so that a port in use is found before the model loads. Only `wake` is thread-safe."""

    def __init__(self, address: sockets.Address, transport: TransportSettings, identity: Identity) -> None:
        self.address = address
        self.context: zmq.Context[zmq.Socket[bytes]] = zmq.Context(_IO_THREADS)
        self.is_draining = False
        self._identity = identity
        self._boot_id = uuid.uuid4().hex
        self._served = messages.Served()  # the latest that any gateway has sent
        self._counters: Counter[str] = Counter()
        self._next_heartbeat_time = 0.0
        self._socket = sockets.listen(self.context, address, transport)
        self._sessions: dict[bytes, _Session] = {}
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._wake_reader.fileno(), zmq.POLLIN)

    def wait(self, seconds: float) -> None:
        """Sleep until a message arrives, `wake` is called, heartbeats are due, or `seconds` have passed."""
        seconds = min(seconds, self._next_heartbeat_time - time.monotonic())
        if seconds > 0 and self._wake_reader.fileno() in dict(self._poller.poll(1 + int(seconds * 1000))):
            self._wake_reader.recv(4096)

    def wake(self, *_: object) -> None:
        with contextlib.suppress(BlockingIOError):
            self._wake_writer.send(b"!")

    def send(self, gateway: bytes, message: Message) -> None:
        """Send without blocking. A failure ends the session, so that no stream goes on with a hole in it."""
        session = self._sessions.get(gateway)
        if session is None or not session.is_reachable:
            return
        try:
            self._socket.send_multipart([gateway, *session.numbering.seal(message)], zmq.NOBLOCK)
        except zmq.ZMQError:
            session.is_reachable = False

    def serve(self, worker: Worker) -> bool:
        """Pass on the messages that have arrived. If heartbeats are due, send them and return True."""
        deadline = time.monotonic() + _MAX_RECEIVE_SECONDS
        while sockets.is_ready(self._socket, zmq.POLLIN) and time.monotonic() < deadline:
            sender, *frames = self._socket.recv_multipart(copy=False)
            self._dispatch(worker, sender.bytes, [frame.buffer for frame in frames])
        has_news = worker.poll()
        if (now := time.monotonic()) < self._next_heartbeat_time:
            for gateway, session in self._sessions.items() if has_news else ():
                self.send(gateway, self._heartbeat(worker, session))
            return False
        self._next_heartbeat_time = now + messages.HEARTBEAT_SECONDS
        worker.check_timeouts()
        for gateway, session in list(self._sessions.items()):
            if session.is_reachable and now - session.last_heard < messages.SILENCE_SECONDS:
                self.send(gateway, self._heartbeat(worker, session))
            else:
                if session.has_sent_work:
                    logger.info("Lost a gateway; dropping its requests")
                del self._sessions[gateway]
                worker.drop_requests_of(gateway)
                worker.on_session_end(gateway)
        return True

    def close(self) -> None:
        self._socket.close(linger=1000)

    def _dispatch(self, worker: Worker, peer: bytes, frames: list[memoryview]) -> None:
        try:
            message = codec.decode(frames)
        except codec.MalformedMessage as error:
            self._counters["malformed_messages"] += 1
            if self._counters["malformed_messages"].bit_count() == 1:  # the 1st, 2nd, 4th, 8th...
                logger.warning("Dropped a malformed message: %.200r", str(error))
            return
        if isinstance(message, messages.Offer | messages.Blocks | messages.Pending):  # from a prefill worker
            with contextlib.suppress(zmq.ZMQError):
                self._socket.send_multipart([peer, *codec.encode(messages.Receipt())], zmq.NOBLOCK)
        else:
            self._update_session(worker, peer, message, frames)
        worker.receive(peer, message, frames[2] if len(frames) == 3 else memoryview(b""))

    def _update_session(
        self, worker: Worker, gateway: bytes, message: Message, frames: list[memoryview]
    ) -> None:
        if (session := self._sessions.get(gateway)) is None:
            session = self._sessions[gateway] = _Session(uuid.uuid4().hex)
            self.send(gateway, self._heartbeat(worker, session))
        session.last_heard = time.monotonic()
        if session.numbering.follows_gap(frames):
            # The lost message may have been a `Cancel`. The gateway sees the count in the next heartbeat,
            # and sends again what it still wants.
            session.num_gaps += 1
            worker.drop_requests_of(gateway)
        if isinstance(message, messages.Ping):
            self._served = max(self._served, message.served)
        else:
            session.has_sent_work = True
            session.num_resets += isinstance(message, messages.Reset)

    def _heartbeat(self, worker: Worker, session: _Session) -> messages.Heartbeat:
        state = worker.state()
        return messages.Heartbeat(
            protocol=PROTOCOL,
            role=worker.role,
            session=session.id,
            pid=os.getpid(),
            state="draining" if self.is_draining else "ready",
            identity=self._identity,
            boot=self._boot_id,
            served=self._served,
            gaps=session.num_gaps,
            resets=session.num_resets,
            **state._replace(counters={**state.counters, **self._counters})._asdict(),
        )
