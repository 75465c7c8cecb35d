"""The scores of prompts, kept so that scoring can use the prefix cache.

Cached KV has no logits. But a score depends only on the tokens up to its own, so it is kept under their hash,
and a later prompt is computed only from where it parts from the known ones.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from baton_kernels.step import Pick
from baton_wire.messages import Sampling
from baton_wire.metadata import digest

SPAN = 16  # scores under one key
_MOST_SCORES = 2**18  # alternatives count too; about 40 MB


class Scorer:
    """One attempt's way along its prompt, a span at a time. Span `i` begins at token `i * SPAN + 1`."""

    def __init__(self, tokens: Sequence[int], reported: range, sampling: Sampling, salt: str):
        self.cursor = reported.start  # the next token to report
        self._tokens = tokens
        self._end = min(
            len(tokens), reported.stop - 1
        )  # the last report ends the attempt, so a step makes it
        self._picks: list[Pick] = []
        temperature = sampling.temperature if sampling.logprobs_mode.startswith("processed") else None
        root = [salt, tokens[0], sampling.prompt_logprobs, sampling.logprobs_mode, temperature]
        self._start, self._hash = 1 - SPAN, digest(root).encode()
        while self._start + SPAN <= self.cursor:
            self._next_span()

    @property
    def key(self) -> bytes | None:
        """Of the span that the cursor is in, if all of that is to be scored."""
        return self._hash if self._start + SPAN <= self._end else None

    def skip(self, span: Sequence[Pick]) -> list[tuple[int, Pick]]:
        """Pass over a span that is known, and return what is still to be reported of it."""
        picks = list(enumerate(span, self._start))[self.cursor - self._start :]
        self._next_span()
        self.cursor = self._start
        return picks

    def add(self, pick: Pick) -> tuple[bytes, list[Pick]] | None:
        """Take the score at the cursor. Returns the span that this completes."""
        self._picks.append(pick)
        self.cursor += 1
        if self.cursor < self._start + SPAN:
            return None
        key, picks, self._picks = self.key, self._picks, []
        self._next_span()
        return (key, picks) if key and len(picks) == SPAN else None

    def _next_span(self) -> None:
        self._start += SPAN
        tokens = array("i", self._tokens[self._start : self._start + SPAN])
        self._hash = hashlib.sha256(self._hash + tokens.tobytes()).digest()


class ScoreCache:
    def __init__(self) -> None:
        self._spans: OrderedDict[bytes, list[Pick]] = OrderedDict()  # least recently used first
        self._size = 0

    def find(self, key: bytes | None) -> list[Pick] | None:
        if key is None or key not in self._spans:
            return None
        self._spans.move_to_end(key)
        return self._spans[key]

    def keep(self, key: bytes, span: list[Pick]) -> None:
        if key not in self._spans:
            self._spans[key] = span
            self._size += _size(span)
        while self._size > _MOST_SCORES:
            self._size -= _size(self._spans.popitem(last=False)[1])


def _size(span: list[Pick]) -> int:
    return sum(1 + len(pick.top) for pick in span)
