"""Stop strings in text that arrives in pieces."""

from collections.abc import Sequence


def undecided_from(text: str, markers: Sequence[str]) -> int:
    """Where the longest tail of `text` begins that could still grow into one of the markers."""
    earliest = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1), earliest)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest


class StopStrings:
    def __init__(self, stops: Sequence[str]):
        self._stops = stops
        self._held = ""

    def push(self, piece: str, *, armed: bool = True) -> tuple[str, bool]:
        """The text that is safe to show, and whether a stop ended it. Unless armed, stops are plain text."""
        text = self._held + piece
        if armed and (starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]):
            self._held = ""
            return text[: min(starts)], True
        cut = undecided_from(text, self._stops)
        self._held = text[cut:]
        return text[:cut], False

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
