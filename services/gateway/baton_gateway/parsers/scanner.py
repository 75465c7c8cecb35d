"""Finds a marker in text that arrives in pieces."""

from baton_gateway.text.stops import undecided_from


class Scanner:
    """Whitespace just before the marker belongs to it, so that is held back too."""

    def __init__(self, marker: str):
        self._marker = marker
        self._held = ""

    def push(self, piece: str) -> tuple[str, str | None]:
        """The text that surely comes before the marker and, once that is there, all the rest."""
        text = self._held + piece
        start = text.find(self._marker)
        before = text[: start if start >= 0 else undecided_from(text, (self._marker,))].rstrip()
        rest = text[len(before) :]
        self._held = "" if start >= 0 else rest
        return before, rest if start >= 0 else None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
