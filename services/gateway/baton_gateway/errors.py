"""The error that a client gets, and helpers to word one."""

from collections.abc import Sequence
from typing import Any, TypeVar

T = TypeVar("T")

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_LISTED_NAMES = 20


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None):
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


class StreamedRefusal(ApiError):
    """A refusal that the client's API reports as a stream of `events` with a 200, and not by its status."""

    def __init__(self, error: ApiError, events: bytes):
        super().__init__(error.status, error.message, param=error.param, code=error.code)
        self.events = events


def invalid(param: str | None, message: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, message, param=param, code=code)


def required(value: T | None, param: str) -> T:
    if value is None:
        raise invalid(param, f"{param} is required.", "missing_required_parameter")
    return value


def unknown_model_error(name: str, served: Sequence[str]) -> ApiError:
    listed = ", ".join(map(repr, served[:_LISTED_NAMES]))
    message = (
        f"The model {quoted(name)} is not served here. This server has {listed}, and --served-model-name can "
        "add names."
    )
    return ApiError(404, message, param="model", code="model_not_found")


def quoted(text: str, limit: int = 80) -> str:
    """Quote a client's text for an error or a log, on one line and cut to `limit` characters."""
    return repr(text[:limit]) + ("..." if len(text) > limit else "")
