"""Decides which web pages may call the API: Baton's own, and those of `--allowed-origins`.

CORS alone only hides the response. A form or a `no-cors` fetch would still run, so other origins get a 403.
"""

from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler

from baton_gateway.errors import ApiError, quoted


def _is_from_another_origin(request: web.Request) -> bool:
    headers = request.headers
    origin, site = headers.get("Origin"), headers.get("Sec-Fetch-Site")
    if origin is None:
        follows_link = request.method == "GET" and headers.get("Sec-Fetch-Dest") == "document"
        return site in ("same-site", "cross-site") and not follows_link
    if site is not None:  # set by the browser, so it holds whatever a proxy does to `Host`
        return site != "same-origin"
    # Browsers omit Sec-Fetch-Site over plain HTTP to another machine. Baton's page sends X-Baton-Page, which
    # a foreign page could do only after a preflight.
    own_hosts = (headers.get("Host"), headers.get("X-Forwarded-Host"))
    return origin.partition("://")[2] not in filter(None, own_hosts) and "X-Baton-Page" not in headers


class CorsPolicy:
    def __init__(self, allowed: Collection[str]):
        self._allowed = allowed

    def _allows(self, request: web.Request) -> bool:
        return "*" in self._allowed or request.headers.get("Origin", "").lower() in self._allowed

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        origin = request.headers.get("Origin")
        if not self._allows(request) and _is_from_another_origin(request):
            which = f"The origin {quoted(origin)}" if origin else "A page of another origin"
            message = f"{which} may not call this server. If the page is yours, see --allowed-origins."
            raise ApiError(403, message, code="origin_not_allowed")
        if request.method == "OPTIONS" and origin and self._allows(request):
            headers = {
                "Access-Control-Allow-Methods": "GET, POST",
                "Access-Control-Allow-Headers": "*, Authorization",  # `*` does not cover Authorization
                "Access-Control-Max-Age": "600",
            }
            return web.Response(headers=headers)
        return await handler(request)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        if (origin := request.headers.get("Origin")) and self._allows(request):
            response.headers["Access-Control-Allow-Origin"] = "*" if "*" in self._allowed else origin
            response.headers["Access-Control-Expose-Headers"] = "X-Request-Id, Retry-After"
