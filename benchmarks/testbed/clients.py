"""Clients that a test can watch, and cut off, while their answers are under way."""

import json
import math
import socket
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any
from urllib.parse import urlsplit

import httpx

from benchmarks.testbed.answers import Answer, Prompt, body, headers_of, path_of
from benchmarks.testbed.fleet import TIMEOUT_SECONDS, Fleet, Json


def read_into(answers: Sequence[Answer], lines: Iterable[str]) -> Iterator[Json]:
    """Add a stream's tokens to the answer of each choice, and yield each chunk."""
    for line in lines:
        if line == "data: [DONE]":
            return
        if line.startswith("data: "):
            chunk = json.loads(line.removeprefix("data: "))
            assert "error" not in chunk, chunk
            for choice in chunk["choices"]:
                answers[choice["index"]].add(choice)
            yield chunk
    raise AssertionError("the stream was cut off")


class Stream:
    """A streamed answer, read on its own thread. It disconnects after `leave_after` tokens, if set."""

    def __init__(
        self,
        fleet: Fleet,
        prompt: Prompt,
        *,
        leave_after: int | None = None,
        tenant: str | None = None,
        **fields: Any,
    ) -> None:
        self.so_far = Answer([], [])
        self.request_id = ""  # known from the first chunk
        self.first_chunk_time = math.inf
        self._failure: Exception | None = None
        request = body(fleet, prompt, stream=True, **fields)
        call = fleet.http.stream("POST", path_of(prompt), json=request, headers=headers_of(tenant))
        self._thread = threading.Thread(target=self._read, args=[call, leave_after], daemon=True)
        self._thread.start()

    def _read(self, call: AbstractContextManager[httpx.Response], leave_after: int | None) -> None:
        try:
            with call as response:
                assert response.status_code == 200, response.read()
                for chunk in read_into([self.so_far], response.iter_lines()):
                    if not self.request_id:
                        self.request_id, self.first_chunk_time = chunk["id"], time.monotonic()
                    if leave_after and len(self.so_far.tokens) >= leave_after:
                        return
        except Exception as failure:
            self._failure = failure

    @property
    def ended(self) -> bool:
        return not self._thread.is_alive()

    def answer(self) -> Answer:
        self._thread.join(TIMEOUT_SECONDS)
        assert self.ended, f"the stream hangs after {len(self.so_far.tokens)} tokens"
        if self._failure:
            raise self._failure
        return self.so_far


def sent(fleet: Fleet, prompt: Prompt, **fields: Any) -> socket.socket:
    """Send a request, and return its socket with nothing read from it."""
    url, content = urlsplit(fleet.url), json.dumps(body(fleet, prompt, **fields)).encode()
    client = socket.create_connection((url.hostname, url.port or 80), timeout=TIMEOUT_SECONDS)
    client.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b"
        % (len(content), content)
    )
    return client
