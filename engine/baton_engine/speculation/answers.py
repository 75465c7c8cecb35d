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
_BYTES_PER_TOKEN, _BYTES_PER_PIECE, _BYTES_PER_KEY = 4, 96, 512
_MAX_PIECES = 32  # joining copies all of a key's text, so it waits for a search, or for this many answers


def as_text(tokens: Sequence[int]) -> str:
    """Spell each token as one character, because `str.rfind` is fast and needs no index."""
    return array("I", tokens).tobytes().decode("utf-32-le", "surrogatepass")


def _size(pieces: list[str]) -> int:
    return _BYTES_PER_PIECE * len(pieces) + _BYTES_PER_TOKEN * sum(map(len, pieces))


class EarlierAnswers:
    """The latest answers under each cache key. The key that has been silent for longest is evicted first."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._pieces: OrderedDict[CacheKey, list[str]] = OrderedDict()

    def text(self, key: CacheKey) -> str:
        """Return the key's answers, oldest first, each followed by `END_OF_ANSWER`."""
        pieces = self._pieces.get(key, [""])
        if len(pieces) > 1:
            self._join(pieces)
        return pieces[0]

    def add(self, key: CacheKey, tokens: Sequence[int]) -> None:
        pieces = self._pieces.setdefault(key, [])
        self._pieces.move_to_end(key)
        piece = as_text(tokens[1 - _MAX_TOKENS_PER_KEY :]) + END_OF_ANSWER
        self.num_bytes += _size([piece]) + (0 if pieces else _BYTES_PER_KEY)
        pieces.append(piece)
        if len(pieces) > _MAX_PIECES:
            self._join(pieces)
        while self.num_bytes > self._max_bytes:
            self.num_bytes -= _BYTES_PER_KEY + _size(self._pieces.popitem(last=False)[1])

    def _join(self, pieces: list[str]) -> None:
        self.num_bytes -= _size(pieces)
        pieces[:] = ["".join(pieces)[-_MAX_TOKENS_PER_KEY:]]
        self.num_bytes += _size(pieces)
