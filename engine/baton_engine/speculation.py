"""Guesses a sequence's next tokens from its own text, and knows how often such guesses come true.

A guess is checked against the text that follows whether or not a step verified it. So the estimate stays
current while speculation is backed off, and drafts that never hit cost a string search and no rows.
"""

import sys
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

LONGEST_DRAFT = 15

# A guess is classed by how many tokens before it matched. Each class starts from this chance of a hit.
_MATCHED = (2, 3, 4, 8, 16)
_PRIORS = (0.2, 0.3, 0.5, 0.7, 0.85)
_LEARNING_RATES = (0.15, 0.15, 0.1, 0.06, 0.04)  # long matches bring many more guesses
_MARGIN = 1.0  # in rows: for the sampling of a drafted row, and for an estimate that is too hopeful


class Guess(NamedTuple):
    token: int
    chance: float  # that it and all before it are right


def least_chance(streams: int, balanced_rows: float) -> float:
    """Above which a drafted row yields more tokens a second than the step does without it.

    A step of n rows takes time in proportion to `balanced_rows` + n.
    """
    return (streams + _MARGIN) / (streams + balanced_rows)


def _class(matched: int) -> int:
    return bisect_right(_MATCHED, matched) - 1


class Drafter:
    def __init__(self) -> None:
        self._text = ""  # a character a token, because `str.rfind` is fast and needs no index
        self._chances = list(_PRIORS)
        self._last: list[int] = []  # guessed to follow `_text`
        self._matched = 0

    @property
    def known(self) -> int:
        return len(self._text)

    def guess(self, new: Sequence[int]) -> list[Guess]:
        """`new` are the sequence's tokens from `known` on."""
        self._learn(new)
        self._text += "".join([chr(token % (sys.maxunicode + 1)) for token in new])
        self._matched, source = self._find()
        # A source that runs into the guess itself is a loop, and goes round again.
        cycle = [*map(ord, self._text[source : source + LONGEST_DRAFT])] if self._matched else []
        self._last = [cycle[at % len(cycle)] for at in range(LONGEST_DRAFT if cycle else 0)]
        guesses, chance = [], 1.0
        for matched, token in enumerate(self._last, self._matched):
            chance *= self._chances[_class(matched)]
            guesses.append(Guess(token, chance))
        return guesses

    def _learn(self, new: Sequence[int]) -> None:
        for matched, (guessed, token) in enumerate(zip(self._last, new, strict=False), self._matched):
            kind = _class(matched)
            self._chances[kind] += _LEARNING_RATES[kind] * ((guessed == token) - self._chances[kind])
            if guessed != token:
                break

    def _find(self) -> tuple[int, int]:
        """The length of the longest ending that occurred before, and where its latest occurrence ended."""
        found, end = (0, 0), len(self._text) - 1
        for length in _MATCHED:
            if (start := self._text.rfind(self._text[-length:], 0, end)) < 0:
                break
            found = length, (end := start + length)
        return found
