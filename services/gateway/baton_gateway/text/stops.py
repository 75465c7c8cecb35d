"""Matches stop strings in streamed text, and holds back text that could be the start of one."""

from bisect import bisect_left
from collections.abc import Sequence


def partial_match_start(text: str, markers: Sequence[str], start: int = 0) -> int:
    """Return where the longest suffix of `text` begins that is a prefix of one of the sorted `markers`."""
    for index in range(max(start, len(text) - max(map(len, markers), default=0) + 1), len(text)):
        tail = text[index:]
        # Any marker that starts with `tail` sorts right after it.
        if (position := bisect_left(markers, tail)) < len(markers) and markers[position].startswith(tail):
            return index
    return len(text)


class StopStrings:
    """Matches in linear time: a character is ruled out as the start of a stop string at most once."""

    def __init__(self, stops: Sequence[str], *, keep_stop: bool = False):
        self._stops = sorted(stops)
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
        cut = partial_match_start(text, self._stops)
        self._held = text[cut:]
        return text[:cut], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
