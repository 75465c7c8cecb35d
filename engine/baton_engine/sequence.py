"""One line of tokens, and how much of its KV exists."""

import hashlib
from array import array
from dataclasses import dataclass, field

from baton_wire.metadata import Regime, digest


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    block_size: int
    fingerprint: str
    salt: str
    regime: Regime
    # Tokens [cursor, final) are still to be scored or drawn. With neither, only the KV is wanted.
    cursor: int | None = None
    final: int | None = None
    boundary: int | None = None  # the longest prefix that the `short` regime serves
    background: bool = False  # runs only when nothing else can

    blocks: list[int] = field(default_factory=list)
    computed: int = 0
    receiving: bool = False  # another worker is computing the next blocks
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def goal(self) -> int:
        """How many tokens have to be computed, as things stand."""
        return self.within_reach(len(self.tokens))

    def within_reach(self, end: int) -> int:
        """No token is computed after the last that gives an output, or beyond the regime."""
        end = end if self.final is None else min(end, self.final - 1)
        return min(end, self.boundary) if self.boundary is not None and self.regime == "short" else end

    @property
    def silent(self) -> int:
        """How many leading tokens need no logits. Their KV may come from the cache, or from elsewhere."""
        return len(self.tokens) if self.cursor is None else self.cursor - 1

    @property
    def blocks_wanted(self) -> int:
        return -(-self.goal // self.block_size)

    def hashes(self, blocks: int) -> list[bytes]:
        """Of the first full blocks. Each covers the tokens to its end, and all that their KV depends on."""
        while (done := len(self._hashes)) < blocks:
            if done:
                parent = b"block:" + self._hashes[-1]
            else:
                root = {"fingerprint": self.fingerprint, "regime": self.regime, "salt": self.salt}
                parent = b"first:" + digest(root).encode()
            tokens = array("I", self.tokens[done * self.block_size : (done + 1) * self.block_size])
            self._hashes.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return self._hashes[:blocks]

    def hash_through(self, end: int) -> str:
        """The chained hash of tokens [0, end), where `end` closes a block."""
        return self.hashes(end // self.block_size)[-1].hex()

    def enter(self, regime: Regime) -> None:
        assert not self.blocks
        self.regime = regime
        self._hashes = []
