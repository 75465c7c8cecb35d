"""A cache of prompt log-probabilities, so that scoring a prompt can use the prefix cache.

Cached KV has no logits. But a token's score depends only on the tokens and images up to it, so it is kept
under their hash, and a later prompt is computed only from where it parts from the known ones.
"""

import hashlib
from collections import OrderedDict

from baton_engine.tokens import Prompt
from baton_kernels.step import SampledToken
from baton_wire.messages import Sampling

SCORES_PER_ENTRY = 16
_MAX_SCORES = 2**18  # counting alternatives; about 40 MB


class ScoreCursor:
    """An attempt's place in its prompt. Entry `i` of the cache begins at token `i * SCORES_PER_ENTRY + 1`."""

    def __init__(self, prompt: Prompt, reported: range, sampling: Sampling) -> None:
        self.next_index = reported.start  # of the next token to report
        self._prompt = prompt
        # The last token to report ends the attempt, so it comes from the engine and not from the cache.
        self._end = min(len(prompt.tokens), reported.stop - 1)
        self._scores: list[SampledToken] = []
        self._entry_start = 1 - SCORES_PER_ENTRY
        self._hash = prompt.cache_key.digest(
            first_token=prompt.tokens[0],
            first_image=prompt.image_key(0, 1).hex(),
            alternatives=sampling.prompt_logprobs,
            mode=sampling.logprobs_mode,
            temperature=sampling.temperature if sampling.logprobs_mode.startswith("processed") else None,
        )
        while self._entry_start + SCORES_PER_ENTRY <= self.next_index:
            self._move_to_next_entry()

    @property
    def key(self) -> bytes | None:
        """The hash of the entry that the cursor is in, if the attempt scores that entry to its end."""
        return self._hash if self._entry_start + SCORES_PER_ENTRY <= self._end else None

    def skip(self, entry: list[SampledToken]) -> list[tuple[int, SampledToken]]:
        """Pass over a cached entry, and return the indices and scores in it that are still to be reported."""
        scores = list(enumerate(entry, self._entry_start))[self.next_index - self._entry_start :]
        self._move_to_next_entry()
        self.next_index = self._entry_start
        return scores

    def add(self, score: SampledToken) -> tuple[bytes, list[SampledToken]] | None:
        """Take the score at the cursor. Return the key and the entry if this completes one."""
        self._scores.append(score)
        self.next_index += 1
        if self.next_index < self._entry_start + SCORES_PER_ENTRY:
            return None
        key, entry, self._scores = self.key, self._scores, []
        self._move_to_next_entry()
        return (key, entry) if key and len(entry) == SCORES_PER_ENTRY else None

    def _move_to_next_entry(self) -> None:
        self._entry_start += SCORES_PER_ENTRY
        start, end = self._entry_start, self._entry_start + SCORES_PER_ENTRY
        content = self._prompt.tokens[start:end].tobytes() + self._prompt.image_key(start, end)
        self._hash = hashlib.sha256(self._hash + content).digest()


class ScoreCache:
    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, list[SampledToken]] = OrderedDict()  # least recently used first
        self._num_scores = 0

    def get(self, key: bytes | None) -> list[SampledToken] | None:
        if key is None or key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key]

    def put(self, key: bytes, entry: list[SampledToken]) -> None:
        if key not in self._entries:
            self._entries[key] = entry
            self._num_scores += _count_scores(entry)
        while self._num_scores > _MAX_SCORES:
            self._num_scores -= _count_scores(self._entries.popitem(last=False)[1])


def _count_scores(entry: list[SampledToken]) -> int:
    return sum(1 + len(score.top) for score in entry)
