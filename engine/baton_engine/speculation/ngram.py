"""N-gram speculation (prompt lookup): drafts what followed the last occurrence of a sequence's ending.

It looks in the sequence's own tokens, and then for a longer match in the tenant's earlier answers.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping

from baton_engine.sequence import Sequence
from baton_engine.speculation.answers import END_OF_ANSWER, EarlierAnswers, as_text
from baton_engine.speculation.proposer import MAX_DRAFT_TOKENS, StepCost

# A guess is classed by how many tokens before it matched. Each class learns its own chance of acceptance.
_MATCH_LENGTHS = (2, 3, 4, 8, 16)
_PRIOR_CHANCES = (0.2, 0.3, 0.5, 0.7, 0.85)
_LEARNING_RATES = (0.15, 0.15, 0.1, 0.06, 0.04)  # lower for long matches, which bring many more guesses
_MIN_MATCH_IN_ANSWERS = 3  # a pair of tokens occurs in almost any long text


def _class_of(match_length: int) -> int:
    return bisect_right(_MATCH_LENGTHS, match_length) - 1


class NgramMatcher:
    """Guesses one sequence's next tokens.

    Every guess is compared with the text that follows, whether or not a step verified it. So the chances stay
    current while speculation is backed off, and drafts that never hit cost a string search and no rows.
    """

    def __init__(self) -> None:
        self.text = ""
        self.guess: list[int] = []
        self._own_chances, self._answer_chances = list(_PRIOR_CHANCES), list(_PRIOR_CHANCES)
        self._chances = self._own_chances  # those of the guess's source
        self._match_length = 0

    def extend(self, tokens: list[int], earlier_answers: str = "") -> None:
        """Take the sequence's new tokens, and guess again."""
        self._learn(tokens)
        self.text += as_text(tokens)
        own_length, own_end = self._find_match(self.text, 0)
        length, end = self._find_match(earlier_answers, max(own_length + 1, _MIN_MATCH_IN_ANSWERS))
        guess = earlier_answers[end : end + MAX_DRAFT_TOKENS].partition(END_OF_ANSWER)[0] if length else ""
        if guess:
            self._match_length, self._chances = length, self._answer_chances
        else:
            self._match_length, self._chances = own_length, self._own_chances
            # A source that runs into the guess itself is a loop, which goes round again.
            guess = self.text[own_end : own_end + MAX_DRAFT_TOKENS] * MAX_DRAFT_TOKENS if own_length else ""
        self.guess = [*map(ord, guess[:MAX_DRAFT_TOKENS])]

    def chances(self, min_chance: float) -> list[float]:
        """For each prefix of the guess, return the chance that it is right, while above `min_chance`."""
        chances, chance = [], 1.0
        for match_length in range(self._match_length, self._match_length + len(self.guess)):
            chance *= self._chances[_class_of(match_length)]
            if chance <= min_chance:
                break
            chances.append(chance)
        return chances

    def _learn(self, tokens: list[int]) -> None:
        for match_length, (guessed, token) in enumerate(
            zip(self.guess, tokens, strict=False), self._match_length
        ):
            kind = _class_of(match_length)
            self._chances[kind] += _LEARNING_RATES[kind] * ((guessed == token) - self._chances[kind])
            if guessed != token:
                break

    def _find_match(self, source: str, min_length: int) -> tuple[int, int]:
        """Return the length of the longest ending that occurs in `source`, and the end of that occurrence."""
        found, end = (0, 0), len(source) - 1
        for length in _MATCH_LENGTHS:
            if length < min_length:
                continue
            if length > len(self.text) or (start := source.rfind(self.text[-length:], 0, end)) < 0:
                break
            found = length, (end := start + length)
        return found


class NgramProposer:
    def __init__(self) -> None:
        self._matchers: defaultdict[Sequence, NgramMatcher] = defaultdict(NgramMatcher)
        self._answers = EarlierAnswers()

    def estimate(self, sequence: Sequence, cost: StepCost, num_pending: int) -> list[float]:
        matcher = self._matchers[sequence]
        if new_tokens := sequence.tokens.between(len(matcher.text), len(sequence.tokens)):
            matcher.extend(new_tokens, self._answers.text(sequence.prompt.cache_key))
        return matcher.chances(cost.min_chance)[num_pending:]

    def propose(
        self, lengths: Mapping[Sequence, int], step_seconds: float | None
    ) -> dict[Sequence, list[int]]:
        matchers = {sequence: self._matchers.get(sequence) for sequence in lengths}
        return {sequence: own.guess[: lengths[sequence]] for sequence, own in matchers.items() if own}

    def remove(self, sequence: Sequence) -> None:
        self._matchers.pop(sequence, None)
        if sequence.output and sequence.blocks.publishes:  # an answer is kept only where its KV may be
            # With the prompt's ending in front, the answer's first tokens can be found too.
            ending = sequence.prompt.tokens[-_MATCH_LENGTHS[-1] :].tolist()
            self._answers.add(sequence.prompt.cache_key, ending + sequence.output)

    def reset_prefix_cache(self) -> None:
        self._answers = EarlierAnswers()

    def on_idle(self) -> None:
        """There is nothing to tidy."""
