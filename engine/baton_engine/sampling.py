"""What a request's settings and history mean for its next token.

All state is rebuilt from the tokens, so a preempted or resumed sequence draws what it would have drawn.
"""

import copy
import dataclasses
import hashlib
import math
import struct
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Protocol

from baton_engine.sequence import Prompt
from baton_kernels.step import Draw
from baton_wire.messages import Sampling

_BANNED = -1e30  # finite, so that a grammar which allows nothing else still gets its way
_SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15  # the kernels apply the generator's finalizer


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
        "seed": 0 <= settings.seed < 2**64,
        "temperature": 0 <= settings.temperature < math.inf,
        "top_p": 0 <= settings.top_p <= 1,
        "top_k": settings.top_k >= 0,
        "min_p": 0 <= settings.min_p <= 1,
        "repetition_penalty": 1e-30 < settings.repetition_penalty < 1e30,
        "presence_penalty": abs(settings.presence_penalty) < 1e9,
        "frequency_penalty": abs(settings.frequency_penalty) < 1e9,
        "logit_bias": all(abs(bias) < 1e9 for _, bias in settings.logit_bias),
        "logprobs": 0 <= (settings.logprobs or 0) <= vocabulary,
        "prompt_logprobs": 0 <= settings.prompt_logprobs <= vocabulary,
        "a token id": all(0 <= token < vocabulary for token in ids),
    }
    return (name for name, holds in valid.items() if not holds)


class Rules:
    """What all the choices of a request draw by. Its biases may be as long as the vocabulary."""

    def __init__(self, settings: Sampling, constraint: Constraint | None = None) -> None:
        self.settings = dataclasses.replace(settings, logit_bias=(), grammar=None)
        self.constraint = constraint  # at its start, and only ever copied
        self.biased = array("i", [token for token, _ in settings.logit_bias])
        self.biases = array("f", [bias for _, bias in settings.logit_bias])
        self.stop_tokens = frozenset(settings.stop_tokens)
        self.banned = array("i", settings.stop_tokens)
        self.bans = array("f", [_BANNED]) * len(self.banned)
        self.processed = settings.logprobs_mode.startswith("processed")
        self.normalized = settings.logprobs_mode.endswith("logprobs")
        self.usual = Draw(  # but for what depends on the history and the position
            logprobs=settings.logprobs,
            repetition_penalty=settings.repetition_penalty,
            biased=self.biased or (),
            biases=self.biases or (),
            temperature=min(settings.temperature, 1e20),
            min_p=settings.min_p,
            top_k=min(settings.top_k, 2**30),
            top_p=settings.top_p,
            processed=self.processed,
            normalized=self.normalized,
        )


class _History:
    """The tokens that a choice has drawn, kept in the form that a `Draw` takes."""

    def __init__(self) -> None:
        self.novel = array("i")  # those that the prompt lacks, each once
        self.penalized = array("i")
        self.penalties = array("f")
        self.counts: dict[int, tuple[int, int]] = {}  # a token's place in the two above, and its count

    def copy(self) -> "_History":
        twin = _History()
        twin.novel, twin.penalized, twin.penalties = self.novel[:], self.penalized[:], self.penalties[:]
        twin.counts = self.counts.copy()
        return twin

    def add(self, token: int, prompt: Prompt, settings: Sampling) -> None:
        place, count = self.counts.get(token, (len(self.penalized), 0))
        self.counts[token] = place, count + 1
        if not count:
            self.penalized.append(token)
            self.penalties.append(0)
            if settings.repetition_penalty != 1 and token not in prompt.token_set:
                self.novel.append(token)
        self.penalties[place] = -settings.presence_penalty - settings.frequency_penalty * (count + 1)


