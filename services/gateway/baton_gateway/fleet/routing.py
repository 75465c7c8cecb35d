"""Which worker gets a prompt: one that has probably cached it, unless that one is much busier."""

import time
from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile
from typing import Protocol, TypeVar

from baton_wire.cache_key import CacheKey

_SPAN = 32  # tokens a key
_MAX_KEYS = 65_536


def prefix_keys(tokens: list[int], cache_key: CacheKey) -> list[int]:
    """A chained key for each whole span. They are hints, so a collision costs only time."""
    key, keys = hash(cache_key), []
    for start in range(0, len(tokens) - _SPAN + 1, _SPAN):
        key = hash((key, *tokens[start : start + _SPAN]))
        keys.append(key)
    return keys


class PrefixMemory:
    """The prefixes last sent to a worker, as many as its pool could hold."""

    def __init__(self, pool_tokens: int):
        self._capacity = max(0, min(pool_tokens // _SPAN, _MAX_KEYS))
        self._keys: OrderedDict[int, None] = OrderedDict()

    def share(self, keys: list[int]) -> float:
        return sum(1 for _ in takewhile(self._keys.__contains__, keys)) / len(keys) if keys else 0.0

    def remember(self, keys: list[int]) -> None:
        for key in reversed(keys):  # tails are forgotten first, as in the pool
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._capacity:
            self._keys.popitem(last=False)


class Candidate(Protocol):
    prefixes: PrefixMemory
    last_chosen: float

    @property
    def load(self) -> int: ...


C = TypeVar("C", bound=Candidate)


def cost(load: int, cached_share: float) -> float:
    """A worker with the whole prompt is preferred to one with none of it, up to about twice the load."""
    return (load + 2) * (2 - cached_share)


def choose(candidates: Sequence[C], keys: list[int]) -> C:
    """Pick the cheapest, taking turns among equals, and note that it now has the prefixes of these keys."""
    if len(candidates) == 1:
        return candidates[0]
    best = min(candidates, key=lambda one: (cost(one.load, one.prefixes.share(keys)), one.last_chosen))
    best.prefixes.remember(keys)
    best.last_chosen = time.monotonic()
    return best
