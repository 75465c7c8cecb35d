"""The gateway's state of one request, and the hand-over of its tokens to the HTTP handler.

The classes that every token passes through have slots, here and in `api/`. Hundreds of streams do not fit in
a core's cache, so a token costs more in cache misses than in instructions, and slots save one per object.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar

from baton_gateway.errors import ApiError
from baton_gateway.fleet.routing import prefix_keys
from baton_gateway.fleet.stopwatch import Stopwatch
from baton_wire.cache_key import CacheKey
from baton_wire.images import PromptImage
from baton_wire.messages import Choice, Phase, Sampling
from baton_wire.scheduling import DEFAULT_CLASS, SchedulingClass
from baton_wire.tokens import Token

if TYPE_CHECKING:
    from baton_gateway.tracing import RequestTrace

T = TypeVar("T")
TokenArrivals = list[tuple["SequenceState", Token]]
ReadTokens = Callable[[TokenArrivals], T | None]


@dataclass(slots=True)
class _Reader:
    """A handler that waits in `Generation.read_tokens`."""

    read: ReadTokens[Any]
    future: asyncio.Future[Any]


class PromptGroup:
    """One prompt and its `n` choices, which run on the same worker to share its KV."""

    def __init__(
        self, generation: "Generation", index: int, prompt: list[int], max_tokens: int, ordinal: int
    ):
        self.prompt = prompt
        self.ordinal = ordinal  # how many equal prompts come before it in the request
        self.max_tokens = max_tokens
        self.prefix_keys = prefix_keys(prompt, generation.cache_key, generation.images)
        self.scores: list[Token] = []  # the prompt's logprobs from its second token on, if requested
        first = index * generation.n
        self.sequences = [SequenceState(generation, self, first + choice) for choice in range(generation.n)]

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.max_tokens

    def startable_sequences(self) -> list["SequenceState"]:
        """Return the choices that need an attempt. While the first scores the prompt, the others wait."""
        sequences = self.sequences[:1] if self.sequences[0].next_index < len(self.prompt) else self.sequences
        return [sequence for sequence in sequences if not (sequence.is_done or sequence.attempt_id)]


class SequenceState:
    """One choice of one prompt, with everything that a new attempt needs to resume it."""

    __slots__ = (
        "attempt_id", "generation", "group", "index", "is_done", "is_interrupted", "last_token_at",
        "next_index", "num_attempts", "num_resends", "output", "prompt", "sampling", "scores", "stopwatch",
    )  # fmt: skip

    def __init__(self, generation: "Generation", group: PromptGroup, index: int):
        self.generation = generation
        self.group = group
        self.index = index
        self.prompt = group.prompt
        self.sampling = generation.sampling
        self.scores = group.scores
        self.output: list[int] = []
        # The position of the next token from a worker. Scoring a prompt starts at its second token.
        self.next_index = 1 if generation.score_prompts and index % generation.n == 0 else len(self.prompt)
        self.attempt_id: str | None = None  # of the attempt that is running now
        self.num_attempts = 0
        self.num_resends = 0  # attempts that it lost to missing messages since its last token
        self.is_interrupted = False  # its attempt was lost, and the next has not started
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
    """One request as the workers run it: its prompts, a `max_tokens` for each, and their choices."""

    __slots__ = (
        "_cached_tokens", "arrival_time", "cache_key", "client_id", "error", "fingerprint", "groups",
        "has_first_token", "has_lost_worker", "images", "is_accepted", "is_paused", "n", "num_cached_tokens",
        "num_prompt_tokens", "pinned_fingerprint", "prompts", "reader", "request_id", "sampling",
        "scheduling", "score_prompts", "sequences", "trace", "ttft_phases", "unread_tokens",
        "wake_interval", "worker_addresses",
    )  # fmt: skip

    def __init__(
        self,
        request_id: str,
        prompts: list[list[int]],
        max_tokens: list[int],
        sampling: Sampling,
        *,
        n: int = 1,
        cache_key: CacheKey,
        scheduling: SchedulingClass = DEFAULT_CLASS,
        score_prompts: bool = False,
        pinned_fingerprint: str | None = None,
        images: tuple[PromptImage, ...] = (),
    ):
        self.request_id = request_id
        self.prompts = prompts
        self.images = images  # of its only prompt
        self.num_prompt_tokens = sum(map(len, prompts))
        self.sampling = sampling
        self.n = n
        self.cache_key = cache_key
        self.scheduling = scheduling
        self.score_prompts = score_prompts
        self.pinned_fingerprint = pinned_fingerprint
        self.arrival_time = time.monotonic()
        ordinals: defaultdict[tuple[int, ...], Iterator[int]] = defaultdict(count)
        self.groups = [
            PromptGroup(self, index, prompt, limit, next(ordinals[tuple(prompt)]))
            for index, (prompt, limit) in enumerate(zip(prompts, max_tokens, strict=True))
        ]
        self.sequences = [sequence for group in self.groups for sequence in group.sequences]
        self.fingerprint = pinned_fingerprint  # of the workers that may run it
        self.is_accepted = False  # by a worker, so it can no longer be refused
        self.has_first_token = False  # if so, its fingerprint can no longer change
        self.is_paused = False
        self.has_lost_worker = False  # at any time, so the poison detector follows its progress
        self.error: ApiError | None = None
        self._cached_tokens: dict[SequenceState, int] = {}  # prefix-cache hits, by each prompt's first choice
        self.num_cached_tokens = 0  # their sum
        self.unread_tokens: TokenArrivals = []
        self.reader: _Reader | None = None  # set only while `read_tokens` waits
        self.wake_interval = 1  # the reader is woken at every so many positions, and at a choice's end

        # These are for the request's trace, and its line in the log.
        self.trace: RequestTrace | None = None
        self.client_id: str | None = None
        self.worker_addresses: dict[str, None] = {}
        self.ttft_phases: dict[Phase, float] | None = None  # the time to its first token (TTFT), by phase

    @property
    def has_begun(self) -> bool:
        """Whether a worker is running it or has sent a token. Either ties it to that worker's fingerprint."""
        return self.has_first_token or any(sequence.attempt_id for sequence in self.sequences)

    @property
    def num_context_tokens(self) -> int:
        return sum(len(each.prompt) + len(each.output) for each in self.sequences if not each.is_done)

    def record_cache_hit(self, sequence: SequenceState, num_tokens: int) -> None:
        self.num_cached_tokens += num_tokens - self._cached_tokens.get(sequence, 0)
        self._cached_tokens[sequence] = num_tokens

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        wake_readers([self])

    async def read_tokens(self, read: ReadTokens[T], max_wait: float | None) -> T | None:
        """Pass the unread tokens to `read`, and return its result. An error is raised only after the tokens.

        If there are none, wait up to `max_wait` seconds. During the wait the event loop calls `read` with
        each step's tokens until it returns a result. That is far cheaper than waking a task.
        """
        if self.unread_tokens:
            tokens, self.unread_tokens = self.unread_tokens, []
            return read(tokens)
        if self.error:
            raise self.error
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T | None] = loop.create_future()

        def time_out() -> None:
            if not future.done():
                future.set_result(None)

        self.reader = _Reader(read, future)
        timer = None if max_wait is None else loop.call_later(max_wait, time_out)
        try:
            return await future
        finally:
            self.reader = None
            if timer:
                timer.cancel()


def wake_readers(generations: Iterable[Generation]) -> None:
    """Have the waiting readers take their unread tokens or their error, all in one event-loop callback."""
    asyncio.get_running_loop().call_soon(_run_readers, generations)


def _run_readers(generations: Iterable[Generation]) -> None:
    for generation in generations:
        reader = generation.reader
        if reader is None or reader.future.done():
            continue
        tokens, generation.unread_tokens = generation.unread_tokens, []
        try:
            if tokens and (result := reader.read(tokens)) is not None:
                reader.future.set_result(result)
            elif generation.error:
                raise generation.error
        except Exception as error:
            reader.future.set_exception(error)