class Sampler:
    """Of one choice. It costs nothing until its first draw, so that a request's arrival is quick."""

    def __init__(self, rules: Rules, prompt: Prompt, choice: int, output: Sequence[int]) -> None:
        settings = rules.settings
        self._rules = rules
        self._prompt = prompt
        self._choice = choice
        self._first_stop = len(prompt.tokens) + settings.min_tokens  # the position from which it may end
        self._unread: Sequence[int] | None = tuple(output)
        self._constraint: Constraint | None = None
        self._penalizes = bool(settings.presence_penalty or settings.frequency_penalty)
        self._history = _History() if self._penalizes or settings.repetition_penalty != 1 else None

    @cached_property
    def _noise_stream(self) -> int:
        """The seed of this choice's SplitMix64 stream, whose n-th number is the noise key at position n."""
        numbers = struct.pack("<3Q", self._rules.settings.seed, self._prompt.ordinal, self._choice)
        return int.from_bytes(hashlib.sha256(numbers + self._prompt.token_digest).digest()[:8], "little")

    def _observe(self, token: int) -> None:
        if self._history is not None:
            self._history.add(token, self._prompt, self._rules.settings)
        if self._constraint is not None:
            self._constraint.consume(token)

    def stops_after(self, token: int) -> bool:
        """Take note of a token that was drawn."""
        if token in self._rules.stop_tokens:
            return True
        self._observe(token)
        return self._constraint is not None and self._constraint.exhausted and not self.error

    @property
    def error(self) -> str:
        return "" if self._constraint is None else self._constraint.error

    def score(self, token: int) -> Draw:
        """Of the processing, only the temperature applies: a filter could rule out the given token."""
        rules = self._rules
        return Draw(
            forced=token,
            logprobs=rules.settings.prompt_logprobs,
            temperature=min(rules.settings.temperature, 1e20) if rules.processed else 0.0,
            processed=rules.processed,
            normalized=rules.normalized,
        )

    def _catch_up(self) -> None:
        if self._unread is not None:
            self._constraint = self._rules.constraint and self._rules.constraint.copy()
            for token in self._unread:
                self._observe(token)
            self._unread = None

    def fork(self) -> "Sampler":
        """One that can be told of tokens which may never be drawn."""
        self._catch_up()
        twin = copy.copy(self)
        twin._history = self._history and self._history.copy()
        twin._constraint = self._constraint and self._constraint.copy()
        return twin

    def draws(self, position: int, draft: Sequence[int] = ()) -> list[Draw]:
        """The draw at `position`, and those that would follow if the draft came true, as far as it can."""
        self._catch_up()
        draws, ahead = [self._draw(position)], self
        for token in draft:
            allowed = draws[-1].allowed
            if allowed and not allowed[token // 8] >> token % 8 & 1:
                break
            if ahead is self:
                ahead = self.fork()
            if ahead.stops_after(token):
                break
            draw = ahead._draw(position + len(draws))
            if ahead.error:
                break
            draws.append(draw)
        return draws

    def _draw(self, position: int) -> Draw:
        rules, history, constraint = self._rules, self._history, self._constraint
        usual, is_early = rules.usual, position < self._first_stop
        if not (usual.temperature or history or is_early) and constraint is None:
            return usual
        repeated, biased, biases, key = usual.repeated, usual.biased, usual.biases, 0
        if history and usual.repetition_penalty != 1:
            repeated = self._prompt.distinct_tokens + history.novel
        if history and self._penalizes:
            biased, biases = rules.biased + history.penalized, rules.biases + history.penalties
        if is_early:
            biased, biases = array("i", biased) + rules.banned, array("f", biases) + rules.bans
        if usual.temperature:
            key = (self._noise_stream + position * _SPLITMIX_INCREMENT) % 2**64
        allowed = b"" if constraint is None else constraint.allowed()
        return Draw(  # by position, which is three times as quick
            None, usual.logprobs, repeated, usual.repetition_penalty, biased, biases, allowed,
            usual.temperature, usual.min_p, usual.top_k, usual.top_p, key, usual.processed, usual.normalized,
        )  # fmt: skip
