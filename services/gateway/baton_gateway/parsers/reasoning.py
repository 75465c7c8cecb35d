"""Reasoning between `<think>` and `</think>`, as Qwen3 and MiniMax-M2 write it."""

from typing import Literal

from baton_gateway.parsers.pieces import Parser, Piece, Reasoning
from baton_gateway.parsers.scanner import Scanner

OPEN = "<think>"
CLOSE = "</think>"

Thinking = Literal["possible", "open", "closed"]


def thinking_after(prompt: str) -> Thinking:
    """MiniMax-M2's prompt ends inside the reasoning. Qwen3's ends before it, or after it if that is off."""
    tail = prompt.rstrip()
    return "open" if tail.endswith(OPEN) else "closed" if tail.endswith(CLOSE) else "possible"


class ReasoningParser:
    """Splits off reasoning at the start of a reply, and hands the rest to `answer`."""

    def __init__(self, thinking: Thinking, answer: Parser):
        self.thinking = thinking
        self._answer = answer
        self._opening = ""
        self._scanner = Scanner(CLOSE)
        self._after_marker = thinking == "open"

    def push(self, text: str) -> list[Piece]:
        pieces: list[Piece] = []
        if self.thinking == "possible":
            text = self._decide(text)
        if self.thinking == "open":
            thought, rest = self._scanner.push(self._trim(text))
            if thought:
                pieces.append(Reasoning(thought))
            if rest is None:
                return pieces
            self.thinking, self._after_marker = "closed", True
            text = rest.partition(CLOSE)[2]
        return pieces + self._answer.push(self._trim(text))

    def flush(self) -> list[Piece]:
        if self.thinking == "open":
            held = self._scanner.flush().rstrip()
            return [Reasoning(held)] if held else []
        return self._answer.push(self._opening) + self._answer.flush()

    def _decide(self, text: str) -> str:
        self._opening += text
        start = self._opening.lstrip()
        if start.startswith(OPEN):
            self.thinking, self._after_marker, text = "open", True, start.removeprefix(OPEN)
        elif OPEN.startswith(start):
            return ""
        else:
            self.thinking, text = "closed", self._opening
        self._opening = ""
        return text

    def _trim(self, text: str) -> str:
        if self._after_marker:
            text = text.lstrip("\n")
            self._after_marker = not text
        return text
