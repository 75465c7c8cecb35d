"""The parts of a reply. Plain `str` is content."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object


Piece = str | Reasoning | ToolCall


class Parser(Protocol):
    """Fed a model's text in any pieces, it gives the same reply. No piece that it gives is empty."""

    def push(self, text: str) -> list[Piece]: ...
    def flush(self) -> list[Piece]: ...


class PlainText:
    def push(self, text: str) -> list[Piece]:
        return [text] if text else []

    def flush(self) -> list[Piece]:
        return []


class FirstCallOnly:
    def __init__(self, parser: Parser):
        self._parser = parser
        self._calls = 0

    def push(self, text: str) -> list[Piece]:
        return [piece for piece in self._parser.push(text) if self._admits(piece)]

    def flush(self) -> list[Piece]:
        return [piece for piece in self._parser.flush() if self._admits(piece)]

    def _admits(self, piece: Piece) -> bool:
        if isinstance(piece, ToolCall):
            self._calls += 1
            return self._calls == 1
        return True
