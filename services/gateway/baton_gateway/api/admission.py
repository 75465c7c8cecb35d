"""Admission control: caps the choices and memory that requests in flight hold, and drains at shutdown."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from baton_gateway.errors import ApiError, invalid

MIN_REQUEST_MEMORY = 2**30  # bytes that all the requests in flight may hold together
REQUEST_MEMORY_IN_BODIES = 64  # or this many times --max-body-size, if that is more
LARGE_REQUEST_MEMORY = 8 * 2**20  # a request above this may not use the last quarter of the memory
LARGE_REQUEST_CHOICES = 16  # a request above this may not use the last sixteenth of the choices


@dataclass
class Ticket:
    """The share of the gateway's capacity that one request holds."""

    num_choices: int = 0
    body_size: int = 0
    memory: int = 0  # in bytes


class AdmissionControl:
    def __init__(self, max_choices: int, max_body_size: int):
        self.draining = False
        self._max_choices = max_choices
        self._max_body_size = max_body_size
        self._max_memory = max(MIN_REQUEST_MEMORY, REQUEST_MEMORY_IN_BODIES * max_body_size)
        self._max_large_memory = self._max_memory * 3 // 4  # so that large requests never shut out small ones
        self._num_choices = 0
        self._memory = 0
        self._trim_cache: Callable[[int], None] | None = None
        self._idle = asyncio.Event()
        self._idle.set()

    def lend_spare_memory(self, trim_cache: Callable[[int], None]) -> None:
        """Let a cache use what no request holds. `trim_cache` is told how much that is, whenever it falls."""
        self._trim_cache = trim_cache

    @contextmanager
    def admit(self) -> Iterator[Ticket]:
        if self.draining:
            raise shutting_down_error()
        ticket = Ticket()
        self.hold_choices(ticket, 1)
        self._idle.clear()
        try:
            yield ticket
        finally:
            self._num_choices -= ticket.num_choices
            self._memory -= ticket.memory
            if not self._num_choices:
                self._idle.set()

    def hold_choices(self, ticket: Ticket, total: int) -> None:
        if total > self._max_choices:
            raise invalid("n", f"{total:,} choices exceed --max-concurrent-choices {self._max_choices}.")
        others = self._num_choices - ticket.num_choices
        reserved_for_small = self._max_choices // 16 if others and total > LARGE_REQUEST_CHOICES else 0
        if others + total > self._max_choices - reserved_for_small:
            raise _overloaded(f"{others:,} choices are running or queued")
        self._num_choices, ticket.num_choices = others + total, total

    def check_body_size(self, size: int) -> None:
        if size > self._max_body_size:
            message = f"The request body is larger than --max-body-size, {self._max_body_size:,} bytes."
            raise ApiError(413, message, code="body_too_large")

    def hold_body(self, ticket: Ticket, num_bytes: int) -> None:
        ticket.body_size += num_bytes
        self.check_body_size(ticket.body_size)
        self.hold_memory(ticket, ticket.body_size)

    def hold_memory(self, ticket: Ticket, total: int, *, running: bool = False) -> None:
        """Set the bytes that a request holds. One that is `running` may use the reserve for small ones."""
        if total > self._max_large_memory:
            raise invalid(
                None,
                f"The request would hold {total >> 20:,} MiB in the gateway, but the limit is "
                f"{self._max_large_memory >> 20:,} MiB. Ask for fewer prompts, choices, alternatives or "
                "output tokens at a time, or raise --max-body-size.",
                "request_too_large",
            )
        others = self._memory - ticket.memory
        limit = self._max_memory if running or total <= LARGE_REQUEST_MEMORY else self._max_large_memory
        if total > ticket.memory and others + total > limit:
            raise _overloaded(f"other requests hold {others >> 20:,} MiB, and this one needs {total >> 20:,}")
        self._memory, ticket.memory = others + total, total
        if self._trim_cache:
            self._trim_cache(self._max_memory - self._memory)

    async def drain(self) -> None:
        """Refuse new requests, and wait for the running ones to end."""
        self.draining = True
        await self._idle.wait()


def _overloaded(cause: str) -> ApiError:
    return ApiError(429, f"The server is full: {cause}. Try again shortly.", code="overloaded")


def shutting_down_error() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="shutting_down")
