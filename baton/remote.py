"""A small blocking HTTP client, for the commands that talk to a running server."""

import http.client
import json
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from baton_config.settings import setting
from baton_gateway.settings import api_keys
from baton_wire.sockets import Address


@dataclass(frozen=True)
class RemoteSettings:
    api_key: str | None = setting(
        None, "one of the server's keys, if it has any", parse=lambda text: api_keys(text)[0], secret=True
    )


class RemoteError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # the HTTP status, or None if the failure was no HTTP error

    @property
    def is_refusal(self) -> bool:
        """Whether the server rejected the request as invalid or unsupported, as opposed to failing."""
        return self.status in (400, 404, 405, 413, 422, 501)


def server_url(text: str) -> str:
    """Parse a server's base URL. The scheme is optional, and a trailing `/v1` is dropped."""
    url = text if "://" in text else f"http://{text}"
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query:
            return url.rstrip("/").removesuffix("/v1")
    except ValueError:
        pass
    raise ValueError(f"expected a URL such as http://127.0.0.1:8000, got {text!r}")


@dataclass(frozen=True)
class Remote:
    url: str
    api_key: str | None = field(default=None, repr=False)
    timeout: float = 10

    def status(self) -> dict[str, Any]:
        """Fetch `/status`, or return an empty one while the server does not answer."""
        try:
            return dict(self.call("/status"))
        except RemoteError:
            return {}

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Send a GET, or a POST if there is a body, and return the JSON response."""
        request = urllib.request.Request(self.url + path, None if body is None else json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        if self.api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self.api_key}")
        # A proxy in the environment cannot reach this host's loopback.
        is_local = Address(urlsplit(self.url).hostname or "", 0).is_loopback
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))
        try:
            with opener.open(request, timeout=self.timeout) as response:
                answer = response.read()
        except urllib.error.HTTPError as error:
            raise RemoteError(f"{path} answered {error.code}: {_explanation(error)}", error.code) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise RemoteError(f"No answer from {self.url}{path}: {getattr(error, 'reason', error)}") from None
        try:
            return json.loads(answer)
        except ValueError:
            raise RemoteError(f"{self.url}{path} did not answer with JSON") from None


def _explanation(error: urllib.error.HTTPError) -> str:
    if error.code == 401:
        return "give the server's key with --api-key or BATON_API_KEY"
    try:
        return str(json.load(error)["error"]["message"])[:300]
    except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException):
        return str(error.reason)
