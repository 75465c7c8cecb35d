"""Bounds on what the gateway holds at once, and its draining."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from baton_gateway.errors import ApiError, invalid

_FULL_BODIES = 32  # requests in flight may hold this many times the largest body


class Ticket:
    """What one request holds."""

    def __init__(self) -> None:
        self.choices = 0
        self.bytes = 0


class Admission:
    def __init__(self, max_choices: int, max_body_size: int):
        self.draining = False
        self._max_choices = max_choices
        self._max_body_size = max_body_size
        self._choices = 0
        self._bytes = 0
        self._idle = asyncio.Event()
        self._idle.set()

    @contextmanager
    def admit(self) -> Iterator[Ticket]:
        if self.draining:
            raise shutting_down()
        ticket = Ticket()
        self.hold_choices(ticket, 1)
        self._idle.clear()
        try:
            yield ticket
        finally:
            self._choices -= ticket.choices
            self._bytes -= ticket.bytes
            if not self._choices:
                self._idle.set()

    def hold_choices(self, ticket: Ticket, total: int) -> None:
        if total > self._max_choices:
            raise invalid("n", f"{total:,} choices exceed --max-concurrent-choices {self._max_choices}.")
        if self._choices + total - ticket.choices > self._max_choices:
            raise _overloaded(f"{self._choices - ticket.choices:,} choices are running or queued")
        self._choices += total - ticket.choices
        ticket.choices = total

    def check_body_size(self, size: int) -> None:
        if size > self._max_body_size:
            message = f"The request body is larger than --max-body-size, {self._max_body_size:,} bytes."
            raise ApiError(413, message, code="body_too_large")

    def hold_bytes(self, ticket: Ticket, more: int) -> None:
        self.check_body_size(ticket.bytes + more)
        if self._bytes + more > _FULL_BODIES * self._max_body_size:
            raise _overloaded(f"requests of {self._bytes:,} bytes are in flight")
        self._bytes += more
        ticket.bytes += more

    async def drain(self) -> None:
        """Admit nothing more, and wait for what is left."""
        self.draining = True
        await self._idle.wait()


def _overloaded(cause: str) -> ApiError:
    return ApiError(429, f"The server is full: {cause}. Try again shortly.", code="overloaded")


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="shutting_down")
