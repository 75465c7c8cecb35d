"""A prefill worker's connection to one decode worker, over which it sends KV."""

import time
from functools import partial

import zmq

from baton_config.settings import TransportSettings
from baton_wire import codec, sockets
from baton_wire.codec import Message
from baton_wire.messages import DEAD_LINK_SECONDS, HEARTBEAT_SECONDS, Pending

MESSAGE_BYTES, MESSAGE_TOKENS = 2 << 20, 64  # a `Blocks` message holds whichever is more
_BACKLOG = 32  # messages: enough for a GPU's step, and a cap on the unsent bytes
_MAX_UNANSWERED = round(DEAD_LINK_SECONDS / HEARTBEAT_SECONDS)  # a count, so that a pause is no timeout


class DecodeLink:
    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], address: sockets.Address, transport: TransportSettings
    ) -> None:
        self._connect = partial(sockets.connect, context, address, transport, _BACKLOG)
        self._socket = self._connect()
        self._num_unanswered = 0
        self.is_down = False  # from when a connection goes dead until a later one is answered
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
        """Queue a message, or return False if the link is full. Never change `payload`: it is not copied."""
        try:
            self._socket.send_multipart([*codec.encode(message), *payload], zmq.NOBLOCK, copy=False)
        except zmq.Again:
            return False
        return True

    def keep_alive(self, transfers: list[str]) -> bool:
        """Send `Pending`. If decode is silent, reconnect and return False: queued messages are lost."""
        self._num_unanswered += 1
        while sockets.is_ready(self._socket, zmq.POLLIN):
            self._socket.recv_multipart()
            self._num_unanswered, self.is_down = 0, False
        if self._num_unanswered < _MAX_UNANSWERED:
            self.send(Pending(transfers))
            return True
        self.close()
        self._socket, self._num_unanswered, self.is_down = self._connect(), 0, True
        return False

    def close(self, linger_ms: int = 0) -> None:
        self._socket.close(linger_ms)
