"""A ZeroMQ connection to one worker, driven by event-loop callbacks to avoid a future for each message."""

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

_RECEIVE_BATCH = 256  # messages that are read before the HTTP handlers get to run
_MORE_FOLLOWS = zmq.NOBLOCK | zmq.SNDMORE  # `send_multipart` would combine these slow enums for each frame


class WorkerLink:
    """A link is never reused after a fault: its queue may hold requests that have since gone elsewhere."""

    def __init__(
        self,
        context: zmq.Context[Any],
        transport: TransportSettings,
        backlog: int,
        address: sockets.Address,
        on_frames: Callable[[list[bytes]], None],
        on_broken: Callable[[str], None],
    ):
        self.numbering = codec.Numbering()
        self._loop = asyncio.get_running_loop()
        self._on_frames = on_frames
        self._on_broken = on_broken
        self._closed = False
        self._receive_scheduled = False
        self._queue_full = False
        self._socket = sockets.connect(context, address, transport, backlog)
        self._monitor = self._socket.get_monitor_socket(
            zmq.EVENT_DISCONNECTED, f"inproc://monitor-{uuid.uuid4().hex}"
        )
        self._loop.add_reader(self._socket.FD, self.receive)
        self._loop.add_reader(self._monitor.FD, self._read_monitor)
        self._loop.call_soon(self._read_monitor)
        self.send(Ping())

    def send(self, message: Message) -> None:
        """Queue a message. This never blocks, and reports a full queue only later, from the event loop."""
        if self._closed or self._queue_full:
            return
        *frames, last = self.numbering.seal(message)
        try:
            for frame in frames:
                self._socket.send(frame, _MORE_FOLLOWS, copy=False)
            self._socket.send(last, zmq.NOBLOCK, copy=False)
        except zmq.Again:
            self._queue_full = True
            self._loop.call_soon(self._report_broken, "it does not read its messages")
        # ZeroMQ's descriptor is edge-triggered, and a send may have consumed the edge of a new message.
        self._schedule_receive()

    def receive(self) -> None:
        self._receive_scheduled = False
        for _ in range(_RECEIVE_BATCH):
            if not self._readable(self._socket):
                return
            self._on_frames(self._socket.recv_multipart(zmq.NOBLOCK))
        self._schedule_receive()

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

    def _schedule_receive(self) -> None:
        if not self._receive_scheduled:
            self._receive_scheduled = True
            self._loop.call_soon(self.receive)

    def _read_monitor(self) -> None:
        while self._readable(self._monitor):
            if parse_monitor_message(self._monitor.recv_multipart())["event"] == zmq.EVENT_DISCONNECTED:
                self.receive()  # a worker that exits cleanly may have just sent its last tokens
                self._report_broken("the connection closed")

    def _report_broken(self, reason: str) -> None:
        if not self._closed:
            self._on_broken(reason)
