"""Turns a request's sampling settings and a choice's history into the rows that the sampler kernel takes.

All state is rebuilt from the tokens, so a sequence that resumes on another worker samples the same tokens.
"""

import copy
import hashlib
import math
import struct
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Protocol

import numpy as np

from baton_engine.tokens import Prompt
from baton_kernels.step import SamplingRow, noise_keys
from baton_wire.messages import Sampling

_BANNED = -1e30  # finite, so that a grammar which allows nothing else still gets its way
_MAX_TEMPERATURE = 1e20  # so that it fits a float32


class Constraint(Protocol):
    """A grammar's matcher, at some point in the text."""

    @property
    def error(self) -> str:
        """Why the matcher has broken down, or an empty string."""

    @property
    def exhausted(self) -> bool:
        """Whether the text is complete, and no token may follow."""

    def allowed(self) -> bytes:
        """Return the mask of allowed tokens: a bit for each, lowest first."""

    def consume(self, token: int) -> None: ...

    def copy(self) -> "Constraint": ...


def invalid_settings(settings: Sampling, vocabulary: int) -> Iterator[str]:
    """Name the settings whose values are out of range."""
    ids = [*settings.stop_tokens, *(token for token, _ in settings.logit_bias), *chain(*settings.bad_words)]
    allowed = int.from_bytes(settings.allowed, "little") % 2**vocabulary if settings.allowed else 0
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
        "bad_words": all(len(word) > 1 for word in settings.bad_words),
        "allowed_token_ids": not settings.allowed
        or (allowed > 0 and 8 * len(settings.allowed) >= vocabulary and settings.grammar is None),
        "a token id": all(0 <= token < vocabulary for token in ids),
    }
    return (name for name, holds in valid.items() if not holds)


class SamplingRules:
    """What all the choices of a request share. Their logit biases may be as long as the vocabulary."""

    def __init__(self, settings: Sampling, constraint: Constraint | None = None) -> None:
        self.settings = settings
        self.constraint = constraint  # at the start of the text; each choice takes a copy
        self.stop_tokens = frozenset(settings.stop_tokens)
        self.banned_after: dict[tuple[int, ...], list[int]] = {}  # bad words' last tokens, by the others
        for word in settings.bad_words:
            self.banned_after.setdefault(word[:-1], []).append(word[-1])
        self.longest_prefix = max(map(len, self.banned_after), default=0)
        self.first_row = SamplingRow(
            logprobs=settings.logprobs,
            allowed=settings.allowed,
            repetition_penalty=settings.repetition_penalty,
            biased=array("i", [token for token, _ in settings.logit_bias]),
            biases=array("f", [bias for _, bias in settings.logit_bias]),
            temperature=min(settings.temperature, _MAX_TEMPERATURE),
            min_p=settings.min_p,
            top_k=min(settings.top_k, 2**30),
            top_p=settings.top_p,
            processed=settings.logprobs_mode.startswith("processed"),
            normalized=settings.logprobs_mode.endswith("logprobs"),
        )


class _Penalties:
    """The lists of penalized tokens in one choice's sampling row. They grow in place, a token at a time."""

    def __init__(self, settings: Sampling, prompt: Prompt, row: SamplingRow) -> None:
        self._settings = settings
        self._prompt = prompt
        self._repeated = array("i", prompt.token_set if settings.repetition_penalty != 1 else ())
        self._biased, self._biases = array("i", row.biased), array("f", row.biases)
        self._counts: dict[int, tuple[int, int]] = {}  # a token's place among the biases, and its count

    def applied_to(self, row: SamplingRow) -> SamplingRow:
        return row._replace(repeated=self._repeated, biased=self._biased, biases=self._biases)

    def copy(self) -> "_Penalties":
        twin = copy.copy(self)
        twin._repeated, twin._biased, twin._biases = self._repeated[:], self._biased[:], self._biases[:]
        twin._counts = self._counts.copy()
        return twin

    def add(self, token: int) -> None:
        settings = self._settings
        place, count = self._counts.get(token) or (len(self._biased), 0)
        self._counts[token] = place, count + 1
        if not count and settings.repetition_penalty != 1 and token not in self._prompt.token_set:
            self._repeated.append(token)
        if settings.presence_penalty or settings.frequency_penalty:
            if not count:
                self._biased.append(token)
                self._biases.append(0)
            self._biases[place] = -settings.presence_penalty - settings.frequency_penalty * (count + 1)


