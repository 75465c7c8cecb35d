"""Which tenant sent a request. Tenants share no cached KV, scores or drafts.

Each API key is a tenant, and `X-Tenant-Id` divides it further. The key is always part of a tenant's
identity, so no value of the header leads to another key's cache.
"""

import hashlib
import json
from collections.abc import Sequence

from aiohttp import web
from aiohttp.typedefs import Handler

from baton_gateway.errors import ApiError
from baton_gateway.page.document import Page

_TENANT_HEADER = "X-Tenant-Id"
_KEY_DIGESTS = web.AppKey("key_digests", list[str])


def _digest(key: str) -> str:
    """Looked up in place of the key, so that the time taken says nothing about the key."""
    return hashlib.sha256(key.strip().encode(errors="surrogateescape")).hexdigest()


def _key_of(request: web.Request) -> str | None:
    """The digest of the server's key that the request carries, if it carries one."""
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    given = (bearer if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", ""))
    return next((one for one in map(_digest, given) if one in request.app.get(_KEY_DIGESTS, ())), None)


def require_key(app: web.Application, keys: Sequence[str], page: Page) -> None:
    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path == "/health" or _key_of(request):
            return await handler(request)
        if request.path == "/" and "text/html" in request.headers.get("Accept", ""):
            response = page.response(401)  # it holds no data, and asks for the key
            response.headers["WWW-Authenticate"] = "Bearer"
            return response
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
        raise ApiError(401, message, code="invalid_api_key")

    app[_KEY_DIGESTS] = [_digest(key) for key in keys]
    app.middlewares.append(middleware)


def tenant_of(request: web.Request) -> str:
    """Every copy of the header counts, in case a proxy adds its own and leaves the client's in place."""
    return json.dumps([_key_of(request), *request.headers.getall(_TENANT_HEADER, ())])


def require_operator(request: web.Request) -> None:
    """Refuse an action that affects all tenants, unless it comes with the first key and names no tenant."""
    keys = request.app.get(_KEY_DIGESTS)
    if _TENANT_HEADER in request.headers or (keys and _key_of(request) != keys[0]):
        message = (
            f"{request.path} affects every tenant. Send it without {_TENANT_HEADER}, and with the first "
            "--api-key if the server has keys. To start from an empty cache yourself, use a new cache_salt."
        )
        raise ApiError(403, message, code="operator_only")
