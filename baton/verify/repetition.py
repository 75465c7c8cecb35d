"""Prompts of any length whose continuation is known, because they repeat one sentence.

Their lengths in tokens come from the server's own `usage`, so no tokenizer is needed.
"""

import secrets
from dataclasses import dataclass

from baton.verify.target import Target, Unsupported

OPENING = " The old ferry leaves"
ENDING = " the harbor at seven with nine blue bicycles and a piano on board."


@dataclass(frozen=True)
class RepeatedPrompt:
    heading: str  # random, so that the prompt misses even a prefix cache that ignores salts
    fixed_tokens: int = 0
    sentence_tokens: int = 0

    @classmethod
    def measure(cls, target: Target) -> "RepeatedPrompt":
        unmeasured = cls(f"{secrets.randbelow(10**8):08}. Lines for copying.")
        one, two = (target.complete(unmeasured.text(count), 1).prompt_tokens for count in (1, 2))
        if not one or not two or two <= one:
            raise Unsupported("the server does not count prompt tokens in `usage`")
        return cls(unmeasured.heading, 2 * one - two, two - one)

    def text(self, sentences: int) -> str:
        return self.heading + (OPENING + ENDING) * sentences + OPENING

    def num_tokens(self, sentences: int) -> int:
        return self.fixed_tokens + sentences * self.sentence_tokens

    def sentences_within(self, tokens: int) -> int:
        return (tokens - self.fixed_tokens) // self.sentence_tokens


def continues_repetition(text: str) -> bool:
    return ((ENDING + OPENING) * (1 + len(text) // len(ENDING))).startswith(text)
