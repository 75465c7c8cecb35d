"""Which tenant sent a request. Tenants share no cached KV, scores or drafts."""

from aiohttp import web


def tenant_of(request: web.Request) -> str:
    """A server without keys has one tenant, whose name is empty."""
    return str(request.get("tenant", ""))
