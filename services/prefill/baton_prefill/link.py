"""A connection to one decode worker."""

import time

import zmq

from baton_wire import codec, sockets
from baton_wire.messages import Message
from baton_wire.settings import TransportSettings

MESSAGE_BYTES = 2 << 20  # of blocks, unless one alone is larger
_BACKLOG = 32  # messages; with the above, this caps the unsent bytes


class Link:
    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], address: sockets.Address, transport: TransportSettings
    ) -> None:
        self._socket = sockets.connect(context, address, transport, _BACKLOG)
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

    def close(self, linger_ms: int = 0) -> None:
        self._socket.close(linger_ms)
