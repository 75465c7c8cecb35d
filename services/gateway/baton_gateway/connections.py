"""The gateway's HTTP connections: accepting them within the limit on open files, and closing dead weight.

The event loop's own server would accept until the descriptors run out, and then reset every newcomer.
"""

import asyncio
import contextlib
import logging
import math
import os
import resource
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from baton_config.settings import StartupError
from baton_gateway.errors import ApiError

log = logging.getLogger(__name__)

UNUSED_SECONDS = 20  # until the first request's headers are complete
IDLE_SECONDS = 65  # between requests; above the minute for which load balancers keep a connection
STALLED_SECONDS = 60  # for a client that takes nothing of what is waiting for it

_SWEEP_SECONDS = 1.0
_FULL_SECONDS = 0.02  # between two looks for room
_GRACE_SECONDS = 2.0  # a connection this fresh may have a request on its way
_ACCEPTS_A_TURN = 64
_BACKLOG = 4096
_WARNING_SECONDS = 60
_MAX_FILES = (2**20, 10_240)  # macOS has no hard limit, but refuses more than the second


def raise_open_files_limit() -> int:
    """Returns the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for most in _MAX_FILES:
        wanted = most if hard == resource.RLIM_INFINITY else min(most, hard)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return max(soft, wanted)
    return soft


def bind(host: str, port: int) -> list[socket.socket]:
    """A listener for every address of the host. `::` stands for all of both families."""
    try:
        if host in ("", "::"):
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            return [socket.create_server(("", port), family=family, backlog=_BACKLOG, dualstack_ipv6=both)]
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        places = {(family, str(address[0])) for family, _, _, _, address in found}
        usable = {place for place in places if place[0] == socket.AF_INET or socket.has_dualstack_ipv6()}
        return [
            socket.create_server((address, port), family=family, backlog=_BACKLOG)
            for family, address in usable or places
        ]
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else error
        raise StartupError(
            f"Cannot serve HTTP on {host}:{port}: {cause}. Choose another --host or --port."
        ) from None


@dataclass(slots=True)
class _Connection:
    socket: socket.socket
    since: float  # it was last seen in use, or to make progress
    patience: float
    transport: asyncio.Transport | None = None  # the protocol lets go of it before it has closed
    busy: bool = False  # a handler is running
    unsent: int = 0


class Connections:
    def __init__(self, open_files: int) -> None:
        self._open_files = open_files
        self._capacity = open_files - min(
            open_files // 4, 1024
        )  # the rest is for workers' sockets, and files
        self._most_busy = self._capacity - min(self._capacity // 8, 64)  # so that /health still gets in
        self._open: dict[web.RequestHandler, _Connection] = {}
        self._opening: set[asyncio.Task[None]] = set()
        self._busy = 0
        self._warned = -math.inf

    def middleware(self) -> Middleware:
        @web.middleware
        async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
            if (connection := self._open.get(request.protocol)) is None:
                raise ConnectionResetError
            if self._busy >= self._most_busy and request.method == "POST":
                self._warn()
                message = f"The server is full: {self._busy:,} connections are busy. Try again shortly."
                raise ApiError(429, message, code="too_many_connections")
            connection.busy, self._busy = True, self._busy + 1
            try:
                return await handler(request)
            finally:
                connection.busy, self._busy = False, self._busy - 1
                connection.since, connection.patience = time.monotonic(), IDLE_SECONDS

        return middleware

    async def serve(self, listeners: list[socket.socket], server: Callable[[], web.RequestHandler]) -> None:
        """Until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for listener in listeners:
                tasks.create_task(self._accept(listener, server))
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                self._sweep()

    async def _accept(self, listener: socket.socket, server: Callable[[], web.RequestHandler]) -> None:
        """While there is no room, newcomers wait in the kernel's backlog."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                if len(self._open) >= self._capacity and not self._make_room():
                    await asyncio.sleep(_FULL_SECONDS)
                    continue
                self._adopt((await loop.sock_accept(listener))[0], server())
                for _ in range(min(_ACCEPTS_A_TURN, self._capacity - len(self._open))):
                    self._adopt(listener.accept()[0], server())
            except (BlockingIOError, ConnectionError):
                pass
            except OSError:  # something else has used up the descriptors
                self._make_room()
                await asyncio.sleep(_FULL_SECONDS)

    def _adopt(self, accepted: socket.socket, protocol: web.RequestHandler) -> None:
        connection = self._open[protocol] = _Connection(accepted, time.monotonic(), UNUSED_SECONDS)

        async def connect() -> None:
            loop = asyncio.get_running_loop()
            try:
                connection.transport, _ = await loop.connect_accepted_socket(lambda: protocol, accepted)
            except OSError:
                accepted.close()

        self._opening.add(task := asyncio.create_task(connect()))
        task.add_done_callback(self._opening.discard)

    def _forget_closed(self) -> None:
        self._open = {protocol: one for protocol, one in self._open.items() if one.socket.fileno() >= 0}

    def _make_room(self) -> bool:
        """Close the connections that have been idle longest. Returns whether there is room already."""
        self._forget_closed()
        if len(self._open) < self._capacity:
            return True
        self._warn()
        fresh = time.monotonic() - _GRACE_SECONDS
        idle = [
            (connection.since, transport)
            for connection in self._open.values()
            if not connection.busy and connection.since < fresh
            if (transport := connection.transport) and not transport.get_write_buffer_size()
        ]
        for _, transport in sorted(idle, key=lambda pair: pair[0])[:_ACCEPTS_A_TURN]:
            transport.close()
        return False

    def _sweep(self) -> None:
        self._forget_closed()
        now = time.monotonic()
        for connection in self._open.values():
            if (transport := connection.transport) is None:
                continue
            unsent = transport.get_write_buffer_size()
            if unsent != connection.unsent or (connection.busy and not unsent):
                connection.since, connection.unsent = now, unsent
            elif now - connection.since > (STALLED_SECONDS if unsent else connection.patience):
                if unsent:
                    log.warning(
                        "Closed the connection of a client that has read nothing for %d s", STALLED_SECONDS
                    )
                transport.abort()

    def _warn(self) -> None:
        if time.monotonic() > self._warned + _WARNING_SECONDS:
            self._warned = time.monotonic()
            log.warning(
                "The limit of %s open files is reached: idle connections are closed, and requests beyond %s "
                "get a 429. Raise the hard limit (ulimit -Hn).",
                f"{self._open_files:,}",
                f"{self._most_busy:,}",
            )
