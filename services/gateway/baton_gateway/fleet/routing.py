"""Tracks which prompt prefixes each worker has probably cached, for cache-aware routing."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile

from baton_wire.cache_key import CacheKey
from baton_wire.images import PromptImage

_TOKENS_PER_KEY = 32
_MAX_KEYS = 65_536


def prefix_keys(tokens: list[int], cache_key: CacheKey, images: Iterable[PromptImage] = ()) -> list[int]:
    """Return a chained hash for each full span of tokens. They are hints, so a collision costs only time."""
    key, keys = hash(cache_key), []
    digests: dict[int, str] = {}  # of the images that begin in each span
    for placed in images:
        start = placed.start - placed.start % _TOKENS_PER_KEY
        digests[start] = digests.get(start, "") + placed.image.digest
    for start in range(0, len(tokens) - _TOKENS_PER_KEY + 1, _TOKENS_PER_KEY):
        key = hash((key, digests.get(start), *tokens[start : start + _TOKENS_PER_KEY]))
        keys.append(key)
    return keys


class PrefixTracker:
    """An LRU set of the prefixes sent to a worker, as many as its KV pool could hold."""

    def __init__(self, pool_tokens: int):
        self._capacity = max(0, min(pool_tokens // _TOKENS_PER_KEY, _MAX_KEYS))
        self._keys: OrderedDict[int, None] = OrderedDict()

    def hit_ratio(self, keys: list[int]) -> float:
        return sum(1 for _ in takewhile(self._keys.__contains__, keys)) / len(keys) if keys else 0.0

    def remember(self, keys: list[int]) -> None:
        for key in reversed(keys):  # so that the end of a prompt is evicted first, as in the KV pool
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._capacity:
            self._keys.popitem(last=False)
