"""Checks API keys, and identifies the tenant of a request. Tenants share no cached KV, scores or drafts.

Each API key is a tenant, and `X-Tenant-Id` subdivides it. The key is always part of a tenant's identity, so
no value of the header reaches another key's cache.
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
    """Keys are compared by their digests, so that the time of a lookup reveals nothing about them."""
    return hashlib.sha256(key.strip().encode(errors="surrogateescape")).hexdigest()


def _given_digests(request: web.Request) -> list[str]:
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    return [
        _digest(bearer if scheme.lower() == "bearer" else ""),
        _digest(request.headers.get("X-Api-Key", "")),
    ]


def _valid_key_digest(request: web.Request) -> str | None:
    """Return the digest of the request's API key, or None if it has no valid one."""
    if not (valid := request.app.get(_KEY_DIGESTS)):
        return None
    return next((key for key in _given_digests(request) if key in valid), None)


def require_key(app: web.Application, keys: Sequence[str], metrics_keys: Sequence[str], page: Page) -> None:
    metrics_digests = set(map(_digest, metrics_keys))

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path == "/health" or _valid_key_digest(request):
            return await handler(request)
        if request.path == "/metrics" and metrics_digests.intersection(_given_digests(request)):
            return await handler(request)
        if request.path == "/" and "text/html" in request.headers.get("Accept", ""):
            response = page.response(401)  # the page holds no data, and asks for the key
            response.headers["WWW-Authenticate"] = "Bearer"
            return response
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
        raise ApiError(401, message, code="invalid_api_key")

    app[_KEY_DIGESTS] = [_digest(key) for key in keys]
    app.middlewares.append(middleware)


def tenant_of(request: web.Request) -> str:
    """Identify the tenant. Every copy of the header counts, since a proxy may add one to the client's."""
    return json.dumps([_valid_key_digest(request), *request.headers.getall(_TENANT_HEADER, ())])


def require_operator(request: web.Request) -> None:
    """Refuse an action that affects all tenants, unless it comes with the first key and names no tenant."""
    keys = request.app.get(_KEY_DIGESTS)
    if _TENANT_HEADER in request.headers or (keys and _valid_key_digest(request) != keys[0]):
        message = (
            f"{request.path} affects every tenant. Send it without {_TENANT_HEADER}, and with the first "
            "--api-key if the server has keys."
        )
        if request.path == "/reset_prefix_cache":
            message += " To start from an empty cache yourself, use a new cache_salt."
        raise ApiError(403, message, code="operator_only")
