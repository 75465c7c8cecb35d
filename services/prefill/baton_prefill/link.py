"""A connection to one decode worker."""

import time
from functools import partial

import zmq

from baton_config.settings import TransportSettings
from baton_wire import codec, sockets
from baton_wire.codec import Message
from baton_wire.messages import DEAD_LINK_SECONDS, HEARTBEAT_SECONDS, Pending

MESSAGE_BYTES, MESSAGE_TOKENS = 2 << 20, 64  # a message of blocks has whichever is more
_BACKLOG = 32  # messages: a step of a GPU fits, and the unsent bytes are capped
_PATIENCE = round(DEAD_LINK_SECONDS / HEARTBEAT_SECONDS)  # in beats, so a paused process uses up none


class DecodeLink:
    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], address: sockets.Address, transport: TransportSettings
    ) -> None:
        self._connect = partial(sockets.connect, context, address, transport, _BACKLOG)
        self._socket = self._connect()
        self._unanswered = 0
        self.down = False  # a connection went dead, and no later one has been answered
        self.last_used = self._last_writable = time.monotonic()

    def writable(self) -> bool:
        if not sockets.is_ready(self._socket, zmq.POLLOUT):
            return False
        self._last_writable = time.monotonic()
        return True

    @property
    def blocked_seconds(self) -> float:
        return 0 if self.writable() else time.monotonic() - self._last_writable

    def send(self, message: Message, *payload: memoryview) -> bool:
        """ZeroMQ reads the payload later, from another thread, so it must never be written again."""
        try:
            self._socket.send_multipart([*codec.encode(message), *payload], zmq.NOBLOCK, copy=False)
        except zmq.Again:
            return False
        return True

    def beat(self, transfers: list[str]) -> bool:
        """Returns whether the connection lives. If not it is replaced, and what was on its way is lost."""
        self._unanswered += 1
        while sockets.is_ready(self._socket, zmq.POLLIN):
            self._socket.recv_multipart()
            self._unanswered, self.down = 0, False
        if self._unanswered < _PATIENCE:
            self.send(Pending(transfers))
            return True
        self.close()
        self._socket, self._unanswered, self.down = self._connect(), 0, True
        return False

    def close(self, linger_ms: int = 0) -> None:
        self._socket.close(linger_ms)
