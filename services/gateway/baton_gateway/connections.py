"""Accepts HTTP connections within the limit on open files, and closes idle and stalled ones.

asyncio's own server would accept until the file descriptors ran out, and then reset every new client.
"""

import asyncio
import contextlib
import logging
import math
import os
import resource
import socket
import time
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler

from baton_config.settings import StartupError
from baton_gateway.errors import ApiError

log = logging.getLogger(__name__)

UNUSED_SECONDS = 20  # for a new connection to send its first request's headers
IDLE_SECONDS = 65  # between requests; longer than the minute for which load balancers keep a connection
STALLED_SECONDS = 60  # for a client that reads none of its pending output

_SWEEP_SECONDS = 1.0
_RETRY_SECONDS = 0.02  # between checks for room while the limit is reached
_GRACE_SECONDS = 2.0  # a connection this recent is not evicted, as its request may be on the way
_ACCEPT_BATCH = 64
_BACKLOG = 4096
_WARNING_SECONDS = 60
_MAX_FILES = (2**20, 10_240)  # macOS has no hard limit, but refuses more than the second


def raise_open_files_limit() -> int:
    """Raise the soft limit on open files as far as the system allows, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for ceiling in _MAX_FILES:
        wanted = ceiling if hard == resource.RLIM_INFINITY else min(ceiling, hard)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return max(soft, wanted)
    return soft


def bind(host: str, port: int) -> list[socket.socket]:
    """Open a listening socket for every address of the host. `::` means all IPv4 and IPv6 addresses."""
    try:
        if host in ("", "::"):
            dual = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if dual else socket.AF_INET
            return [socket.create_server(("", port), family=family, backlog=_BACKLOG, dualstack_ipv6=dual)]
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        addresses = {(family, str(address[0])) for family, _, _, _, address in found}
        usable = {
            address for address in addresses if address[0] == socket.AF_INET or socket.has_dualstack_ipv6()
        }
        return [
            socket.create_server((address, port), family=family, backlog=_BACKLOG)
            for family, address in usable or addresses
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
    last_active: float  # when it was last in use, or its client last read something
    timeout: float
    transport: asyncio.Transport | None = None  # kept here, as the protocol drops it before it is closed
    is_busy: bool = False  # a handler is running
    unsent: int = 0


class Connections:
    def __init__(self, open_files: int) -> None:
        self._open_files = open_files
        self._capacity = open_files - min(open_files // 4, 1024)  # the rest is for workers and files
        self._max_busy = self._capacity - min(self._capacity // 8, 64)  # so that /health still gets in
        self._open: dict[web.RequestHandler, _Connection] = {}
        self._opening: set[asyncio.Task[None]] = set()
        self._num_busy = 0
        self._warned_at = -math.inf

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Mark a connection busy while its handler runs, and refuse work when too many are."""
        if (connection := self._open.get(request.protocol)) is None:
            raise ConnectionResetError
        if self._num_busy >= self._max_busy and request.method == "POST":
            self._warn()
            message = f"The server is full: {self._num_busy:,} connections are busy. Try again shortly."
            raise ApiError(429, message, code="too_many_connections")
        connection.is_busy, self._num_busy = True, self._num_busy + 1
        try:
            return await handler(request)
        finally:
            connection.is_busy, self._num_busy = False, self._num_busy - 1
            connection.last_active, connection.timeout = time.monotonic(), IDLE_SECONDS

    async def serve(self, listeners: list[socket.socket], server: web.Server) -> None:
        """Accept and sweep connections until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for listener in listeners:
                tasks.create_task(self._accept(listener, server))
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                self._sweep()

    async def _accept(self, listener: socket.socket, server: web.Server) -> None:
        """Accept connections while there is room. Otherwise they wait in the kernel's backlog."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                if len(self._open) >= self._capacity and not self._make_room():
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                self._register((await loop.sock_accept(listener))[0], server())
                for _ in range(min(_ACCEPT_BATCH, self._capacity - len(self._open))):
                    self._register(listener.accept()[0], server())
            except (BlockingIOError, ConnectionError):
                pass
            except OSError:  # something else has used up the descriptors
                self._make_room()
                await asyncio.sleep(_RETRY_SECONDS)

    def _register(self, accepted: socket.socket, protocol: web.RequestHandler) -> None:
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
        self._open = {protocol: each for protocol, each in self._open.items() if each.socket.fileno() >= 0}

    def _make_room(self) -> bool:
        """Return whether there is room. If not, start closing the connections that have been idle longest."""
        self._forget_closed()
        if len(self._open) < self._capacity:
            return True
        self._warn()
        cutoff = time.monotonic() - _GRACE_SECONDS
        idle = [
            (connection.last_active, transport)
            for connection in self._open.values()
            if not connection.is_busy and connection.last_active < cutoff
            if (transport := connection.transport) and not transport.get_write_buffer_size()
        ]
        for _, transport in sorted(idle, key=lambda pair: pair[0])[:_ACCEPT_BATCH]:
            transport.close()
        return False

    def _sweep(self) -> None:
        self._forget_closed()
        now = time.monotonic()
        for connection in self._open.values():
            if (transport := connection.transport) is None:
                continue
            unsent = transport.get_write_buffer_size()
            if unsent != connection.unsent or (connection.is_busy and not unsent):
                connection.last_active, connection.unsent = now, unsent
            elif now - connection.last_active > (STALLED_SECONDS if unsent else connection.timeout):
                if unsent:
                    log.warning(
                        "Closed the connection of a client that has read nothing for %d s", STALLED_SECONDS
                    )
                transport.abort()

    def _warn(self) -> None:
        if time.monotonic() > self._warned_at + _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning(
                "The limit of %s open files is reached: idle connections are closed, and requests beyond %s "
                "get a 429. Raise the hard limit (ulimit -Hn).",
                f"{self._open_files:,}",
                f"{self._max_busy:,}",
            )
