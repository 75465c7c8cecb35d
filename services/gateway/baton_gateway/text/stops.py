"""Stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence


def undecided_from(text: str, markers: Sequence[str], start: int = 0) -> int:
    """Where the longest tail of `text` begins that could still grow into one of the sorted `markers`."""
    for place in range(max(start, len(text) - max(map(len, markers), default=0) + 1), len(text)):
        tail = text[place:]
        # Whatever begins with the tail sorts right after it.
        if (at := bisect_left(markers, tail)) < len(markers) and markers[at].startswith(tail):
            return place
    return len(text)


class StopStrings:
    """A character is given up as the start of a stop at most once, so the cost follows the text's length."""

    def __init__(self, stops: Sequence[str], *, keep_stop: bool = False):
        self._stops = sorted(stops)
        self._keep_stop = keep_stop
        self._held = ""

    def push(self, piece: str, *, armed: bool = True) -> tuple[str, str | None]:
        """The text that is safe to show, and the stop that ended it. Unless armed, stops are plain text."""
        text, seen = self._held + piece, len(self._held)
        found = [
            (start, stop)
            for stop in (self._stops if armed else ())
            if (start := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]
        if found:
            start, stop = min(found)
            self._held = ""
            return text[: start + len(stop) * self._keep_stop], stop
        cut = undecided_from(text, self._stops)
        self._held = text[cut:]
        return text[:cut], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
