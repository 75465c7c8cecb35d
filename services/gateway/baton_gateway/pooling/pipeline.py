"""Takes one request to an embedder or a reranker from its body to its response."""

import secrets
from collections.abc import Callable, Sequence
from typing import TypeVar

from aiohttp import web

from baton_gateway.api.admission import AdmissionControl, Ticket
from baton_gateway.api.directory import Directory
from baton_gateway.api.http_io import HttpIo, run_on
from baton_gateway.api.memory import PARSING_BYTES_PER_BYTE
from baton_gateway.api.middleware.tenants import tenant_of
from baton_gateway.api.openapi import HttpRoute
from baton_gateway.deployment import Task
from baton_gateway.errors import invalid
from baton_gateway.pooling import routes
from baton_gateway.pooling.encoding import TOKEN_BYTES
from baton_gateway.pooling.routes import PoolingBody, PoolingContext, PoolingReply
from baton_wire.metadata import digest
from baton_wire.scheduling import SchedulingClass

P = TypeVar("P", bound=PoolingBody)

# Up to these sizes, encoding a response on the event loop is faster than handing it to a thread.
_INLINE_ROWS = 32
_INLINE_VALUES = 8192
_MAX_REPEATED_LENGTH = 2**26
_SCORING: Sequence[Task] = ("rerank", "embed")  # an embedder scores by the similarity of its vectors


class PoolingPipeline:
    def __init__(self, directory: Directory, admission: AdmissionControl, io: HttpIo) -> None:
        self._directory = directory
        self._admission = admission
        self._io = io
        embed = routes.EmbeddingsBody, routes.prepare_embeddings
        rerank, score = (routes.RerankBody, routes.prepare_rerank), (routes.ScoreBody, routes.prepare_score)
        self.routes = [
            self._route("/v1/embeddings", "Turn texts into vectors", *embed, "embd-", ["embed"]),
            *(
                self._route(path, "Rank documents for a query", *rerank, "rerank-", _SCORING)
                for path in ("/v1/rerank", "/v2/rerank", "/rerank")
            ),
            *(
                self._route(path, "Score pairs of texts", *score, "score-", _SCORING)
                for path in ("/score", "/v1/score")
            ),
        ]

    def _route(
        self,
        path: str,
        summary: str,
        body_type: type[P],
        prepare: Callable[[P, PoolingContext], PoolingReply],
        id_prefix: str,
        tasks: Sequence[Task],
    ) -> HttpRoute:
        async def handler(request: web.Request) -> web.StreamResponse:
            with self._admission.admit() as ticket:
                body = await self._io.read_body(request, ticket, body_type)
                encoder = self._directory.encoder(body.model, tasks)
                if encoder.dispatcher.capacity is None:  # a pin can be compared only once a worker is known
                    await encoder.dispatcher.wait_for_worker(None)
                pinned = encoder.pins.worker_fingerprint(body.system_fingerprint)
                target = await encoder.dispatcher.wait_for_worker(pinned)
                context = PoolingContext(
                    id_prefix + secrets.token_hex(12),
                    SchedulingClass(digest(tenant_of(request)), body.priority),
                    encoder.model,
                    encoder.model.processor(target.max_length),
                    target.fingerprint,
                )
                encoding, pieces = await self._prepare(ticket, body, lambda: prepare(body, context))
                await encoder.dispatcher.run(encoding, request.headers)
                is_small = encoding.num_sequences <= _INLINE_ROWS and encoding.rows.size <= _INLINE_VALUES
                headers = {"X-Request-Id": encoding.request_id}
                return await self._io.respond(request, pieces, headers, is_small=is_small)

        return HttpRoute(path, summary, handler, "POST", body_type)

    async def _prepare(
        self, ticket: Ticket, body: PoolingBody, prepare: Callable[[], PoolingReply]
    ) -> PoolingReply:
        """Tokenize a request. A small body can make millions of tokens, so they are counted beforehand."""
        if (repeated := body.repeated_length) > _MAX_REPEATED_LENGTH:
            raise invalid("documents", "The query is too long for this many documents. Send fewer at a time.")
        for_body = ticket.body_size * PARSING_BYTES_PER_BYTE
        self._admission.hold_memory(ticket, for_body + repeated * TOKEN_BYTES)
        reply = await run_on(self._io.executor_for(ticket, repeated_length=repeated), prepare)
        self._admission.hold_memory(ticket, for_body + reply.encoding.memory)
        return reply
