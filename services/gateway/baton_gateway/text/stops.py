"""Matches stop strings in streamed text, and holds back text that could be the start of one."""

from bisect import bisect_left
from collections.abc import Sequence


class PartialMatcher:
    """Finds text that more text could turn into one of some markers."""

    def __init__(self, markers: Sequence[str]):
        self._markers = sorted(markers)
        self._longest = max(map(len, markers), default=0)
        self._first_characters = {marker[:1] for marker in markers}

    def is_prefix(self, text: str, start: int) -> bool:
        """Whether a marker begins with all of `text` from `start` on."""
        tail = text[start : start + self._longest + 1]
        position = bisect_left(self._markers, tail)  # any marker that starts with `tail` sorts right after it
        return position < len(self._markers) and self._markers[position].startswith(tail)

    def find(self, text: str, start: int = 0) -> int:
        """Return where the longest suffix of `text` begins that is a prefix of a marker."""
        for index in range(max(start, len(text) - self._longest + 1), len(text)):
            if text[index] in self._first_characters and self.is_prefix(text, index):
                return index
        return len(text)


class StopStrings:
    """Matches in linear time: a character is ruled out as the start of a stop string at most once."""

    def __init__(self, stops: Sequence[str], *, keep_stop: bool = False):
        self._stops = stops
        self._partial = PartialMatcher(stops)
        self._keep_stop = keep_stop
        self._held = ""

    def push(self, piece: str, *, enabled: bool = True) -> tuple[str, str | None]:
        """Return the text that is safe to emit, and the stop string that ended it, if `enabled`."""
        text, seen = self._held + piece, len(self._held)
        found = [
            (start, stop)
            for stop in (self._stops if enabled else ())
            if (start := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]
        if found:
            start, stop = min(found)
            self._held = ""
            return text[: start + len(stop) * self._keep_stop], stop
        cut = self._partial.find(text)
        self._held = text[cut:]
        return text[:cut], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
