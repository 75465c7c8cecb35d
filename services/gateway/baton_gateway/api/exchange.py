"""One HTTP request from its bytes to its response. Anything slow leaves the event loop."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from baton_gateway.api.admission import AdmissionControl, Ticket
from baton_gateway.api.body import B, BodyReader
from baton_gateway.api.choices import Choices, TokenDelta
from baton_gateway.api.event_stream import KEEP_ALIVE_SECONDS, EventStream
from baton_gateway.api.fingerprints import without_date
from baton_gateway.api.footprint import PARSED_BODY, MemoryReservation
from baton_gateway.api.middleware.tenants import tenant_of
from baton_gateway.api.pins import Pins
from baton_gateway.api.reply import Reply
from baton_gateway.api.sampling import RequestContext, SamplingBody
from baton_gateway.api.transcript import Transcript
from baton_gateway.errors import ApiError, invalid, quoted
from baton_gateway.fleet.dispatcher import Capacity, Dispatcher
from baton_gateway.fleet.generation import TokenArrivals
from baton_gateway.model import ServedModel

T = TypeVar("T")
S = TypeVar("S", bound=SamplingBody)

# Below these sizes the work takes less time than handing it to a thread would.
_SMALL_BODY = 4096
_FEW_TOKENS = 512
# Huge bodies and grammars have threads of their own, so that ordinary requests never queue behind them.
_HUGE_BODY = 256 * 1024
_LARGE_GRAMMAR_BODY = 16 * 1024
# A large response is made and written in parts, each once the client has taken the one before.
_PART_BYTES = 2**20
_BODY_SECONDS = 60  # of silence, or beyond the time that its bytes would take at the slowest
_SLOWEST_BODY = 1024  # bytes a second


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(value), status=status, headers=headers, content_type="application/json"
    )


def _next_part(pieces: Iterator[bytes]) -> list[bytes]:
    """Only the last part has less than `_PART_BYTES`."""
    part, size = [], 0
    for piece in pieces:
        part.append(piece)
        if (size := size + len(piece)) >= _PART_BYTES:
            break
    return part


class RequestPipeline:
    def __init__(self, model: ServedModel, dispatcher: Dispatcher, admission: AdmissionControl):
        self._model = model
        self._dispatcher = dispatcher
        self._admission = admission
        self.pins = Pins(model, dispatcher.roster, without_date(model.settings.require_fingerprint))
        self._bodies = BodyReader()
        self._threads = ThreadPoolExecutor(4, "text")
        self._huge_threads = ThreadPoolExecutor(2, "huge-text")
        self._grammar_threads = ThreadPoolExecutor(2, "grammar")
        self._large_grammar_threads = ThreadPoolExecutor(2, "large-grammar")

    def close(self) -> None:
        for threads in (
            self._threads,
            self._huge_threads,
            self._grammar_threads,
            self._large_grammar_threads,
        ):
            threads.shutdown(wait=False, cancel_futures=True)

    def check_model(self, name: str | None) -> None:
        if name and name != self._model.name:
            message = f"The model {quoted(name)} is not served here. This server has {self._model.name!r}."
            raise ApiError(404, message, param="model", code="model_not_found")

    async def compute(
        self, request: web.Request, kind: type[B], answer: Callable[[B, ServedModel, Capacity | None], Any]
    ) -> web.Response:
        """Serve a route that needs no worker."""
        with self._admission.admit() as ticket:
            body = await self._read(request, ticket, kind)
            capacity = self._dispatcher.capacity
            return await _run(
                self._threads_for(ticket), lambda: json_response(answer(body, self._model, capacity))
            )

    async def generate(
        self,
        request: web.Request,
        kind: type[S],
        prepare: Callable[[S, RequestContext], Reply],
        id_prefix: str,
    ) -> web.StreamResponse:
        with self._admission.admit() as ticket:
            body = await self._read(request, ticket, kind)
            capacity = await self._dispatcher.wait_for_capacity()
            pinned_fingerprint = self.pins.workers_for(without_date(body.system_fingerprint))
            context = RequestContext(
                id_prefix + secrets.token_hex(12),
                tenant_of(request),
                self._model,
                capacity,
                pinned_fingerprint,
            )
            threads = self._threads_for(ticket, compiles=body.needs_grammar)
            reply = await _run(threads, lambda: prepare(body, context))
            generation = reply.choices.generation
            generation.client_id = request.headers.get("X-Request-Id")
            headers = {"X-Request-Id": generation.request_id}
            with closing(reply.choices):
                self._admission.hold_choices(ticket, len(generation.sequences))
                footprint = MemoryReservation(
                    reply, self._admission, ticket, has_max_tokens=body.has_max_tokens
                )
                with self._dispatcher.running(generation):
                    if reply.streamed:
                        return await self._stream(request, reply, footprint, headers)
                    transcript = await self._collect(reply.choices, footprint)
                return await self._respond(request, reply, transcript, headers)

    async def _collect(self, choices: Choices, footprint: MemoryReservation) -> Transcript:
        transcript = Transcript(choices.num_unfinished)

        def keep(tokens: TokenArrivals) -> Transcript | None:
            transcript.extend(choices.read(tokens, self._dispatcher.stop))
            footprint.grow()
            return None if choices.num_unfinished else transcript

        while choices.num_unfinished:
            await self._dispatcher.read_tokens(choices.generation, keep)
        return transcript

    async def _respond(
        self, request: web.Request, reply: Reply, transcript: Transcript, headers: dict[str, str]
    ) -> web.StreamResponse:
        threads = self._threads if reply.whole_weight() > _FEW_TOKENS else None
        next_part = partial(_next_part, reply.whole(transcript))
        part = await _run(threads, next_part)
        if sum(map(len, part)) < _PART_BYTES:
            return web.Response(body=b"".join(part), headers=headers, content_type="application/json")
        response = web.StreamResponse(headers=headers | {"Content-Type": "application/json"})
        await response.prepare(request)
        while part:
            await _write(response, part)
            part.clear()
            part = await _run(self._huge_threads, next_part)
        await response.write_eof()
        return response

    async def _stream(
        self, request: web.Request, reply: Reply, footprint: MemoryReservation, headers: dict[str, str]
    ) -> web.StreamResponse:
        choices, read_tokens, stop = reply.choices, self._dispatcher.read_tokens, self._dispatcher.stop
        # The status line waits until nothing can refuse the request, so that no refusal is wrapped in a 200.
        while True:
            deltas = await read_tokens(
                choices.generation, partial(choices.read, stop=stop), KEEP_ALIVE_SECONDS
            )
            if deltas or choices.generation.is_accepted:
                break
        stream = await EventStream.open(request, headers, silent_since=choices.generation.arrival_time)

        def write(tokens: TokenArrivals) -> list[TokenDelta] | None:
            """Returns the steps instead if they call for a wait: for the client, a thread or the end."""
            deltas = choices.read(tokens, stop)
            if stream.is_full or not choices.num_unfinished or reply.weight(deltas) > _FEW_TOKENS:
                return deltas
            if deltas:
                stream.write(reply.events(deltas))
            if choices.num_generated > footprint.counted_tokens:
                footprint.grow()
            return None

        try:
            while True:
                events = b""
                if deltas and reply.weight(deltas) > _FEW_TOKENS:
                    # Each choice's first step may repeat a long prompt, so one batch can be huge.
                    next_part = partial(_next_part, (reply.events([delta]) for delta in deltas))
                    while part := await _run(self._threads, next_part):
                        stream.write(b"".join(part))
                        await stream.drain()
                elif deltas:
                    events = reply.events(deltas)
                if not choices.num_unfinished:
                    await stream.response.write_eof(events + reply.last_events(None))
                    return stream.response
                stream.write(events)
                footprint.grow()
                await stream.drain()
                deltas = await read_tokens(choices.generation, write, stream.keep_alive())
        except ApiError as error:
            await stream.response.write_eof(reply.last_events(error))
        return stream.response

    async def _read(self, request: web.Request, ticket: Ticket, kind: type[B]) -> B:
        """The content type is not looked at: curl's default says that JSON is a form."""
        self._admission.check_body_size(request.content_length or 0)
        chunks, started = [], time.monotonic()
        try:
            while not request.content.at_eof():
                earned = started + _BODY_SECONDS + ticket.body_size / _SLOWEST_BODY - time.monotonic()
                async with asyncio.timeout(min(earned, _BODY_SECONDS)):
                    chunks.append(await request.content.readany())
                self._admission.hold_body(ticket, len(chunks[-1]))
        except TimeoutError:
            raise ApiError(408, "The request body stopped arriving.", code="body_timeout") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise invalid(None, "The request body is cut short or wrongly encoded.", "invalid_body") from None
        self._admission.hold_memory(ticket, ticket.body_size * PARSED_BODY)
        body = await _run(
            self._threads_for(ticket), lambda: self._bodies.read(b"".join(chunks), request.charset, kind)
        )
        self.check_model(body.model)
        return body

    def _threads_for(self, ticket: Ticket, *, compiles: bool = False) -> ThreadPoolExecutor | None:
        if compiles:
            return (
                self._large_grammar_threads
                if ticket.body_size > _LARGE_GRAMMAR_BODY
                else self._grammar_threads
            )
        if ticket.body_size <= _SMALL_BODY:
            return None
        return self._huge_threads if ticket.body_size > _HUGE_BODY else self._threads


async def _write(response: web.StreamResponse, part: list[bytes]) -> None:
    """In slices, because the transport copies what the client has not taken yet."""
    for piece in (b"".join(part[:-1]), part[-1]):
        for start in range(0, len(piece), _PART_BYTES):
            await response.write(piece[start : start + _PART_BYTES])


async def _run(threads: ThreadPoolExecutor | None, work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(threads, work) if threads else work()
