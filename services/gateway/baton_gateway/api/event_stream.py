"""A server-sent events response that event-loop callbacks can write to, without waking the handler's task."""

import time
from collections.abc import Callable
from typing import Any

from aiohttp import web
from msgspec.json import encode

KEEP_ALIVE_SECONDS = 5.0

_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def named_event(event: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))


class EventStream:
    """Writes events straight to the transport, because aiohttp's `write` is a coroutine."""

    __slots__ = ("_chunked", "_protocol", "_transport", "_writer", "_written_at", "response")

    def __init__(self, request: web.Request, response: web.StreamResponse, silent_since: float):
        if request.transport is None:
            raise ConnectionResetError("The client has gone.")
        self.response = response
        self._transport = request.transport
        self._protocol = request.protocol
        self._writer = request.writer
        self._chunked = "Transfer-Encoding" in response.headers  # HTTP/1.0 has no chunks
        self._written_at = silent_since

    @classmethod
    async def open(cls, request: web.Request, headers: dict[str, str], silent_since: float) -> "EventStream":
        response = web.StreamResponse(headers=_HEADERS | headers)
        await response.prepare(request)
        return cls(request, response, silent_since)

    def is_full(self) -> bool:
        """Whether the client has fallen behind, so that the writer should `drain` before it writes more."""
        return self._transport.get_write_buffer_size() > 0 and self._protocol.writing_paused

    def write(self, events: bytes) -> None:
        if self._transport.is_closing():
            raise ConnectionResetError("The client has gone.")
        if events:  # an empty chunk would end the response
            self._transport.write(b"%x\r\n%b\r\n" % (len(events), events) if self._chunked else events)
            self._written_at = time.monotonic()

    async def drain(self) -> None:
        await self._writer.drain()

    def keep_alive(self, sign_of_life: Callable[[], bytes]) -> float:
        """Write a sign of life after a long silence. Returns the seconds until the next one may be due."""
        if time.monotonic() >= self._written_at + KEEP_ALIVE_SECONDS:
            self.write(sign_of_life())
        return self._written_at + KEEP_ALIVE_SECONDS - time.monotonic()
