"""Lets pages from `--allowed-origins` call the API from a browser."""

from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler


def allow_origins(app: web.Application, origins: Collection[str]) -> None:
    def allowed(request: web.Request) -> bool:
        return "Origin" in request.headers and ("*" in origins or request.headers["Origin"] in origins)

    @web.middleware
    async def answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not (request.method == "OPTIONS" and allowed(request)):
            return await handler(request)
        headers = {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": "*, Authorization",  # the star stands for every other
            "Access-Control-Max-Age": "600",
        }
        return web.Response(headers=headers)

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        if allowed(request):
            response.headers["Access-Control-Allow-Origin"] = (
                "*" if "*" in origins else request.headers["Origin"]
            )
            response.headers["Access-Control-Expose-Headers"] = "X-Request-Id, Retry-After"

    app.middlewares.insert(0, answer_preflight)  # before the API key, which a preflight never carries
    app.on_response_prepare.append(add_headers)
