"""Checks the `Host` header, to stop DNS rebinding.

A site can point its own name at 127.0.0.1, and the browser then treats Baton as part of that site. Only the
`Host` header reveals this.
"""

import ipaddress
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from functools import lru_cache

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from baton_gateway.errors import ApiError, quoted

# Nobody can register these. The last two are how a container names the machine that it runs on.
_LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")


@lru_cache(maxsize=64)
def _is_allowed(host: str, patterns: tuple[str, ...]) -> bool:
    name = re.sub(r":[0-9]*\Z", "", host).lower().removesuffix(".")
    try:
        ipaddress.ip_address(name.removeprefix("[").removesuffix("]"))
    except ValueError:
        return any(fnmatchcase(name, pattern) for pattern in patterns)
    return True  # an IP address cannot be rebound


def require_host(names: Collection[str]) -> Middleware:
    patterns = (*_LOCAL_NAMES, *names)

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        if (host := request.headers.get("Host")) and not _is_allowed(host, patterns):
            message = (
                f"This server does not answer to the name {quoted(host)}. "
                "If the name is yours, such as a proxy's, add it to --allowed-hosts."
            )
            raise ApiError(403, message, code="host_not_allowed")
        return await handler(request)

    return middleware
