"""Echoes the client's `X-Request-Id` on every response, as vLLM does."""

import re

from aiohttp import web

_ECHOED = re.compile(r"[ -~]{1,256}")  # any other value might not survive in a header


async def echo_request_id(request: web.Request, response: web.StreamResponse) -> None:
    if _ECHOED.fullmatch(client_id := request.headers.get("X-Request-Id", "")):
        response.headers["X-Request-Id"] = client_id
