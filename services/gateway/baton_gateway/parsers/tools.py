"""What the tool-call formats share. A call is given out whole; one that cannot be read stays text."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from baton_gateway.parsers.pieces import Parser, Piece, ToolCall
from baton_gateway.parsers.scanner import Scanner

Schemas = Mapping[str, dict[str, Any]]  # of each tool's parameters, by its name


@dataclass(frozen=True)
class ToolFormat:
    sign: str  # found in the chat templates that teach this format
    markers: tuple[str, ...]  # must reach the parser even if they are special tokens
    parser: Callable[[Schemas], Parser]
    arguments_key: str = "arguments"  # in a call that a grammar forces


class _JsonCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


def read_json_call(text: str) -> ToolCall | None:
    """Read `{"name": ..., "arguments": {...}}`. The arguments keep the model's own spelling."""
    try:
        call = msgspec.json.decode(text, type=_JsonCall)
    except (msgspec.DecodeError, RecursionError):
        return None
    arguments = bytes(call.arguments or call.parameters).decode()
    if arguments in ("", "null"):
        arguments = "{}"
    return ToolCall(call.name, arguments) if call.name and arguments.startswith("{") else None


class TaggedCalls:
    """Content with blocks of calls in it, each between two tags."""

    def __init__(
        self,
        opening: str,
        closing: str,
        read: Callable[[str], list[ToolCall]],
        is_whole: Callable[[str], bool],
    ):
        """`read` gives a block's calls. `is_whole` tells the closing tag from the same text in a value."""
        self._opening = opening
        self._closing = closing
        self._read = read
        self._is_whole = is_whole
        self._scanner = Scanner(opening)
        self._block: str | None = None  # with its opening tag, and the gap before that
        self._searched = 0
        self._after_call = False

    def push(self, text: str) -> list[Piece]:
        pieces: list[Piece] = []
        while text:
            if self._block is None:
                if self._after_call:
                    text = text.lstrip()
                    self._after_call = not text
                content, rest = self._scanner.push(text)
                if content:
                    pieces.append(content)
                if rest is None:
                    break
                self._block, self._searched, text = "", 0, rest
            self._block += text
            text = self._close_block(self._block, pieces)
        return pieces

    def flush(self) -> list[Piece]:
        if self._block is None:
            held = self._scanner.flush()
            return [held] if held else []
        # Models sometimes end their turn without the closing tag.
        return [*self._read(self._block.partition(self._opening)[2])] or [self._block]

    def _close_block(self, block: str, pieces: list[Piece]) -> str:
        """If the block is whole, add what it holds to `pieces`, and return the text after it."""
        while (end := block.find(self._closing, self._searched)) >= 0:
            self._searched = end + len(self._closing)
            body = block[:end].partition(self._opening)[2]
            if self._is_whole(body):
                calls = self._read(body)
                pieces.extend(calls or [block[: self._searched]])
                self._block, self._after_call = None, bool(calls)
                return block[self._searched :]
        self._searched = max(self._searched, len(block) - len(self._closing) + 1)
        return ""
