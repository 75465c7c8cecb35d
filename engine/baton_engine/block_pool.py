"""Who holds which block, and the prefix cache. Integers only: the bytes are the back end's."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A block is in use, or cached (unused, but known by its hash), or free.

    A hash stands for an entry of a table, which is one block or several. Those are held and evicted together.
    """

    def __init__(self, size: int, caching: bool = True) -> None:
        self.size = size
        self.caching = caching
        self._holders: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._free: list[int] = []
        self.touched = 0  # blocks from here on were never used
        self._by_hash: dict[bytes, Sequence[int]] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.size - self.in_use

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest known prefix."""
        found: list[int] = []
        for block_hash in hashes:
            entry = self._by_hash.get(block_hash)
            if entry is None:
                break
            found += entry
        return found

    def can_take(self, found: Sequence[int], count: int) -> bool:
        return count + sum(block in self._cached for block in found) <= self.available

    def take(self, found: Sequence[int], count: int) -> list[int]:
        """Hold the found blocks, and `count` empty ones after them."""
        for block in found:
            self._cached.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        empty = self._empty_blocks(count)
        self._holders.update(dict.fromkeys(empty, 1))
        return [*found, *empty]

    def _empty_blocks(self, count: int) -> list[int]:
        """The latest freed come first, then those never used, and last the cache's oldest."""
        blocks = self._pop_free(count)
        unused = range(self.touched, self.size)[: count - len(blocks)]
        blocks += unused
        self.touched += len(unused)
        while len(blocks) < count:
            self._unpublish(self._hash_of[next(iter(self._cached))])
            blocks += self._pop_free(count - len(blocks))
        return blocks

    def _pop_free(self, most: int) -> list[int]:
        blocks = self._free[: -most - 1 : -1]
        del self._free[len(self._free) - len(blocks) :]
        return blocks

    def publish(self, entry: Sequence[int], block_hash: bytes) -> None:
        """Offer a full entry to later sequences. Of two with one hash, and so equal, the first stays."""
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

    def forget(self) -> None:
        """Empty the prefix cache. Blocks that are in use stay with their holders."""
        self._free += self._cached
        self._cached, self._by_hash, self._hash_of = OrderedDict(), {}, {}

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that a prefix outlives its continuations
            if others := self._holders.pop(block) - 1:
                self._holders[block] = others
            elif block in self._hash_of:
                self._cached[block] = None
            else:
                self._free.append(block)

    def audit(self) -> dict[int, int]:
        """Check that every block is in exactly one state. Returns how many holders each one in use has."""
        assert sorted([*self._holders, *self._cached, *self._free]) == list(range(self.touched))
        assert {block: key for key, entry in self._by_hash.items() for block in entry} == self._hash_of
        assert self._cached.keys() == self._hash_of.keys() - self._holders.keys()
        return dict(self._holders)
