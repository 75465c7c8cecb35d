"""Takes one request to a language model from its body to its response."""

import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from aiohttp import web

from baton_gateway.api.admission import AdmissionControl, Ticket
from baton_gateway.api.body import B, BodyReader
from baton_gateway.api.choices import Choices, TokenDelta
from baton_gateway.api.directory import Directory
from baton_gateway.api.event_stream import KEEP_ALIVE_SECONDS, EventStream
from baton_gateway.api.http_io import HttpIo, json_response, next_part, run_on
from baton_gateway.api.memory import MemoryReservation
from baton_gateway.api.middleware.tenants import tenant_of
from baton_gateway.api.openapi import HttpRoute
from baton_gateway.api.reply import Reply, StreamableReply
from baton_gateway.api.request_images import RequestImages
from baton_gateway.api.sampling import RequestContext, SamplingBody
from baton_gateway.api.transcript import Transcript
from baton_gateway.deployment import EncoderDeployment
from baton_gateway.errors import ApiError
from baton_gateway.fleet.dispatcher import Capacity, Dispatcher
from baton_gateway.fleet.generation import SequenceState, TokenArrivals
from baton_gateway.images.pictures import Picture
from baton_gateway.model import ServedModel
from baton_gateway.pooling.model import PoolingModel

S = TypeVar("S", bound=SamplingBody)
Prepare = Callable[[S, RequestContext], Reply]
Compute = Callable[[B, ServedModel, Capacity | None, Sequence[Picture]], Any]

_INLINE_TOKENS = 512  # up to this many, encoding on the event loop is faster than a hand-over to a thread
_OPENING_SECONDS = 0.25  # how long a stream's opening events wait for its first token, which knows the usage
# Tokens that nobody waits for are read this many at a time, which saves most of the calls and cache misses.
_UNSTREAMED_BATCH = 16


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
    reply: StreamableReply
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
    def __init__(self, directory: Directory, admission: AdmissionControl, io: HttpIo):
        self._directory = directory
        self._admission = admission
        self._io = io
        self._images = RequestImages(admission)

    async def close(self, app: web.Application) -> None:
        self._images.close()

    def local_route(
        self,
        path: str,
        summary: str,
        body_type: type[B],
        compute: Compute[B],
        for_encoder: Callable[[B, PoolingModel, Capacity | None], Any] | None = None,
    ) -> HttpRoute:
        """Build a route that the gateway answers by itself, without a worker."""

        async def handler(request: web.Request) -> web.Response:
            with self._admission.admit() as ticket:
                body = await self._io.read_body(request, ticket, body_type)
                tenant, executor = tenant_of(request), self._io.executor_for(ticket)
                named = self._directory.find(body.model, "generate", "embed", "rerank")
                if for_encoder and isinstance(named, EncoderDeployment):
                    result = partial(for_encoder, body, named.model, named.dispatcher.capacity)
                else:
                    model = self._directory.generator(body.model).model
                    pictures = await self._images.load(body, model.vision, ticket, tenant, executor)
                    result = partial(compute, body, model, named.dispatcher.capacity, pictures)
                return await run_on(executor, lambda: json_response(result()))

        return HttpRoute(path, summary, handler, "POST", body_type)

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
            outer = await self._io.read_body(request, ticket, body_type)
            if isinstance(outer, SamplingBody):
                return unwrap(outer, self._io.bodies)
            return await run_on(self._io.executor_for(ticket), partial(unwrap, outer, self._io.bodies))

        handler = partial(self._generate, read=read, prepare=prepare, id_prefix=id_prefix)
        return HttpRoute(path, summary, handler, "POST", body_type)

    async def _generate(
        self,
        request: web.Request,
        read: Callable[[web.Request, Ticket], Awaitable[S]],
        prepare: Prepare[S],
        id_prefix: str,
    ) -> web.StreamResponse:
        with self._admission.admit() as ticket, ExitStack() as held:
            body = await read(request, ticket)
            await self._directory.learn_names(body.model)
            generator = self._directory.generator(body.model)
            dispatcher, versions = generator.dispatcher, generator.versions.choice
            lease = held.enter_context(versions.lease())
            capacity = await dispatcher.wait_for_capacity()
            tenant, executor = tenant_of(request), self._io.executor_for(ticket)
            request_id = id_prefix + secrets.token_hex(12)
            try:
                pictures = await self._images.load(
                    body, generator.model.vision, ticket, tenant, executor, capacity
                )
                model = await versions.choose(body.model, lease)
                if fingerprint := generator.pins.worker_fingerprint(body.system_fingerprint, model):
                    lease.weights = dispatcher.roster.catalog.weights
                context = RequestContext(request_id, tenant, model, capacity, fingerprint, pictures)
                executor = self._io.executor_for(ticket, compiles=body.needs_grammar)
                reply = await run_on(executor, lambda: prepare(body, context))
            except ApiError as error:
                raise body.refusal(error, request_id, body.model or generator.model.name) from None
            generation = lease.generation = reply.generation
            headers = {"X-Request-Id": generation.request_id}
            with closing(reply.choices):
                if lease.abort:
                    raise lease.abort
                self._admission.hold_choices(ticket, len(generation.sequences))
                reservation = MemoryReservation(reply, self._admission, ticket, body.output_limit is not None)
                with dispatcher.running(generation, request.headers):
                    if isinstance(reply, StreamableReply) and reply.streamed:
                        return await self._stream(request, dispatcher, reply, reservation, headers)
                    transcript = await _collect(dispatcher, reply.choices, reservation)
                is_small = reply.whole_weight() <= _INLINE_TOKENS
                return await self._io.respond(request, reply.whole(transcript), headers, is_small=is_small)

    async def _stream(
        self,
        request: web.Request,
        dispatcher: Dispatcher,
        reply: StreamableReply,
        reservation: MemoryReservation,
        headers: dict[str, str],
    ) -> web.StreamResponse:
        choices, generation = reply.choices, reply.generation
        read_tokens, stop = dispatcher.read_tokens, dispatcher.stop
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
                    read_part = partial(next_part, (reply.events([delta]) for delta in deltas))
                    while part := await run_on(self._io.text_executor, read_part):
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


async def _collect(dispatcher: Dispatcher, choices: Choices, reservation: MemoryReservation) -> Transcript:
    generation, transcript = choices.generation, Transcript(choices.num_unfinished)
    # A stop string must cancel its choice at once, and unread alternatives would take uncounted memory.
    if not (choices.has_stop_strings or generation.sampling.logprobs):
        generation.wake_interval = max(1, _UNSTREAMED_BATCH // len(generation.sequences))
    record = _TokenRecorder(choices, transcript, reservation, dispatcher.stop).record
    while choices.num_unfinished:
        await dispatcher.read_tokens(generation, record)
    return transcript
