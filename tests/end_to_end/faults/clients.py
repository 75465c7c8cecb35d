"""Clients that a test can watch, and cut off, while their answers are under way."""

import json
import socket
import threading
from urllib.parse import urlsplit

from tests.answers import Answer, body
from tests.fleet import PATIENCE_SECONDS


def read_into(answers, lines):
    """Add a stream's tokens to the answer of each choice, and yield after each chunk."""
    for line in lines:
        if line == "data: [DONE]":
            return
        if line.startswith("data: "):
            chunk = json.loads(line.removeprefix("data: "))
            assert "error" not in chunk, chunk
            for choice in chunk["choices"]:
                answers[choice["index"]].tokens.extend(choice["token_ids"])
                answers[choice["index"]].logprobs.extend(choice["logprobs"]["token_logprobs"])
            yield
    raise AssertionError("the stream was cut off")


class Stream:
    """Reads on a thread of its own. With `leave_after`, it hangs up once it has that many tokens."""

    def __init__(self, fleet, prompt, *, leave_after=None, **fields):
        self.so_far = Answer([], [])
        self._failure = None
        request = body(fleet, prompt, stream=True, **fields)
        self._thread = threading.Thread(target=self._read, args=[fleet, request, leave_after], daemon=True)
        self._thread.start()

    def _read(self, fleet, request, leave_after):
        try:
            with fleet.http.stream("POST", "/v1/completions", json=request) as response:
                assert response.status_code == 200, response.read()
                for _ in read_into([self.so_far], response.iter_lines()):
                    if leave_after and len(self.so_far.tokens) >= leave_after:
                        return
        except Exception as failure:
            self._failure = failure

    @property
    def ended(self):
        return not self._thread.is_alive()

    def answer(self):
        self._thread.join(PATIENCE_SECONDS)
        assert self.ended, f"the stream hangs after {len(self.so_far.tokens)} tokens"
        if self._failure:
            raise self._failure
        return self.so_far


def sent(fleet, prompt, **fields):
    """A socket on which a request has been sent, and nothing read."""
    url, content = urlsplit(fleet.url), json.dumps(body(fleet, prompt, **fields)).encode()
    client = socket.create_connection((url.hostname, url.port), timeout=PATIENCE_SECONDS)
    client.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b"
        % (len(content), content)
    )
    return client
