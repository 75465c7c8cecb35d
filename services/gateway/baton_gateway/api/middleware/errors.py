"""Middleware that turns every exception into a JSON error, in OpenAI's or Anthropic's format."""

import logging

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from baton_gateway.api.anthropic.reply import anthropic_error
from baton_gateway.api.http_io import json_response
from baton_gateway.errors import ApiError, StreamedRefusal, quoted
from baton_gateway.events import client_suffix
from baton_gateway.metrics.exposition import Metrics

log = logging.getLogger(__name__)

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


def _log_refusal(request: web.Request, error: ApiError) -> None:
    # Probes poll /health constantly. The error's message is not logged, as it may quote the prompt.
    level = logging.DEBUG if request.path == "/health" else logging.INFO
    cause = f"{error.code} in {quoted(error.param)}" if error.param else error.code
    which = quoted(request.path) + client_suffix(request.headers.get("X-Request-Id"))
    log.log(level, "Refused a request to %s: %d (%s)", which, error.status, cause)


def format_errors(metrics: Metrics) -> Middleware:
    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        headers = {}
        try:
            return await handler(request)
        except ApiError as raised:
            error = raised
        except web.HTTPMethodNotAllowed as raised:
            headers["Allow"] = allowed = ", ".join(sorted(raised.allowed_methods))
            error = ApiError(405, f"{quoted(request.path)} takes {allowed}.", code="method_not_allowed")
        except web.HTTPNotFound:
            message = f"There is no route {quoted(request.path)}. /openapi.json lists them."
            error = ApiError(404, message, code="unknown_route")
        except ConnectionError:
            return web.Response(status=499)  # the client has gone, so nobody reads this
        except Exception:
            if request.writer.output_size:  # too late for a status: aiohttp logs it and drops the connection
                raise
            log.exception("Failed to serve %s", quoted(request.path))
            error = ApiError(500, "The gateway failed. Its log has the cause.", code="internal_error")
        metrics.errors.labels(error.status, error.code or "").inc()
        _log_refusal(request, error)
        if isinstance(error, StreamedRefusal):
            return web.Response(body=error.events, content_type="text/event-stream")
        body = anthropic_error(error) if request.path.startswith("/v1/messages") else error.body()
        response = json_response(body, error.status, headers | _HEADERS.get(error.status, {}))
        # aiohttp drops a connection whose body was faulty, so the client must not reuse it.
        if request.content.exception() or error.code == "too_many_connections":
            response.force_close()
        return response

    return middleware
