"""One request's tokens, on their way from decode workers to the handler that waits for them."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import TypeVar

from baton_gateway.errors import ApiError
from baton_gateway.fleet.routing import prefix_keys
from baton_gateway.fleet.stopwatch import Stopwatch
from baton_wire.messages import Choice, Phase, Sampling
from baton_wire.tokens import Token

T = TypeVar("T")
Arrivals = list[tuple["Sequence", Token]]


class Group:
    """A prompt and its choices, which share a worker."""

    def __init__(
        self, generation: "Generation", number: int, prompt: list[int], max_tokens: int, ordinal: int
    ):
        self.prompt = prompt
        self.ordinal = ordinal  # how many equal prompts come before it in the request
        self.max_tokens = max_tokens
        self.keys = prefix_keys(prompt, generation.salt)
        self.scores: list[Token] = []  # of the prompt's tokens after the first, if they were asked for
        first = number * generation.n
        self.sequences = [Sequence(generation, self, first + choice) for choice in range(generation.n)]

    @property
    def final_length(self) -> int:
        return len(self.prompt) + self.max_tokens

    def startable(self) -> list["Sequence"]:
        """The first choice scores the prompt for all, and the others wait for that."""
        scoring = self.sequences[0].next_index < len(self.prompt)
        return [one for one in self.sequences[: 1 if scoring else None] if not (one.done or one.attempt)]


class Sequence:
    """One choice of one prompt. It holds all that a new attempt needs to carry on."""

    def __init__(self, generation: "Generation", group: Group, index: int):
        self.generation = generation
        self.group = group
        self.index = index
        self.prompt = group.prompt
        self.sampling = generation.sampling
        self.scores = group.scores
        self.output: list[int] = []
        self.next_index = 1 if generation.score_prompts and index % generation.n == 0 else len(self.prompt)
        self.attempt: str | None = None  # the live one
        self.attempts = 0
        self.resends = 0  # attempts that lost messages have cost it since its last token
        self.interrupted = False  # lost its worker, and has no other yet
        self.done = False
        self.stopwatch = Stopwatch(generation.arrived)
        self.last_token_at: float | None = None

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output

    def begin_attempt(self) -> Choice:
        self.attempts += 1
        self.attempt = f"{self.generation.request}.{self.index}.{self.attempts}"
        score_from = self.next_index if self.next_index < len(self.prompt) else None
        return Choice(self.attempt, self.index % self.generation.n, tuple(self.output), score_from)


class Generation:
    def __init__(
        self,
        request: str,
        prompts: list[list[int]],
        max_tokens: list[int],
        sampling: Sampling,
        *,
        n: int = 1,
        salt: str = "",
        score_prompts: bool = False,
        pinned: str | None = None,
    ):
        """`max_tokens` has an entry for each prompt. Only workers of the fingerprint `pinned` may run it."""
        self.request = request
        self.prompts = prompts
        self.sampling = sampling
        self.n = n
        self.salt = salt
        self.score_prompts = score_prompts
        self.pinned = pinned
        self.arrived = time.monotonic()
        ordinals: defaultdict[tuple[int, ...], Iterator[int]] = defaultdict(count)
        self.groups = [
            Group(self, number, prompt, limit, next(ordinals[tuple(prompt)]))
            for number, (prompt, limit) in enumerate(zip(prompts, max_tokens, strict=True))
        ]
        self.sequences = [sequence for group in self.groups for sequence in group.sequences]
        self.fingerprint = pinned  # digest of the workers that may run it
        self.accepted = False  # by a worker, so no refusal is to come
        self.started = False  # a token has arrived, so the fingerprint can no longer change
        self.paused = False
        self.lost_worker = False  # at some time, so it may have to prove that it was not the cause
        self.error: ApiError | None = None
        self.cached_tokens: dict[Sequence, int] = {}  # of each prompt, as its first choice found them
        self.unread: Arrivals = []
        self.wake_reader: Callable[[], object] | None = None  # set only while `take` waits

        # For its line in the log.
        self.client_id: str | None = None
        self.workers: dict[str, None] = {}
        self.waited: dict[Phase, float] | None = None  # for its first token

    @property
    def has_begun(self) -> bool:
        """Whether a worker runs it or has answered, which ties it to that worker's fingerprint."""
        return self.started or any(sequence.attempt for sequence in self.sequences)

    @property
    def size(self) -> int:
        """The tokens that its unfinished choices attend to."""
        return sum(len(one.prompt) + len(one.output) for one in self.sequences if not one.done)

    def deliver(self, sequence: Sequence, token: Token) -> None:
        if self.wake_reader and not self.unread:
            self.wake_reader()
        self.unread.append((sequence, token))

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        if self.wake_reader:
            self.wake_reader()

    async def take(self, read: Callable[[Arrivals], T | None], max_wait: float | None) -> T | None:
        """Give `read` the tokens that have arrived, and return its result. An error comes after the tokens.

        If none has arrived, wait for up to `max_wait` seconds. Meanwhile the event loop calls `read` with
        each step's tokens until it returns something, which costs far less than waking a task for each.
        """
        if self.unread:
            tokens, self.unread = self.unread, []
            return read(tokens)
        if self.error:
            raise self.error
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[T | None] = loop.create_future()

        def hand_over() -> None:
            if outcome.done():
                return
            tokens, self.unread = self.unread, []
            try:
                if tokens and (result := read(tokens)) is not None:
                    outcome.set_result(result)
                elif self.error:
                    raise self.error
            except Exception as error:
                outcome.set_exception(error)

        def time_out() -> None:
            if not outcome.done():
                outcome.set_result(None)

        self.wake_reader = partial(loop.call_soon, hand_over)
        timer = None if max_wait is None else loop.call_later(max_wait, time_out)
        try:
            return await outcome
        finally:
            self.wake_reader = None
            if timer:
                timer.cancel()
