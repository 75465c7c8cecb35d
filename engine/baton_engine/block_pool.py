"""Who holds which block, and the prefix cache. Integers only: the bytes are the back end's."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence


class BlockPool:
    """A block is in use, or cached (unused, but known by its hash), or free."""

    def __init__(self, size: int, caching: bool = True) -> None:
        self.size = size
        self.caching = caching
        self._holders: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._free: list[int] = []
        self.touched = 0  # blocks from here on were never used
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.size - self.in_use

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest known prefix."""
        found = []
        for block_hash in hashes:
            block = self._by_hash.get(block_hash)
            if block is None:
                break
            found.append(block)
        return found

    def can_take(self, found: Sequence[int], count: int) -> bool:
        return count + sum(block in self._cached for block in found) <= self.available

    def take(self, found: Sequence[int], count: int) -> list[int]:
        """Hold the found blocks, and `count` empty ones after them."""
        for block in found:
            self._cached.pop(block, None)
        blocks = [*found, *(self._empty_block() for _ in range(count))]
        for block in blocks:
            self._holders[block] = self._holders.get(block, 0) + 1
        return blocks

    def _empty_block(self) -> int:
        if self._free:
            return self._free.pop()
        if self.touched < self.size:
            self.touched += 1
            return self.touched - 1
        block, _ = self._cached.popitem(last=False)
        del self._by_hash[self._hash_of.pop(block)]
        return block

    def publish(self, block: int, block_hash: bytes) -> None:
        """Offer a full block to later sequences. Of two with one hash, and so equal, the first stays."""
        if self.caching and block_hash not in self._by_hash:
            self._by_hash[block_hash] = block
            self._hash_of[block] = block_hash

    def withdraw(self, published: Mapping[bytes, int]) -> None:
        """Take these blocks out of the prefix cache, if they are still there."""
        for block_hash, block in published.items():
            if self._by_hash.get(block_hash) == block:
                del self._by_hash[block_hash], self._hash_of[block]
                if block in self._cached:
                    del self._cached[block]
                    self._free.append(block)

    def forget(self) -> None:
        """Empty the prefix cache. Blocks that are in use stay with their holders."""
        self._free += self._cached
        self._cached, self._by_hash, self._hash_of = OrderedDict(), {}, {}

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that a prefix outlives its continuations
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._hash_of:
                self._cached[block] = None
            else:
                self._free.append(block)

    def audit(self) -> dict[int, int]:
        """Check that every block is in exactly one state. Returns how many holders each one in use has."""
        assert sorted([*self._holders, *self._cached, *self._free]) == list(range(self.touched))
        assert {block: block_hash for block_hash, block in self._by_hash.items()} == self._hash_of
        assert self._cached.keys() == self._hash_of.keys() - self._holders.keys()
        return dict(self._holders)