class Sampler:
    """The sampling state of one choice. It is built at the first token, so that a request arrives quickly."""

    def __init__(self, rules: SamplingRules, prompt: Prompt, choice: int, output: Sequence[int]) -> None:
        """`output` is what the choice has already sampled, on a worker that was lost."""
        self.constant_row: SamplingRow | None = None  # set once the same row serves for every later token
        self._rules = rules
        self._prompt = prompt
        self._choice = choice
        self._earlier_output: Sequence[int] | None = tuple(output)
        self._row = rules.first_row
        self._constraint: Constraint | None = None
        self._penalties: _Penalties | None = None
        self._last_tokens: tuple[int, ...] = ()  # as many of the output's as may begin a bad word
        self._min_mask_bytes = 0
        self._min_length = len(prompt.tokens) + rules.settings.min_tokens
        self._deferred_error: Exception | None = None

    @property
    def grammar_error(self) -> str:
        return "" if self._constraint is None else self._constraint.error

    def row_to_score(self, token: int) -> SamplingRow:
        """Score a given token. Only the temperature applies, since a filter could rule the token out."""
        row = self._rules.first_row
        return SamplingRow(
            forced=token,
            logprobs=self._rules.settings.prompt_logprobs,
            temperature=row.temperature if row.processed else 0.0,
            processed=row.processed,
            normalized=row.normalized,
        )

    def rows_to_sample(self, index: int, draft: Sequence[int] = ()) -> list[SamplingRow]:
        """Return the row for the token at `index`, and one after each draft token that may come true."""
        self._start()
        rows, ahead = [self._row_at(index)], self._copy() if draft else self
        for token in draft:
            mask = rows[-1].allowed
            if (mask and not mask[token // 8] >> token % 8 & 1) or ahead.stops_after(token):
                break
            row = ahead._row_at(index + len(rows))
            if ahead.grammar_error:
                break
            rows.append(row)
            ahead._unshare_penalties()  # the row points to them
        return rows

    def stops_after(self, token: int) -> bool:
        """Take note of a sampled token, and say whether the choice ends with it."""
        if token in self._rules.stop_tokens:
            return True
        if self._penalties is not None:
            self._penalties.add(token)
        if longest := self._rules.longest_prefix:
            self._last_tokens = (*self._last_tokens, token)[-longest:]
        if self._constraint is None:
            return False
        try:
            self._constraint.consume(token)
            return self._constraint.exhausted and not self._constraint.error
        except Exception as error:  # the next row raises it, where it fails this choice alone
            self._deferred_error = error
            return False

    def for_draft_model(self, vocabulary: int, first_index: int = 0) -> "Sampler":
        """Return a copy with the same noise, penalties and grammar, for a model with this many tokens.

        That model's sequence lacks the tokens before `first_index`, and counts its indices from there. The
        copy reports each token's log-probability, which tells how sure the draft model is.
        """
        self._start()
        twin = self._copy()
        # A token that the grammar forces is sure. But with top-p, processed values take a sort.
        processed = self._constraint is not None and self._row.top_p >= 1
        key = noise_keys([self._row], np.array([first_index])).item()
        twin._row = twin._row._replace(key=key, logprobs=0, processed=processed, normalized=True)
        twin._min_mask_bytes, twin._min_length = -(-vocabulary // 8), self._min_length - first_index
        if mask := twin._row.allowed:
            twin._row = twin._row._replace(allowed=mask.ljust(twin._min_mask_bytes, b"\0"))
        return twin

    def _start(self) -> None:
        if self._earlier_output is None:
            return
        rules, settings, prompt = self._rules, self._rules.settings, self._prompt
        identity = struct.pack("<3Q", settings.seed, prompt.ordinal, self._choice) + prompt.token_digest
        self._row = self._row._replace(key=int.from_bytes(hashlib.sha256(identity).digest()[:8], "little"))
        self._constraint = rules.constraint and rules.constraint.copy()
        if settings.presence_penalty or settings.frequency_penalty or settings.repetition_penalty != 1:
            self._penalties = _Penalties(settings, prompt, self._row)
            self._row = self._penalties.applied_to(self._row)
        for token in self._earlier_output:
            self.stops_after(token)
        self._earlier_output = None

    def _copy(self) -> "Sampler":
        twin = copy.copy(self)
        twin.constant_row, twin._constraint = None, self._constraint and self._constraint.copy()
        twin._unshare_penalties()
        return twin

    def _unshare_penalties(self) -> None:
        if self._penalties is not None:
            self._penalties = self._penalties.copy()
            self._row = self._penalties.applied_to(self._row)

    def _row_at(self, index: int) -> SamplingRow:
        if self._deferred_error:
            raise self._deferred_error
        row = self._row
        if banned := self._banned_at(index):
            biased = array("i", row.biased) + array("i", banned)
            biases = array("f", row.biases) + array("f", [_BANNED]) * len(banned)
            row = row._replace(biased=biased, biases=biases)
        if self._constraint is not None:
            row = row._replace(allowed=self._constraint.allowed().ljust(self._min_mask_bytes, b"\0"))
        if row is self._row and not self._rules.banned_after:
            self.constant_row = row
        return row

    def _banned_at(self, index: int) -> list[int]:
        """List the stop tokens until `min_tokens` is reached, and the tokens that would end a bad word."""
        rules, last_tokens = self._rules, self._last_tokens
        banned = list(rules.settings.stop_tokens if index < self._min_length else ())
        for start in range(len(last_tokens)):
            banned += rules.banned_after.get(last_tokens[start:], ())
        return banned
