"""Parses completions as different servers report them, and finds where two of them first differ."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

_WORD = re.compile(r"\s*\S+|\s+")


@dataclass(frozen=True)
class ReportedToken:
    text: str
    logprob: float | None = None
    alternatives: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: Sequence[ReportedToken]  # words, where the server reports no log-probabilities
    prompt_tokens: int | None
    cached_tokens: int | None
    fingerprint: str | None = None

    @classmethod
    def parse(cls, response: Mapping[str, Any]) -> "Completion":
        choice, usage = response["choices"][0], response.get("usage") or {}
        text = (choice["message"]["content"] or "") if "message" in choice else choice["text"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        tokens = _tokens(choice.get("logprobs") or {}) or [*map(ReportedToken, _WORD.findall(text))]
        return cls(text, tokens, usage.get("prompt_tokens"), cached, response.get("system_fingerprint"))

    @property
    def has_logprobs(self) -> bool:
        return bool(self.tokens) and all(token.logprob is not None for token in self.tokens)


def _tokens(logprobs: Mapping[str, Any]) -> list[ReportedToken]:
    if content := logprobs.get("content"):  # llama.cpp answers completions in the chat API's format
        return [ReportedToken(each["token"], each["logprob"], _alternatives(each)) for each in content]
    columns = (logprobs.get(name) or () for name in ("tokens", "token_logprobs", "top_logprobs"))
    return [ReportedToken(text, logprob, top or {}) for text, logprob, top in zip_longest(*columns)]


def _alternatives(entry: Mapping[str, Any]) -> dict[str, float]:
    return {top["token"]: top["logprob"] for top in entry["top_logprobs"]}


@dataclass(frozen=True)
class Difference:
    index: int
    expected: ReportedToken | None  # None if that completion had ended
    got: ReportedToken | None

    def __str__(self) -> str:
        expected, got = self.expected, self.got
        if expected and got and expected.text == got.text:
            return f"#{self.index} {got.text!r}: log-probability {got.logprob}, not {expected.logprob}"
        texts = [repr(token.text) if token else "the end" for token in (got, expected)]
        return f"#{self.index}: {texts[0]}, not {texts[1]}"


def text_difference(expected: Sequence[ReportedToken], got: Sequence[ReportedToken]) -> Difference | None:
    for index, (ours, theirs) in enumerate(zip_longest(expected, got)):
        if ours is None or theirs is None or ours.text != theirs.text:
            return Difference(index, ours, theirs)
    return None


def logprob_difference(
    expected: Sequence[ReportedToken], got: Sequence[ReportedToken], tolerance: float = 0
) -> Difference | None:
    """Find the first log-probabilities that are over `tolerance` apart, as far as the texts agree."""
    for index, (ours, theirs) in enumerate(zip(expected, got, strict=False)):
        if ours.text != theirs.text or ours.logprob is None or theirs.logprob is None:
            break
        # Written with `not`, so that a NaN is a difference.
        if ours.logprob != theirs.logprob and not abs(ours.logprob - theirs.logprob) <= tolerance:
            return Difference(index, ours, theirs)
    return None
