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
from baton_wire.cache_key import CacheKey
from baton_wire.messages import Choice, Phase, Sampling
from baton_wire.tokens import Token

T = TypeVar("T")
TokenArrivals = list[tuple["SequenceState", Token]]


class PromptGroup:
    """A prompt and its choices, which share a worker."""

    def __init__(
        self, generation: "Generation", number: int, prompt: list[int], max_tokens: int, ordinal: int
    ):
        self.prompt = prompt
        self.ordinal = ordinal  # how many equal prompts come before it in the request
        self.max_tokens = max_tokens
        self.prefix_keys = prefix_keys(prompt, generation.cache_key)
        self.scores: list[Token] = []  # of the prompt's tokens after the first, if they were asked for
        first = number * generation.n
        self.sequences = [SequenceState(generation, self, first + choice) for choice in range(generation.n)]

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.max_tokens

    def startable_sequences(self) -> list["SequenceState"]:
        """The first choice scores the prompt for all, and the others wait for that."""
        scoring = self.sequences[0].next_index < len(self.prompt)
        return [
            one for one in self.sequences[: 1 if scoring else None] if not (one.is_done or one.attempt_id)
        ]


class SequenceState:
    """One choice of one prompt. It holds all that a new attempt needs to carry on."""

    def __init__(self, generation: "Generation", group: PromptGroup, index: int):
        self.generation = generation
        self.group = group
        self.index = index
        self.prompt = group.prompt
        self.sampling = generation.sampling
        self.scores = group.scores
        self.output: list[int] = []
        self.next_index = 1 if generation.score_prompts and index % generation.n == 0 else len(self.prompt)
        self.attempt_id: str | None = None  # the live one
        self.num_attempts = 0
        self.num_resends = 0  # attempts that lost messages have cost it since its last token
        self.is_interrupted = False  # lost its worker, and has no other yet
        self.is_done = False
        self.stopwatch = Stopwatch(generation.arrival_time)
        self.last_token_at: float | None = None

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output

    def begin_attempt(self) -> Choice:
        self.num_attempts += 1
        self.attempt_id = f"{self.generation.request_id}.{self.index}.{self.num_attempts}"
        score_from = self.next_index if self.next_index < len(self.prompt) else None
        return Choice(self.attempt_id, self.index % self.generation.n, tuple(self.output), score_from)


class Generation:
    def __init__(
        self,
        request_id: str,
        prompts: list[list[int]],
        max_tokens: list[int],
        sampling: Sampling,
        *,
        n: int = 1,
        cache_key: CacheKey,
        score_prompts: bool = False,
        pinned_fingerprint: str | None = None,
    ):
        """`max_tokens` has an entry for each prompt. Only workers of the fingerprint `pinned` may run it."""
        self.request_id = request_id
        self.prompts = prompts
        self.sampling = sampling
        self.n = n
        self.cache_key = cache_key
        self.score_prompts = score_prompts
        self.pinned_fingerprint = pinned_fingerprint
        self.arrival_time = time.monotonic()
        ordinals: defaultdict[tuple[int, ...], Iterator[int]] = defaultdict(count)
        self.groups = [
            PromptGroup(self, number, prompt, limit, next(ordinals[tuple(prompt)]))
            for number, (prompt, limit) in enumerate(zip(prompts, max_tokens, strict=True))
        ]
        self.sequences = [sequence for group in self.groups for sequence in group.sequences]
        self.fingerprint = pinned_fingerprint  # digest of the workers that may run it
        self.is_accepted = False  # by a worker, so no refusal is to come
        self.has_first_token = False  # a token has arrived, so the fingerprint can no longer change
        self.is_paused = False
        self.has_lost_worker = False  # at some time, so it may have to prove that it was not the cause
        self.error: ApiError | None = None
        self.cached_tokens: dict[SequenceState, int] = {}  # of each prompt, as its first choice found them
        self.unread_tokens: TokenArrivals = []
        self.wake_reader: Callable[[], object] | None = None  # set only while `take` waits

        # For its line in the log.
        self.client_id: str | None = None
        self.worker_addresses: dict[str, None] = {}
        self.ttft_phases: dict[Phase, float] | None = None  # for its first token

    @property
    def has_begun(self) -> bool:
        """Whether a worker runs it or has answered, which ties it to that worker's fingerprint."""
        return self.has_first_token or any(sequence.attempt_id for sequence in self.sequences)

    @property
    def num_context_tokens(self) -> int:
        """The tokens that its unfinished choices attend to."""
        return sum(len(one.prompt) + len(one.output) for one in self.sequences if not one.is_done)

    def deliver(self, sequence: SequenceState, token: Token) -> None:
        if self.wake_reader and not self.unread_tokens:
            self.wake_reader()
        self.unread_tokens.append((sequence, token))

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        if self.wake_reader:
            self.wake_reader()

    async def read_tokens(
        self, read: Callable[[TokenArrivals], T | None], max_wait: float | None
    ) -> T | None:
        """Give `read` the tokens that have arrived, and return its result. An error comes after the tokens.

        If none has arrived, wait for up to `max_wait` seconds. Meanwhile the event loop calls `read` with
        each step's tokens until it returns something, which costs far less than waking a task for each.
        """
        if self.unread_tokens:
            tokens, self.unread_tokens = self.unread_tokens, []
            return read(tokens)
        if self.error:
            raise self.error
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[T | None] = loop.create_future()

        def hand_over() -> None:
            if outcome.done():
                return
            tokens, self.unread_tokens = self.unread_tokens, []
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
