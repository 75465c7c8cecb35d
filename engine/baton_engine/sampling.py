"""What a request's settings and history mean for its next token.

All state is rebuilt from the tokens, so a preempted or resumed sequence draws what it would have drawn.
"""

import copy
import hashlib
import math
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Protocol

from baton_kernels.step import Draw
from baton_wire.messages import MAX_TOP_LOGPROBS, Sampling

_BANNED = -1e30  # finite, so that a grammar which allows nothing else still gets its way


class Constraint(Protocol):
    @property
    def error(self) -> str:
        """Empty, unless it has broken down."""

    @property
    def exhausted(self) -> bool:
        """Whether the text is complete, and no token may follow."""

    def allowed(self) -> bytes:
        """A bit for each token, lowest first."""

    def consume(self, token: int) -> None: ...

    def copy(self) -> "Constraint": ...


def faults(settings: Sampling, vocabulary: int) -> Iterator[str]:
    """The settings that the sampler has no meaning for."""
    ids = [*settings.stop_tokens, *(token for token, _ in settings.logit_bias)]
    valid = {
        "max_tokens": settings.max_tokens >= 0,
        "seed": 0 <= settings.seed < 2**64 and 0 <= settings.choice < 2**64,
        "temperature": 0 <= settings.temperature < math.inf,
        "top_p": 0 <= settings.top_p <= 1,
        "top_k": settings.top_k >= 0,
        "min_p": 0 <= settings.min_p <= 1,
        "repetition_penalty": 1e-30 < settings.repetition_penalty < 1e30,
        "presence_penalty": abs(settings.presence_penalty) < 1e9,
        "frequency_penalty": abs(settings.frequency_penalty) < 1e9,
        "logit_bias": all(abs(bias) < 1e9 for _, bias in settings.logit_bias),
        "logprobs": 0 <= (settings.logprobs or 0) <= MAX_TOP_LOGPROBS,
        "a token id": all(0 <= token < vocabulary for token in ids),
    }
    return (name for name, holds in valid.items() if not holds)


class Sampler:
    def __init__(
        self,
        settings: Sampling,
        tokens: Sequence[int],
        prompt_length: int,
        constraint: Constraint | None = None,
    ) -> None:
        self._settings = settings
        self._constraint = constraint
        self._prompt_length = prompt_length
        self._seen = set(tokens[:prompt_length]) if settings.repetition_penalty != 1 else set()
        self._drawn: Counter[int] = Counter()
        for token in tokens[prompt_length:]:
            self._observe(token)

    def _observe(self, token: int) -> None:
        self._drawn[token] += 1
        if self._constraint is not None:
            self._constraint.consume(token)

    def stops_after(self, token: int) -> bool:
        """Take note of a token that was drawn."""
        if token in self._settings.stop_tokens:
            return True
        self._observe(token)
        return self._constraint is not None and self._constraint.exhausted and not self.error

    @property
    def error(self) -> str:
        return "" if self._constraint is None else self._constraint.error

    def score(self, token: int) -> Draw:
        return Draw(forced=token, logprobs=self._settings.logprobs)

    def draws(self, position: int, draft: Sequence[int]) -> list[Draw]:
        """The draw at `position`, and those that would follow if the draft came true, as far as it can."""
        draws, ahead = [self._draw(position)], self
        for token in draft:
            allowed = draws[-1].allowed
            if allowed and not allowed[token // 8] >> token % 8 & 1:
                break
            if ahead is self:
                ahead = copy.copy(self)
                ahead._drawn = self._drawn.copy()
                ahead._constraint = self._constraint and self._constraint.copy()
            if ahead.stops_after(token):
                break
            draw = ahead._draw(position + len(draws))
            if ahead.error:
                break
            draws.append(draw)
        return draws

    def _draw(self, position: int) -> Draw:
        settings = self._settings
        biases = list(settings.logit_bias)
        if settings.presence_penalty or settings.frequency_penalty:
            biases += [
                (token, -settings.presence_penalty - settings.frequency_penalty * count)
                for token, count in self._drawn.items()
            ]
        if position - self._prompt_length < settings.min_tokens:
            biases += [(token, _BANNED) for token in settings.stop_tokens]
        counter = struct.pack("<3Q", settings.seed, settings.choice, position)
        return Draw(
            logprobs=settings.logprobs,
            repeated=list(self._seen.union(self._drawn)) if settings.repetition_penalty != 1 else (),
            repetition_penalty=settings.repetition_penalty,
            biased=[token for token, _ in biases],
            biases=[bias for _, bias in biases],
            allowed=b"" if self._constraint is None else self._constraint.allowed(),
            temperature=min(settings.temperature, 1e20),
            min_p=settings.min_p,
            top_k=min(settings.top_k, 2**30),
            top_p=settings.top_p,
            key=int.from_bytes(hashlib.blake2b(counter, digest_size=8).digest(), "little"),
        )
