"""A completion as different servers report it, and where two of them part."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Token:
    text: str
    logprob: float | None = None
    alternatives: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: Sequence[Token]  # words, where the server reports no log-probabilities
    prompt_tokens: int | None
    cached_tokens: int | None
    fingerprint: str | None = None

    @classmethod
    def parse(cls, response: Mapping[str, Any]) -> "Answer":
        choice, usage = response["choices"][0], response.get("usage") or {}
        tokens = _tokens(choice.get("logprobs") or {}) or [
            Token(w) for w in re.findall(r"\s*\S+|\s+", choice["text"])
        ]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return cls(
            choice["text"], tokens, usage.get("prompt_tokens"), cached, response.get("system_fingerprint")
        )

    @property
    def has_logprobs(self) -> bool:
        return bool(self.tokens) and all(token.logprob is not None for token in self.tokens)


def _tokens(logprobs: Mapping[str, Any]) -> list[Token]:
    if logprobs.get("content"):  # llama.cpp answers completions in chat's form
        return [
            Token(
                each["token"], each["logprob"], {top["token"]: top["logprob"] for top in each["top_logprobs"]}
            )
            for each in logprobs["content"]
        ]
    columns = (logprobs.get(name) or () for name in ("tokens", "token_logprobs", "top_logprobs"))
    return [Token(text, logprob, top or {}) for text, logprob, top in itertools.zip_longest(*columns)]


@dataclass(frozen=True)
class Difference:
    index: int
    expected: Token | None  # None where that answer had ended
    got: Token | None

    def __str__(self) -> str:
        expected, got = self.expected, self.got
        if expected and got and expected.text == got.text:
            return f"#{self.index} {got.text!r}: log-probability {got.logprob}, not {expected.logprob}"
        texts = [repr(token.text) if token else "the end" for token in (got, expected)]
        return f"#{self.index}: {texts[0]}, not {texts[1]}"


def text_difference(expected: Sequence[Token], got: Sequence[Token]) -> Difference | None:
    for index, (ours, theirs) in enumerate(itertools.zip_longest(expected, got)):
        if ours is None or theirs is None or ours.text != theirs.text:
            return Difference(index, ours, theirs)
    return None


def logprob_difference(
    expected: Sequence[Token], got: Sequence[Token], beyond: float = 0
) -> Difference | None:
    """Looks only as far as the texts agree."""
    for index, (ours, theirs) in enumerate(zip(expected, got, strict=False)):
        if ours.text != theirs.text or ours.logprob is None or theirs.logprob is None:
            break
        if ours.logprob != theirs.logprob and not abs(ours.logprob - theirs.logprob) <= beyond:  # NaN differs
            return Difference(index, ours, theirs)
    return None
