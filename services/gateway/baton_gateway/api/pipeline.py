"""Takes one HTTP request from its body to its response. Slow work runs on threads, off the event loop."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from baton_gateway.api.admission import AdmissionControl, Ticket
from baton_gateway.api.body import B, BodyReader
from baton_gateway.api.choices import Choices, TokenDelta
from baton_gateway.api.event_stream import KEEP_ALIVE_SECONDS, EventStream
from baton_gateway.api.fingerprints import FingerprintPins
from baton_gateway.api.memory import PARSING_BYTES_PER_BYTE, MemoryReservation
from baton_gateway.api.middleware.tenants import tenant_of
from baton_gateway.api.openapi import HttpRoute
from baton_gateway.api.reply import Reply
from baton_gateway.api.request_images import RequestImages
from baton_gateway.api.sampling import RequestContext, SamplingBody
from baton_gateway.api.transcript import Transcript
from baton_gateway.errors import ApiError, invalid
from baton_gateway.fleet.dispatcher import Capacity, Dispatcher
from baton_gateway.fleet.generation import SequenceState, TokenArrivals
from baton_gateway.images.pictures import Picture
from baton_gateway.model import ServedModel
from baton_gateway.versions.choice import ModelChoice

T = TypeVar("T")
S = TypeVar("S", bound=SamplingBody)
Prepare = Callable[[S, RequestContext], Reply]
Compute = Callable[[B, ServedModel, Capacity | None, Sequence[Picture]], Any]

# Up to these sizes, doing the work on the event loop is faster than handing it to a thread.
_INLINE_BODY_BYTES = 4096
_INLINE_TOKENS = 512
# Huge bodies and grammars get their own thread pools, so that ordinary requests never queue behind them.
_NUM_THREADS = {"text": 4, "huge-text": 2, "grammar": 2, "large-grammar": 2}
_HUGE_BODY_BYTES = 256 * 1024
_LARGE_GRAMMAR_BYTES = 16 * 1024
# A large response is encoded one part at a time, each after the client has read the one before.
_PART_BYTES = 2**20
_OPENING_SECONDS = 0.25  # how long a stream's opening events wait for its first token, which knows the usage
_BODY_SECONDS = 60  # the longest silence, and the most that a body may lag behind the minimum rate
_MIN_BODY_RATE = 1024  # bytes a second


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response(body=msgspec.json.encode(value), status=status, headers=headers)


def _next_part(pieces: Iterator[bytes]) -> list[bytes]:
    """Take pieces until they add up to `_PART_BYTES`. Only the last part is smaller."""
    part, size = [], 0
    for piece in pieces:
        part.append(piece)
        if (size := size + len(piece)) >= _PART_BYTES:
            break
    return part


@dataclass(slots=True)
class _TokenRecorder:
    choices: Choices
    transcript: Transcript
    reservation: MemoryReservation
    stop: Callable[[SequenceState], None]

    def record(self, tokens: TokenArrivals) -> Transcript | None:
        """Add new tokens to the transcript, and return it once it is complete."""
        self.transcript.extend(self.choices.read(tokens, self.stop))
        self.reservation.grow()
        return None if self.choices.num_unfinished else self.transcript


@dataclass(slots=True)
class _TokenWriter:
    choices: Choices
    reply: Reply
    stream: EventStream
    reservation: MemoryReservation
    stop: Callable[[SequenceState], None]

    def write(self, tokens: TokenArrivals) -> list[TokenDelta] | None:
        """Write new tokens at once, or return their deltas to the task if writing them has to wait."""
        choices, reply, stream = self.choices, self.reply, self.stream
        deltas = choices.read(tokens, self.stop)
        if stream.is_full() or not choices.num_unfinished or reply.weight(deltas) > _INLINE_TOKENS:
            return deltas
        if deltas:
            stream.write(reply.events(deltas))
        if choices.num_generated > self.reservation.num_reserved_tokens:
            self.reservation.grow()
        return None


class RequestPipeline:
    def __init__(
        self, models: ModelChoice, dispatcher: Dispatcher, admission: AdmissionControl, pins: FingerprintPins
    ):
        self._models = models
        self._model = models.base
        self._dispatcher = dispatcher
        self._admission = admission
        self._pins = pins
        self._bodies = BodyReader()
        self._images = RequestImages(admission)
        self._executors = {name: ThreadPoolExecutor(size, name) for name, size in _NUM_THREADS.items()}

    async def close(self, app: web.Application) -> None:
        self._images.close()
        for executor in self._executors.values():
            executor.shutdown(wait=False, cancel_futures=True)

    def local_route(self, path: str, summary: str, body_type: type[B], compute: Compute[B]) -> HttpRoute:
        """Build a route that the gateway answers by itself, without a worker."""

        async def handler(request: web.Request) -> web.Response:
            with self._admission.admit() as ticket:
                body = await self._read_body(request, ticket, body_type)
                self._models.check_name(body.model)
                tenant, executor = tenant_of(request), self._executor_for(ticket)
                pictures = await self._images.load(body, self._model.vision, ticket, tenant, executor)
                result = partial(compute, body, self._model, self._dispatcher.capacity, pictures)
                return await _run(executor, lambda: json_response(result()))

        return HttpRoute(path, summary, handler, "POST", body_type)

    async def read(self, request: web.Request, body_type: type[B]) -> B:
        """Read the body of a request that holds nothing else."""
        with self._admission.admit() as ticket:
            return await self._read_body(request, ticket, body_type)

    def generation_route(
        self, path: str, summary: str, body_type: type[S], prepare: Prepare[S], id_prefix: str
    ) -> HttpRoute:
        return self.nested_route(path, summary, body_type, lambda body, _: body, prepare, id_prefix)

    def nested_route(
        self,
        path: str,
        summary: str,
        body_type: type[B],
        unwrap: Callable[[B, BodyReader], S],
        prepare: Prepare[S],
        id_prefix: str,
    ) -> HttpRoute:
        """Build a generation route. `unwrap` takes the sampling fields out of its body."""

        async def read(request: web.Request, ticket: Ticket) -> S:
            outer = await self._read_body(request, ticket, body_type)
            if isinstance(outer, SamplingBody):
                return unwrap(outer, self._bodies)
            return await _run(self._executor_for(ticket), partial(unwrap, outer, self._bodies))

        handler = partial(self._generate, read=read, prepare=prepare, id_prefix=id_prefix)
        return HttpRoute(path, summary, handler, "POST", body_type)

    async def _generate(
        self,
        request: web.Request,
        read: Callable[[web.Request, Ticket], Awaitable[S]],
        prepare: Prepare[S],
        id_prefix: str,
    ) -> web.StreamResponse:
        with self._admission.admit() as ticket, self._models.lease() as lease:
            body = await read(request, ticket)
            if not self._models.may_learn_names:
                self._models.check_name(body.model)
            capacity = await self._dispatcher.wait_for_capacity()
            tenant, executor = tenant_of(request), self._executor_for(ticket)
            pictures = await self._images.load(body, self._model.vision, ticket, tenant, executor, capacity)
            model = await self._models.choose(body.model, lease)
            if fingerprint := self._pins.worker_fingerprint(body.system_fingerprint, model):
                lease.weights = self._dispatcher.roster.catalog.weights
            request_id = id_prefix + secrets.token_hex(12)
            context = RequestContext(request_id, tenant, model, capacity, fingerprint, pictures)
            executor = self._executor_for(ticket, compiles=body.needs_grammar)
            reply = await _run(executor, lambda: prepare(body, context))
            generation = lease.generation = reply.generation
            headers = {"X-Request-Id": generation.request_id}
            with closing(reply.choices):
                self._admission.hold_choices(ticket, len(generation.sequences))
                reservation = MemoryReservation(reply, self._admission, ticket, body.output_limit is not None)
                with self._dispatcher.running(generation, request.headers):
                    if reply.streamed:
                        return await self._stream(request, reply, reservation, headers)
                    transcript = await self._collect(reply.choices, reservation)
                return await self._respond(request, reply, transcript, headers)

    async def _collect(self, choices: Choices, reservation: MemoryReservation) -> Transcript:
        transcript = Transcript(choices.num_unfinished)
        record = _TokenRecorder(choices, transcript, reservation, self._dispatcher.stop).record
        while choices.num_unfinished:
            await self._dispatcher.read_tokens(choices.generation, record)
        return transcript

    async def _respond(
        self, request: web.Request, reply: Reply, transcript: Transcript, headers: dict[str, str]
    ) -> web.StreamResponse:
        executor = self._executors["text"] if reply.whole_weight() > _INLINE_TOKENS else None
        next_part = partial(_next_part, reply.whole(transcript))
        part = await _run(executor, next_part)
        if sum(map(len, part)) < _PART_BYTES:
            return web.Response(body=b"".join(part), headers=headers, content_type="application/json")
        response = web.StreamResponse(headers=headers | {"Content-Type": "application/json"})
        await response.prepare(request)
        while part:
            await _write_part(response, part)
            part.clear()
            part = await _run(self._executors["huge-text"], next_part)
        await response.write_eof()
        return response

    async def _stream(
        self, request: web.Request, reply: Reply, reservation: MemoryReservation, headers: dict[str, str]
    ) -> web.StreamResponse:
        choices, generation = reply.choices, reply.generation
        read_tokens, stop = self._dispatcher.read_tokens, self._dispatcher.stop
        # Hold back the status line until a worker accepts the request or sends a token, so that no refusal
        # gets a 200.
        max_wait = _OPENING_SECONDS if reply.HAS_OPENING_EVENTS else KEEP_ALIVE_SECONDS
        while True:
            deltas = await read_tokens(generation, partial(choices.read, stop=stop), max_wait)
            if deltas or generation.is_accepted:
                break
        stream = await EventStream.open(request, headers, silent_since=generation.arrival_time)
        stream.write(reply.opening_events())
        write = _TokenWriter(choices, reply, stream, reservation, stop).write
        try:
            while True:
                events = b""
                if deltas and reply.weight(deltas) > _INLINE_TOKENS:
                    # Each choice's first delta may repeat a long prompt, so one batch can be huge.
                    next_part = partial(_next_part, (reply.events([delta]) for delta in deltas))
                    while part := await _run(self._executors["text"], next_part):
                        stream.write(b"".join(part))
                        await stream.drain()
                elif deltas:
                    events = reply.events(deltas)
                if not choices.num_unfinished:
                    await stream.response.write_eof(events + reply.last_events(None))
                    return stream.response
                stream.write(events)
                reservation.grow()
                await stream.drain()
                deltas = await read_tokens(generation, write, stream.keep_alive(reply.keep_alive_events))
        except ApiError as error:
            await stream.response.write_eof(reply.last_events(error))
        return stream.response

    async def _read_body(self, request: web.Request, ticket: Ticket, body_type: type[B]) -> B:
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
        executor = self._executor_for(ticket)
        return await _run(executor, lambda: self._bodies.read(b"".join(chunks), request.charset, body_type))

    def _executor_for(self, ticket: Ticket, *, compiles: bool = False) -> ThreadPoolExecutor | None:
        """Choose the thread pool that prepares a request, or None for the event loop."""
        if compiles:
            return self._executors["large-grammar" if ticket.body_size > _LARGE_GRAMMAR_BYTES else "grammar"]
        if ticket.body_size <= _INLINE_BODY_BYTES:
            return None
        return self._executors["huge-text" if ticket.body_size > _HUGE_BODY_BYTES else "text"]


async def _write_part(response: web.StreamResponse, part: list[bytes]) -> None:
    """Write in slices, because the transport copies whatever the client has not read yet."""
    for piece in (b"".join(part[:-1]), part[-1]):
        for start in range(0, len(piece), _PART_BYTES):
            await response.write(piece[start : start + _PART_BYTES])


async def _run(executor: ThreadPoolExecutor | None, work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(executor, work) if executor else work()
