"""A proxy in front of a decode worker that can hold, drop, repeat or alter KV blocks in transit.

`kinds` lets it do the same to any other message, in either direction.

It relays TCP and reads ZeroMQ's framing itself, so that a worker's death still closes the connection.

with Relay() as relay, Fleet(model, route=relay.route) as fleet:
    relay.tamper = lambda frames: []   # drops every message of blocks
"""

import contextlib
import socket
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from io import BufferedReader
from typing import Self

from baton_wire.sockets import Address

Frames = Sequence[bytes]

_GREETING_BYTES = 64
_MORE, _LONG = 1, 2
_FROM_PREFILL = {b"Offer", b"Blocks", b"Pending"}


def _read_message(stream: BufferedReader) -> tuple[Frames, bytes]:
    """Read one ZeroMQ message, and return its frames and its raw bytes."""
    frames, raw = [], b""
    while head := stream.read(1):
        size = stream.read(8 if head[0] & _LONG else 1)
        frames.append(stream.read(int.from_bytes(size)))
        raw += head + size + frames[-1]
        if not head[0] & _MORE:
            return frames, raw
    raise ConnectionError


def _framed(frames: Frames) -> bytes:
    flags = [_LONG | _MORE] * (len(frames) - 1) + [_LONG]
    return b"".join(bytes([flag]) + len(f).to_bytes(8) + f for flag, f in zip(flags, frames, strict=True))


def _greet(sender: socket.socket, receiver: socket.socket) -> None:
    for _ in range(_GREETING_BYTES):  # both sides send it in parts, and wait for each other
        receiver.sendall(sender.recv(1))


def _in_background(function: Callable[..., None], *arguments: object) -> None:
    def run() -> None:
        with contextlib.suppress(OSError):
            function(*arguments)

    threading.Thread(target=run, daemon=True).start()


class Relay:
    def __init__(self, roles: Collection[str] = ("decode",)) -> None:
        self._roles = roles
        # Takes the frames of a `Blocks` message, and returns the messages to send instead.
        self.tamper: Callable[[Frames], Iterable[Frames]] | None = None
        self.kinds = {b"Blocks"}  # to let `tamper` see other messages too
        self.cutting = False  # while set, a connection from a prefill worker goes silent, for good
        self._listeners: list[socket.socket] = []
        self._blocks_go_to: socket.socket | None = None
        self._sending = threading.Lock()

    def route(self, role: str, address: str) -> str:
        if role not in self._roles:
            return address
        listener = socket.create_server(("127.0.0.1", 0))
        self._listeners.append(listener)
        _in_background(self._accept, listener, Address.parse(address))
        return f"tcp://127.0.0.1:{listener.getsockname()[1]}"

    def deliver(self, frames: Frames) -> None:
        """Send a message on the connection that last carried blocks."""
        assert self._blocks_go_to, "no blocks have passed yet"
        with self._sending:
            self._blocks_go_to.sendall(_framed(frames))

    def _accept(self, listener: socket.socket, address: Address) -> None:
        while True:
            _in_background(self._connect, listener.accept()[0], address)

    def _connect(self, client: socket.socket, address: Address) -> None:
        with client, socket.create_connection((address.host, address.port)) as worker:
            for end in (client, worker):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _in_background(self._inward, client, worker)
            try:
                self._outward(worker, client)
            finally:
                client.shutdown(socket.SHUT_RDWR)

    def _outward(self, worker: socket.socket, client: socket.socket) -> None:
        _greet(worker, client)
        with worker.makefile("rb") as stream:
            while True:
                frames, raw = _read_message(stream)
                if frames[0] in self.kinds and (tamper := self.tamper):
                    raw = b"".join(map(_framed, tamper(frames)))
                client.sendall(raw)

    def _inward(self, client: socket.socket, worker: socket.socket) -> None:
        try:
            _greet(client, worker)
            with client.makefile("rb") as stream:
                while True:
                    frames, raw = _read_message(stream)
                    if self.cutting and frames[0] in _FROM_PREFILL:
                        while stream.read1():
                            pass
                        return
                    if frames[0] in self.kinds and (tamper := self.tamper):
                        self._blocks_go_to = worker
                        raw = b"".join(map(_framed, tamper(frames)))
                    with self._sending if worker is self._blocks_go_to else contextlib.nullcontext():
                        worker.sendall(raw)
        finally:
            worker.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for listener in self._listeners:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            listener.close()
