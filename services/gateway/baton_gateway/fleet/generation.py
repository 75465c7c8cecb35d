"""One request's tokens, on their way from decode workers to the handler that waits for them."""

import asyncio
import dataclasses
import time

from baton_gateway.errors import ApiError
from baton_gateway.fleet.stopwatch import Stopwatch
from baton_wire.messages import Generate, Sampling, Token


class Sequence:
    """One choice of one prompt. It holds all that a new attempt needs to carry on."""

    def __init__(self, generation: "Generation", index: int, prompt: list[int], choice: int, max_tokens: int):
        self.generation = generation
        self.index = index
        self.prompt = prompt
        self.sampling = dataclasses.replace(generation.sampling, choice=choice, max_tokens=max_tokens)
        self.output: list[int] = []
        self.next_index = 1 if generation.score_prompts else len(prompt)
        self.cached_tokens = 0
        self.attempt: str | None = None  # the live one
        self.attempts = 0
        self.failovers = 0
        self.interrupted = False  # lost its worker, and has no other yet
        self.done = False
        self.stopwatch = Stopwatch(generation.arrived)
        self.last_token_at: float | None = None

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output

    @property
    def final_length(self) -> int:
        return len(self.prompt) + self.sampling.max_tokens

    def begin_attempt(self) -> Generate:
        self.attempts += 1
        self.attempt = f"{self.generation.request}.{self.index}.{self.attempts}"
        return Generate(
            request=self.generation.request,
            attempt=self.attempt,
            tokens=self.tokens,
            prompt_length=len(self.prompt),
            sampling=self.sampling,
            salt=self.generation.salt,
            score_from=self.next_index if self.next_index < len(self.prompt) else None,
        )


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
    ):
        """`max_tokens` has an entry for each prompt, and replaces that of `sampling`."""
        self.request = request
        self.prompts = prompts
        self.sampling = sampling
        self.n = n
        self.salt = salt
        self.score_prompts = score_prompts
        self.arrived = time.monotonic()
        self.sequences = [
            Sequence(self, number * n + choice, prompt, choice, limit)
            for number, (prompt, limit) in enumerate(zip(prompts, max_tokens, strict=True))
            for choice in range(n)
        ]
        self.fingerprint: str | None = None  # digest of the workers that may run it
        self.started = False  # a token has arrived, so the fingerprint can no longer change
        self.paused = False
        self.error: ApiError | None = None
        self.unread: list[tuple[Sequence, Token]] = []
        self._reader: asyncio.Future[None] | None = None

    @property
    def is_being_read(self) -> bool:
        return self._reader is not None

    def deliver(self, sequence: Sequence, token: Token) -> None:
        self.unread.append((sequence, token))
        self._wake()

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self._wake()

    async def take(self) -> list[tuple[Sequence, Token]]:
        """Every token that has arrived, and at least one. An error is raised after the tokens before it."""
        while not self.unread:
            if self.error:
                raise self.error
            self._reader = asyncio.get_running_loop().create_future()
            try:
                await self._reader
            finally:
                self._reader = None
        tokens, self.unread = self.unread, []
        return tokens

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
