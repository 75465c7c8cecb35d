"""One line of tokens, and how much of its KV exists."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from baton_engine.scheduling.tail import Tail
from baton_engine.speculation import Drafter
from baton_wire.metadata import Regime, digest


class State(Enum):
    WAITING = auto()  # for blocks: it is new, was preempted, or has changed its regime
    RECEIVING = auto()  # holds blocks, which another worker is filling
    RUNNING = auto()  # holds blocks, and steps fill them
    ENDED = auto()


class Prompt:
    """The tokens that several choices begin with, and what follows from them alone."""

    def __init__(
        self,
        tokens: Iterable[int],
        request: str,
        salt: str,
        fingerprint: str,
        block_size: int,
        ordinal: int = 0,
    ):
        self.tokens = array("i", tokens)
        self.ordinal = ordinal  # how many equal prompts come before it in the request
        self.request = request
        self.salt = salt
        self.block_size = block_size
        self.hashes: defaultdict[Regime, list[bytes]] = defaultdict(list)  # as far as they were needed
        self._root = {"fingerprint": fingerprint, "salt": salt}

    def root(self, regime: Regime) -> bytes:
        """All that KV depends on besides the tokens."""
        return digest(self._root | {"regime": regime}).encode()

    @cached_property
    def token_digest(self) -> bytes:
        return hashlib.sha256(self.tokens).digest()

    @cached_property
    def token_set(self) -> frozenset[int]:
        return frozenset(self.tokens)

    @cached_property
    def distinct_tokens(self) -> "array[int]":
        return array("i", self.token_set)


@dataclass(eq=False, slots=True)
class Sequence:
    """A prompt and its output. Tokens [cursor, final) are still to be reported: scored if given, else drawn.

    Without that range only the prompt's KV is wanted.
    """

    prompt: Prompt
    regime: Regime
    cursor: int | None = None
    final: int | None = None
    output: list[int] = field(default_factory=list)
    boundary: int | None = None  # the longest prefix that the `short` regime serves
    background: bool = False  # runs only when nothing else can
    drafter: Drafter | None = None

    state: State = State.WAITING
    blocks: list[int] = field(default_factory=list)
    tail: Tail | None = None  # in a model with windows or a recurrent state
    computed: int = 0
    in_flight: int = 0  # tokens after those, which a running step computes while the next is planned
    block_size: int = field(init=False)
    length: int = field(init=False)
    goal: int = field(init=False)  # how many tokens have to be computed, as things stand
    arrival: int = 0  # its place in line
    last_step: int = 0
    _hashes: list[bytes] = field(default_factory=list)  # of the blocks that are not all prompt

    def __post_init__(self) -> None:
        self.block_size = self.prompt.block_size
        self.length = len(self.prompt.tokens) + len(self.output)
        self.goal = self.within_reach(self.length)

    @property
    def holds_blocks(self) -> bool:
        return self.state is State.RUNNING or self.state is State.RECEIVING

    @property
    def silent(self) -> int:
        """How many leading tokens need no logits. Their KV may come from the cache, or from elsewhere."""
        return self.length if self.cursor is None else self.cursor - 1

    @property
    def behind(self) -> int:
        """How many tokens are left for steps that have yet to start."""
        return self.goal - self.computed - self.in_flight

    @property
    def blocks_wanted(self) -> int:
        return -(-self.goal // self.block_size)

    @property
    def blocks_held(self) -> int:
        """Of all its tables, like the next two."""
        return len(self.blocks) + (self.tail.held if self.tail else 0)

    @property
    def may_lack_blocks(self) -> bool:
        """A quick check, which rules out most streams in most steps."""
        goal, tail = self.goal, self.tail
        return goal > len(self.blocks) * self.block_size or (tail is not None and goal > tail.room)

    @property
    def blocks_lacking(self) -> int:
        """For its next step."""
        full = max(0, self.blocks_wanted - len(self.blocks))
        stepping = self.tail and self.state is State.RUNNING and self.computed < self.goal
        if self.tail and stepping:
            return full + self.tail.lacking(self.computed, self.in_flight, self.goal)
        return full

    def blocks_after(self, more: int) -> int:
        """The most that it will want once it has drawn that many more tokens."""
        entries = -(
            -(self.goal if self.final is None else self.within_reach(self.length + more)) // self.block_size
        )
        return entries + (self.tail.most(entries) if self.tail else 0)

    def within_reach(self, end: int) -> int:
        """No token is computed after the last that gives an output, or beyond the regime."""
        if self.final is not None and end >= self.final:
            end = self.final - 1
        return min(end, self.boundary) if self.boundary is not None and self.regime == "short" else end

    def tokens(self, start: int, end: int) -> list[int]:
        given = len(self.prompt.tokens)
        if start >= given:
            return self.output[start - given : end - given]
        return self.prompt.tokens[start:end].tolist() + self.output[: max(0, end - given)]

    def append(self, token: int) -> None:
        self.output.append(token)
        self.length += 1
        self.goal = self.within_reach(self.length)

    def take_off(self, end: int, draws: bool) -> None:
        """Let the next step be planned as if the one that reaches `end` had ended."""
        self.in_flight = end - self.computed
        if draws and end == self.length:
            self.goal = self.within_reach(end + 1)

    def land(self) -> None:
        self.in_flight, self.goal = 0, self.within_reach(self.length)

    def block_hash(self, index: int) -> bytes:
        """Of a full block. It covers the tokens to the block's end, and all that their KV depends on."""
        size, shared = self.block_size, self.prompt.hashes[self.regime]
        in_prompt = len(self.prompt.tokens) // size
        while (done := len(shared) + len(self._hashes)) <= index:
            parent = (
                b"block:" + (self._hashes or shared)[-1]
                if done
                else b"first:" + self.prompt.root(self.regime)
            )
            tokens = array("i", self.tokens(done * size, (done + 1) * size))
            (shared if done < in_prompt else self._hashes).append(
                hashlib.sha256(parent + tokens.tobytes()).digest()
            )
        return shared[index] if index < in_prompt else self._hashes[index - in_prompt]

    def hash_through(self, end: int) -> str:
        """The chained hash of tokens [0, end), where `end` closes a block."""
        return self.block_hash(end // self.block_size - 1).hex()

    def enter(self, regime: Regime) -> None:
        assert self.state is State.WAITING
        self.regime = regime
        self.goal = self.within_reach(self.length)
        self._hashes = []
