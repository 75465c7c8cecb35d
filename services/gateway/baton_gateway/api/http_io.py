"""Reads request bodies and writes whole responses, for all models. Slow work runs off the event loop."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from baton_gateway.api.admission import AdmissionControl, Ticket
from baton_gateway.api.body import B, BodyReader
from baton_gateway.api.memory import PARSING_BYTES_PER_BYTE
from baton_gateway.errors import ApiError, invalid

T = TypeVar("T")

_INLINE_BODY_BYTES = 4096  # up to this size, the event loop is faster than a hand-over to a thread
# Huge bodies and grammars get their own thread pools, so that ordinary requests never queue behind them.
_NUM_THREADS = {"text": 4, "huge-text": 2, "grammar": 2, "large-grammar": 2}
_HUGE_BODY_BYTES = 256 * 1024
_LARGE_GRAMMAR_BYTES = 16 * 1024
# A large response is encoded one part at a time, each after the client has read the one before.
_PART_BYTES = 2**20
_BODY_SECONDS = 60  # the longest silence, and the most that a body may lag behind the minimum rate
_MIN_BODY_RATE = 1024  # bytes a second


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response(body=msgspec.json.encode(value), status=status, headers=headers)


def next_part(pieces: Iterator[bytes]) -> list[bytes]:
    """Take pieces until they add up to `_PART_BYTES`. Only the last part is smaller."""
    part, size = [], 0
    for piece in pieces:
        part.append(piece)
        if (size := size + len(piece)) >= _PART_BYTES:
            break
    return part


class HttpIo:
    def __init__(self, admission: AdmissionControl):
        self._admission = admission
        self._executors = {name: ThreadPoolExecutor(size, name) for name, size in _NUM_THREADS.items()}
        self.bodies = BodyReader()
        self.text_executor = self._executors["text"]

    async def close(self, app: web.Application) -> None:
        for executor in self._executors.values():
            executor.shutdown(wait=False, cancel_futures=True)

    async def read(self, request: web.Request, body_type: type[B]) -> B:
        """Read the body of a request that holds nothing else."""
        with self._admission.admit() as ticket:
            return await self.read_body(request, ticket, body_type)

    async def respond(
        self, request: web.Request, pieces: Iterator[bytes], headers: dict[str, str], *, is_small: bool
    ) -> web.StreamResponse:
        """Write a JSON response. Unless it `is_small`, its pieces are encoded off the event loop."""
        read_part = partial(next_part, pieces)
        part = await run_on(None if is_small else self.text_executor, read_part)
        if sum(map(len, part)) < _PART_BYTES:
            return web.Response(body=b"".join(part), headers=headers, content_type="application/json")
        response = web.StreamResponse(headers=headers | {"Content-Type": "application/json"})
        await response.prepare(request)
        while part:
            await _write_part(response, part)
            part.clear()
            part = await run_on(self._executors["huge-text"], read_part)
        await response.write_eof()
        return response

    async def read_body(self, request: web.Request, ticket: Ticket, body_type: type[B]) -> B:
        """Read and parse the body. Content-Type is ignored, because curl labels JSON as a form by default."""
        self._admission.check_body_size(request.content_length or 0)
        content, chunks, started = request.content, [], time.monotonic()
        try:
            while not content.at_eof():
                remaining = started + _BODY_SECONDS + ticket.body_size / _MIN_BODY_RATE - time.monotonic()
                # Most bodies arrive whole with their headers, and need no timer.
                async with asyncio.timeout(None if content.is_eof() else min(remaining, _BODY_SECONDS)):
                    chunks.append(await content.readany())
                self._admission.hold_body(ticket, len(chunks[-1]))
        except TimeoutError:
            raise ApiError(408, "The request body stopped arriving.", code="body_timeout") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise invalid(None, "The request body is cut short or wrongly encoded.", "invalid_body") from None
        self._admission.hold_memory(ticket, ticket.body_size * PARSING_BYTES_PER_BYTE)
        executor = self.executor_for(ticket)
        return await run_on(executor, lambda: self.bodies.read(b"".join(chunks), request.charset, body_type))

    def executor_for(
        self, ticket: Ticket, *, compiles: bool = False, repeated_length: int = 0
    ) -> ThreadPoolExecutor | None:
        """Choose the thread pool that prepares a request, or None for the event loop.

        `repeated_length` is the number of characters that it tokenizes beyond those of its body.
        """
        if compiles:
            return self._executors["large-grammar" if ticket.body_size > _LARGE_GRAMMAR_BYTES else "grammar"]
        if (size := ticket.body_size + repeated_length) <= _INLINE_BODY_BYTES:
            return None
        return self._executors["huge-text" if size > _HUGE_BODY_BYTES else "text"]


async def _write_part(response: web.StreamResponse, part: list[bytes]) -> None:
    """Write in slices, because the transport copies whatever the client has not read yet."""
    for piece in (memoryview(b"".join(part[:-1])), memoryview(part[-1])):
        for start in range(0, len(piece), _PART_BYTES):
            await response.write(piece[start : start + _PART_BYTES])


async def run_on(executor: ThreadPoolExecutor | None, work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(executor, work) if executor else work()
