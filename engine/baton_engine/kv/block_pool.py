"""The pool of KV blocks and its prefix cache. It handles block ids only: the back end has the bytes."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """Each block is in use, cached (unused, but known by its hash) or free.

    A hash stands for an entry of a block table, which is one block or several that are evicted together.
    """

    def __init__(self, size: int, caching: bool = True) -> None:
        self.size = size
        self.caching = caching
        self._ref_counts: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._free: list[int] = []
        self.num_touched = 0  # the blocks from this id on have never been used
        self._by_hash: dict[bytes, Sequence[int]] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_in_use(self) -> int:
        return len(self._ref_counts)

    @property
    def num_available(self) -> int:
        return self.size - self.num_in_use

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the blocks for the longest run of known hashes."""
        found: list[int] = []
        for block_hash in hashes:
            entry = self._by_hash.get(block_hash)
            if entry is None:
                break
            found += entry
        return found

    def can_take(self, found: Sequence[int], count: int) -> bool:
        return count + sum(block in self._cached for block in found) <= self.num_available

    def take(self, found: Sequence[int], count: int) -> list[int]:
        """Take a reference to each found block, and to `count` empty ones that follow them in the result."""
        for block in found:
            self._cached.pop(block, None)
            self._ref_counts[block] = self._ref_counts.get(block, 0) + 1
        empty = self._empty_blocks(count) if count else []
        self._ref_counts.update(dict.fromkeys(empty, 1))
        return [*found, *empty]

    def _empty_blocks(self, count: int) -> list[int]:
        """Prefer the blocks freed last, then those never used, and only then evict from the prefix cache."""
        blocks = self._pop_free(count)
        unused = range(self.num_touched, self.size)[: count - len(blocks)]
        blocks += unused
        self.num_touched += len(unused)
        while len(blocks) < count:
            self._unpublish(self._hash_of[next(iter(self._cached))])
            blocks += self._pop_free(count - len(blocks))
        return blocks

    def _pop_free(self, most: int) -> list[int]:
        blocks = self._free[: -most - 1 : -1]
        del self._free[len(self._free) - len(blocks) :]
        return blocks

    def publish(self, entry: Sequence[int], block_hash: bytes) -> None:
        """Put a full entry in the prefix cache. If its hash is there already, the earlier entry stays."""
        if self.caching and block_hash not in self._by_hash:
            self._by_hash[block_hash] = entry
            for block in entry:
                self._hash_of[block] = block_hash

    def withdraw(self, entry: Sequence[int], block_hash: bytes) -> None:
        """Take an entry out of the prefix cache, if it is still there."""
        if self._by_hash.get(block_hash) == entry:
            self._unpublish(block_hash)

    def _unpublish(self, block_hash: bytes) -> None:
        entry = self._by_hash.pop(block_hash)
        for block in entry:
            del self._hash_of[block]
        if entry[0] in self._cached:
            for block in entry:
                del self._cached[block]
            self._free += entry

    def reset_prefix_cache(self) -> None:
        """Forget every hash. Blocks that are in use stay with their sequences."""
        self._free += self._cached
        self._cached, self._by_hash, self._hash_of = OrderedDict(), {}, {}

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that a prefix outlives its continuations
            if others := self._ref_counts.pop(block) - 1:
                self._ref_counts[block] = others
            elif block in self._hash_of:
                self._cached[block] = None
            else:
                self._free.append(block)
