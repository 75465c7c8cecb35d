"""Middleware that turns every exception into a JSON error, in OpenAI's or Anthropic's format."""

import logging

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from baton_gateway.api.anthropic.reply import anthropic_error
from baton_gateway.api.pipeline import json_response
from baton_gateway.errors import ApiError, StreamedRefusal, quoted
from baton_gateway.events import Events

log = logging.getLogger(__name__)

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


def format_errors(events: Events) -> Middleware:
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
        events.on_refused(error, request.path, request.headers.get("X-Request-Id"))
        if isinstance(error, StreamedRefusal):
            return web.Response(body=error.events, content_type="text/event-stream")
        body = anthropic_error(error) if request.path.startswith("/v1/messages") else error.body()
        response = json_response(body, error.status, headers | _HEADERS.get(error.status, {}))
        # aiohttp drops a connection whose body was faulty, so the client must not reuse it.
        if request.content.exception() or error.code == "too_many_connections":
            response.force_close()
        return response

    return middleware
