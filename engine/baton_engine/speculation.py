"""Which tokens to guess ahead of a step, and how often such guesses come true.

`Lookup` finds them in the sequence's own text. `Forecast` may ask for a draft model's instead.
"""

import sys
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

LONGEST_DRAFT = 15

# A guess is classed by how many tokens before it matched. Each class starts from this chance of a hit.
_MATCHED = (2, 3, 4, 8, 16)
_PRIORS = (0.2, 0.3, 0.5, 0.7, 0.85)
_LEARNING_RATES = (0.15, 0.15, 0.1, 0.06, 0.04)  # long matches bring many more guesses
_MARGIN = 1.0  # in rows: for the sampling of a drafted row, and for an estimate that is too hopeful

_USUAL_ACCEPTANCE = 0.65  # of a draft model's token, after a right one
_OWN_LEARNING_RATE, _SHARED_LEARNING_RATE = 0.08, 0.03
_RECOVERY = 0.002  # in a step without drafts, or estimates that have stopped them would never change
_LEAST_GAIN = 1.1  # that repays keeping the draft model's KV


class Guess(NamedTuple):
    token: int
    chance: float  # that it and all before it are right


class Load(NamedTuple):
    """A step without drafts. With n rows, one takes time in proportion to `balanced_rows` + n."""

    rows: int
    balanced_rows: float
    drain_cost: float = 1.0  # how many times longer a step takes when it cannot overlap its neighbours

    @property
    def least_chance(self) -> float:
        """Above which a drafted row yields more tokens a second than the step does without it."""
        return (self.rows + _MARGIN) / (self.rows + self.balanced_rows)

    def gain(self, guesses: Sequence[Guess], cost: float = 0.0) -> float:
        """In tokens a second, if every row had these guesses, and making each took `cost` of the step."""
        slowdown = 1 + len(guesses) * (cost + self.rows / (self.rows + self.balanced_rows))
        return (1 + sum(guess.chance for guess in guesses)) / slowdown

    def repays_draining(self, chances: Sequence[float]) -> bool:
        """Whether a step with these drafted rows yields more tokens a second than an overlapped one."""
        slowdown = 1 + len(chances) / (self.rows + self.balanced_rows)
        return 1 + sum(chances) / self.rows > slowdown * self.drain_cost


class Drafter(Protocol):
    @property
    def known(self) -> int:
        """How many of the sequence's tokens it has been given."""

    def guess(self, new: Sequence[int], load: Load, pending: int = 0) -> list[Guess]:
        """The guesses that are worth their rows.

        `new` are the sequence's tokens from `known` on. A step in flight is drawing `pending` more, and the
        guesses are for the tokens after those.
        """


def _class(matched: int) -> int:
    return bisect_right(_MATCHED, matched) - 1


class Lookup:
    """A guess is checked against the text that follows whether or not a step verified it. So the estimate
    stays current while speculation is backed off, and drafts that never hit cost a string search and no rows.
    """

    def __init__(self) -> None:
        self._text = ""  # a character a token, because `str.rfind` is fast and needs no index
        self._chances = list(_PRIORS)
        self._last: list[int] = []  # guessed to follow `_text`
        self._matched = 0

    @property
    def known(self) -> int:
        return len(self._text)

    def guess(self, new: Sequence[int], load: Load, pending: int = 0) -> list[Guess]:
        self._learn(new)
        self._text += "".join([chr(token % (sys.maxunicode + 1)) for token in new])
        self._matched, source = self._find()
        # A source that runs into the guess itself is a loop, and goes round again.
        cycle = [*map(ord, self._text[source : source + LONGEST_DRAFT])] if self._matched else []
        self._last = (cycle * LONGEST_DRAFT)[:LONGEST_DRAFT]
        guesses, chance, least_chance = [], 1.0, load.least_chance
        for matched, token in enumerate(self._last, self._matched):
            chance *= self._chances[_class(matched)]
            if chance <= least_chance:
                break
            guesses.append(Guess(token, chance))
        return guesses[pending:]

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


@dataclass
class Record:
    """How a draft model has done on this worker."""

    prior_cost: float
    longest: int
    cost: float  # of one of its steps, as a share of the target's
    acceptance: float = _USUAL_ACCEPTANCE

    def recover(self, rate: float) -> None:
        self.cost += rate * (self.prior_cost - self.cost)
        self.acceptance += rate * (_USUAL_ACCEPTANCE - self.acceptance)


class Forecast:
    """Decides how many tokens a draft model is to write. Their places are held by zeros until it has."""

    def __init__(self, record: Record) -> None:
        self.is_asking = False  # whether the last guesses are such places, and not the lookup's
        self.written: Sequence[int] = ()  # into them
        self._record = record
        self._lookup = Lookup()
        self._acceptance = record.acceptance

    @property
    def known(self) -> int:
        return self._lookup.known

    def guess(self, new: Sequence[int], load: Load, pending: int = 0) -> list[Guess]:
        self._learn(new)
        record, found = self._record, self._lookup.guess(new, load, pending)[: self._record.longest]
        places = [Guess(0, self._acceptance ** (at + 1)) for at in range(record.longest)]
        best = max(
            (places[: end + 1] for end in range(len(places))), key=lambda own: load.gain(own, record.cost)
        )
        self.is_asking = load.gain(best, record.cost) > max(_LEAST_GAIN * load.drain_cost, load.gain(found))
        if not self.is_asking:
            record.recover(_RECOVERY / load.rows)
            self._acceptance += _RECOVERY * (_USUAL_ACCEPTANCE - self._acceptance)
        return best if self.is_asking else found

    def _learn(self, new: Sequence[int]) -> None:
        for guessed, token in zip(self.written, new, strict=False):
            self._acceptance += _OWN_LEARNING_RATE * ((guessed == token) - self._acceptance)
            self._record.acceptance += _SHARED_LEARNING_RATE * ((guessed == token) - self._record.acceptance)
            if guessed != token:
                break
        self.written = ()
