"""The answers that a worker gave earlier, as a source of drafts: agents repeat their edits and tool calls.

A draft that comes true shows in the answer's speed. So answers are kept apart by cache key, as KV blocks are.
"""

import sys
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from baton_wire.cache_key import CacheKey

END_OF_ANSWER = chr(sys.maxunicode)  # beyond every vocabulary

_MAX_TOKENS_PER_KEY = 65_536  # which bounds the time of a search
_MAX_BYTES = 16 * 2**20
_BYTES_PER_TOKEN, _BYTES_PER_KEY = 4, 512


def as_text(tokens: Sequence[int]) -> str:
    """Spell each token as one character, because `str.rfind` is fast and needs no index."""
    return array("I", tokens).tobytes().decode("utf-32-le", "surrogatepass")


def _size(text: str) -> int:
    return _BYTES_PER_KEY + _BYTES_PER_TOKEN * len(text) if text else 0


class EarlierAnswers:
    """The latest answers under each cache key. The key that has been silent for longest is evicted first."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._texts: OrderedDict[CacheKey, str] = OrderedDict()

    def text(self, key: CacheKey) -> str:
        """Return the key's answers, oldest first, each followed by `END_OF_ANSWER`."""
        return self._texts.get(key, "")

    def add(self, key: CacheKey, tokens: Sequence[int]) -> None:
        before = self._texts.pop(key, "")
        self._texts[key] = after = (before + (as_text(tokens) + END_OF_ANSWER))[-_MAX_TOKENS_PER_KEY:]
        self.num_bytes += _size(after) - _size(before)
        while self.num_bytes > self._max_bytes:
            self.num_bytes -= _size(self._texts.popitem(last=False)[1])
