"""One connection to a worker, driven by the event loop without a future per message."""

import asyncio
import uuid
from collections.abc import Callable
from typing import Any

import zmq
from zmq.utils.monitor import parse_monitor_message

from baton_config.settings import TransportSettings
from baton_wire import codec, sockets
from baton_wire.codec import Message
from baton_wire.messages import Ping

_MESSAGES_A_TURN = 256  # then the handlers get to run


class WorkerLink:
    """A link is never reused after a fault: its queue may hold requests that have since gone elsewhere."""

    def __init__(
        self,
        context: zmq.Context[Any],
        address: sockets.Address,
        transport: TransportSettings,
        backlog: int,
        on_frames: Callable[[list[bytes]], None],
        on_broken: Callable[[str], None],
    ):
        self.numbering = codec.Numbering()
        self._loop = asyncio.get_running_loop()
        self._on_frames = on_frames
        self._on_broken = on_broken
        self._closed = False
        self._drain_due = False
        self._jammed = False
        self._socket = sockets.connect(context, address, transport, backlog)
        self._monitor = self._socket.get_monitor_socket(
            zmq.EVENT_DISCONNECTED, f"inproc://monitor-{uuid.uuid4().hex}"
        )
        self._loop.add_reader(self._socket.FD, self.drain)
        self._loop.add_reader(self._monitor.FD, self._read_monitor)
        self._loop.call_soon(self._read_monitor)
        self.send(Ping())

    def send(self, message: Message) -> None:
        """Never blocks, and never calls back before it returns."""
        if self._closed or self._jammed:
            return
        try:
            self._socket.send_multipart(self.numbering.seal(message), zmq.NOBLOCK)
        except zmq.Again:
            self._jammed = True
            self._loop.call_soon(self._break, "it does not read its messages")
        # ZeroMQ's descriptor signals edges only, and a send may have swallowed one.
        self._drain_soon()

    def drain(self) -> None:
        self._drain_due = False
        for _ in range(_MESSAGES_A_TURN):
            if not self._readable(self._socket):
                return
            self._on_frames(self._socket.recv_multipart(zmq.NOBLOCK))
        self._drain_soon()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._loop.remove_reader(self._socket.FD)
        self._loop.remove_reader(self._monitor.FD)
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close()

    def _readable(self, socket: zmq.Socket[bytes]) -> bool:
        return not self._closed and sockets.is_ready(socket, zmq.POLLIN)

    def _drain_soon(self) -> None:
        if not self._drain_due:
            self._drain_due = True
            self._loop.call_soon(self.drain)

    def _read_monitor(self) -> None:
        while self._readable(self._monitor):
            if parse_monitor_message(self._monitor.recv_multipart())["event"] == zmq.EVENT_DISCONNECTED:
                self.drain()  # a worker that exits in good order may have sent its last tokens
                self._break("the connection closed")

    def _break(self, reason: str) -> None:
        if not self._closed:
            self._on_broken(reason)
