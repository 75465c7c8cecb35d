"""The cursor and the driver with which every format parses a reply as it streams in.

A format is a coroutine that reads a reply from start to end, as if all of it were there. `ReplyReader`
suspends it whenever it needs text that has not arrived, so the result does not depend on how the text was
split. Whatever follows after the format returns is content.

If the length limit truncates a reply, a trailing part that might have become markup is dropped.
"""

import re
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

import msgspec

from baton_gateway.parsers.pieces import Arguments, Call, Piece, Reasoning
from baton_gateway.text.stops import partial_match_start
from baton_wire.messages import FinishReason

Sink = Callable[[str], None]
Reading = Coroutine[Any, Any, None]


@types.coroutine
def _wait_for_text() -> Generator[None, None, None]:
    yield


class ReplyReader:
    def __init__(self, *, parallel_calls: bool):
        self.pieces: list[Piece] = []
        self.thinking = False
        self.ended = False
        self.is_truncated = False  # the reply ended at the length limit
        self._hit_end = False  # a read reached the end of the reply, and would otherwise have waited
        self._text = ""
        self._position = 0
        self._parallel_calls = parallel_calls
        self._num_calls = 0
        self._since_checkpoint: list[str] | None = None

    def feed(self, text: str) -> None:
        self._text, self._position = self._text[self._position :] + text, 0

    def unread(self, text: str) -> None:
        self._text, self._position = text + self._text[self._position :], 0

    def emit_content(self, text: str) -> None:
        if text:
            self.pieces.append(text)

    def emit_reasoning(self, text: str) -> None:
        if text:
            self.pieces.append(Reasoning(text))

    def emit_call(self, name: str) -> None:
        self._since_checkpoint = None
        self._num_calls += 1
        if self._parallel_calls or self._num_calls == 1:
            self.pieces.append(Call(name))

    def emit_arguments(self, text: str) -> None:
        if text and (self._parallel_calls or self._num_calls == 1):
            self.pieces.append(Arguments(text))

    def emit_escaped(self, text: str) -> None:
        """Emit text that is part of a JSON string in the arguments."""
        self.emit_arguments(msgspec.json.encode(text).decode()[1:-1])

    def checkpoint(self, already_read: str = "") -> None:
        """Start recording what is read, so that it can become content if it is not a call after all."""
        self._since_checkpoint = [already_read]

    def end_checkpoint(self) -> str:
        """Return the text since the checkpoint, or nothing if a call began or truncation prevented one."""
        read, self._since_checkpoint = "".join(self._since_checkpoint or ()), None
        return "" if self.is_truncated and self._hit_end else read

    async def sees(self, literal: str) -> bool:
        """Whether the text continues with `literal`, which is left unread."""
        while True:
            ahead = self._text[self._position : self._position + len(literal)]
            if ahead == literal or not literal.startswith(ahead):
                return ahead == literal
            if self.ended:
                self._drop_partial_marker()
                return False
            await _wait_for_text()

    async def consume(self, literal: str) -> bool:
        if found := await self.sees(literal):
            self._advance(self._position + len(literal))
        return found

    async def peek(self) -> str:
        """Return the next character without reading it, or an empty string at the end."""
        while self._position == len(self._text) and not self.ended:
            await _wait_for_text()
        if self._position == len(self._text):
            self._hit_end = True
        return self._text[self._position : self._position + 1]

    async def read_character(self) -> str:
        length = len(await self.peek())  # before `_position` is read, since waiting for text moves it
        return self._advance(self._position + length)

    async def read_while(self, characters: str, sink: Sink | None = None) -> str:
        """Read characters of a regex class. They go to `sink` if there is one, and are returned otherwise."""
        parts: list[str] = []
        while True:
            match = re.compile(f"{characters}*").match(self._text, self._position)
            assert match
            (sink or parts.append)(self._advance(match.end()))
            if self.ended or self._position < len(self._text):
                self._hit_end |= self._position == len(self._text)
                return "".join(parts)
            await _wait_for_text()

    async def skip_space(self) -> str:
        return await self.read_while(r"\s")

    async def read_until(self, markers: tuple[str, ...], sink: Sink) -> str | None:
        """Pass text to `sink` up to the first of the markers. Returns that marker, or None at the end."""
        pattern, in_order = re.compile("|".join(map(re.escape, markers)) or "(?!)"), sorted(markers)
        while not (match := pattern.search(self._text, self._position)):
            is_whole = self.ended and not self.is_truncated
            end = len(self._text) if is_whole else partial_match_start(self._text, in_order, self._position)
            sink(self._advance(end))
            if self.ended:
                self._drop_partial_marker()
                return None
            await _wait_for_text()
        sink(self._advance(match.start()))
        return self._advance(match.end())

    async def read_text_until(self, markers: tuple[str, ...], sink: Sink) -> tuple[str | None, str]:
        """Like `read_until`, but trailing whitespace is returned with the marker instead of passed on."""
        trailing: list[str] = []

        def trim(text: str) -> None:
            if words := text.rstrip():
                sink("".join(trailing) + words)
                trailing.clear()
            trailing.append(text[len(words) :])

        return await self.read_until(markers, trim), "".join(trailing)

    def read_remaining(self) -> str:
        return self._advance(len(self._text))

    def _drop_partial_marker(self) -> None:
        """Drop a trailing partial marker if the reply was truncated. Otherwise it is ordinary text."""
        self._hit_end = True
        if self.is_truncated:
            self._position = len(self._text)

    def _advance(self, end: int) -> str:
        read, self._position = self._text[self._position : end], end
        if self._since_checkpoint is not None:
            self._since_checkpoint.append(read)
        return read


class ReplyParser:
    """Runs a format's coroutine over one reply, and returns the pieces that it emits, never empty ones."""

    def __init__(self, read: Callable[[ReplyReader], Reading], *, parallel_calls: bool = True):
        self._reader = ReplyReader(parallel_calls=parallel_calls)
        self._coroutine = read(self._reader)
        self._has_returned = False
        self._resume()

    @property
    def thinking(self) -> bool:
        return self._reader.thinking

    def push(self, text: str, finish: FinishReason | None = None) -> list[Piece]:
        """Parse more text. Pass `finish` with the last of it."""
        if self._has_returned:
            return [text] if text else []
        reader = self._reader
        reader.feed(text)
        reader.ended, reader.is_truncated = finish is not None, finish == "length"
        self._resume()
        pieces, reader.pieces = reader.pieces, []
        return pieces

    def _resume(self) -> None:
        try:
            self._coroutine.send(None)
        except StopIteration:
            self._has_returned = True
            self._reader.emit_content(self._reader.read_remaining())
