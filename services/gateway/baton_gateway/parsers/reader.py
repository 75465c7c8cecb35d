"""The cursor and the driver with which every format parses a reply as it streams in.

A format is a coroutine that reads a reply from start to end, as if all of it were there. `ReplyReader`
suspends it whenever it needs text that has not arrived, so the result does not depend on how the text was
split. Whatever follows after the format returns is content.

If the length limit truncates a reply, a trailing part that might have become markup is dropped. Before a
stop string that part stays text. Either can cut a call short.
"""

import re
import types
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from baton_gateway.parsers.pieces import Arguments, Call, Piece, Reasoning, merged
from baton_gateway.text.stops import PartialMatcher
from baton_wire.messages import FinishReason

Sink = Callable[[str], None]
Reading = Coroutine[Any, Any, None]


@types.coroutine
def _wait_for_text() -> Generator[None, None, None]:
    yield


@lru_cache(maxsize=256)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")


_partial_matcher = lru_cache(maxsize=256)(PartialMatcher)


@dataclass
class Trial:
    """A tentative reading. Unless `keep` is set, its text is read again and its pieces are discarded."""

    keep: bool = False
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class ReplyReader:
    def __init__(self, *, parallel_calls: bool):
        self.pieces: list[Piece] = []  # those that are ready for the client
        self.thinking = False
        self.ended = False
        self.is_truncated = False  # the reply ended at the length limit
        self.cut_by: str | None = None  # the stop string at which the reply ended
        self.num_calls = 0
        self.offset = 0  # the number of characters that have been read
        self._hit_end = False  # a read reached the end of the reply, and would otherwise have waited
        self._text = ""
        self._position = 0
        self._parallel_calls = parallel_calls
        self._output = self.pieces  # a trial has a list of its own
        self._recorded: list[str] | None = None  # the text of the current trial
        self._since_checkpoint: list[str] | None = None

    @property
    def is_cut_off(self) -> bool:
        """Whether reading has run into the length limit."""
        return self.is_truncated and self._hit_end

    def is_call_cut(self, ends: tuple[str, ...]) -> bool:
        """Whether reading has run into the length limit, or into a stop string that is none of `ends`."""
        is_interrupted = self.cut_by is not None and not self.cut_by.lstrip().startswith(ends)
        return self._hit_end and (self.is_truncated or is_interrupted)

    def feed(self, text: str) -> None:
        self._text, self._position = self._text[self._position :] + text, 0

    def emit_content(self, text: str) -> None:
        if text:
            self._output.append(text)

    def emit_reasoning(self, text: str) -> None:
        if text:
            self._output.append(Reasoning(text))

    def emit_call(self, name: str) -> None:
        self._since_checkpoint = None
        self.num_calls += 1
        if self._parallel_calls or self.num_calls == 1:
            self._output.append(Call(name))

    def emit_arguments(self, text: str) -> None:
        if text and (self._parallel_calls or self.num_calls == 1):
            self._output.append(Arguments(text))

    def checkpoint(self) -> None:
        """Start recording what is read, so that it can become content if it is not a call after all."""
        self._since_checkpoint = []

    def end_checkpoint(self) -> str:
        """Return the text since the checkpoint, or nothing if a call began or truncation prevented one."""
        read, self._since_checkpoint = "".join(self._since_checkpoint or ()), None
        return "" if self.is_cut_off else read

    def unread(self, text: str) -> None:
        """Go back over the text that was read last. A trial goes back by itself, and must not call this."""
        self.offset -= len(text)
        if len(text) <= self._position:
            self._position -= len(text)
        else:
            self._text, self._position = text + self._text[self._position :], 0

    @contextmanager
    def trial(self) -> Iterator[Trial]:
        """Read ahead. Nothing reaches the client until the trial has ended and is kept."""
        output, recorded, since_checkpoint = self._output, self._recorded, self._since_checkpoint
        num_calls, hit_end = self.num_calls, self._hit_end
        trial = Trial()
        self._output, self._recorded, self._since_checkpoint = [], trial.parts, None
        yield trial
        if trial.keep:
            output += self._output
            for record in (recorded, since_checkpoint):
                if record is not None:
                    record += trial.parts
        else:
            self.unread(trial.text)
            self.num_calls, self._hit_end = num_calls, hit_end
        self._output, self._recorded, self._since_checkpoint = output, recorded, since_checkpoint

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

    async def sees_any(self, literals: tuple[str, ...]) -> bool:
        """Whether the text continues with one of `literals`. Unlike `sees`, it drops nothing at the limit."""
        while not self._text.startswith(literals, self._position):
            if self.ended or not _partial_matcher(literals).is_prefix(self._text, self._position):
                return False
            await _wait_for_text()
        return True

    async def consume(self, *literals: str) -> bool:
        """Read the first of the `literals` that the text continues with, and return whether there was one."""
        for literal in literals:
            if await self.sees(literal):
                self._advance(self._position + len(literal))
                return True
        return False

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
        pattern, sink = re.compile(f"{characters}*"), sink or parts.append
        while True:
            match = pattern.match(self._text, self._position)
            assert match
            sink(self._advance(match.end()))
            if self.ended or self._position < len(self._text):
                self._hit_end |= self._position == len(self._text)
                return "".join(parts)
            await _wait_for_text()

    async def skip_space(self) -> str:
        return await self.read_while(r"\s")

    async def read_up_to(self, markers: tuple[str, ...], sink: Sink) -> str | None:
        """Pass text to `sink` up to the first of the markers, which is left unread and is returned."""
        pattern, partial = _any_of(markers), _partial_matcher(markers)
        while not (match := pattern.search(self._text, self._position)):
            is_whole = self.ended and not self.is_truncated
            sink(self._advance(len(self._text) if is_whole else partial.find(self._text, self._position)))
            if self.ended:
                self._drop_partial_marker()
                return None
            await _wait_for_text()
        sink(self._advance(match.start()))
        return match[0]

    async def read_until(self, markers: tuple[str, ...], sink: Sink) -> str | None:
        """Like `read_up_to`, but the marker is read too."""
        if marker := await self.read_up_to(markers, sink):
            self._advance(self._position + len(marker))
        return marker

    def read_remaining(self) -> str:
        return self._advance(len(self._text))

    def _drop_partial_marker(self) -> None:
        """Drop a trailing partial marker if the reply was truncated. Otherwise it is ordinary text."""
        self._hit_end = True
        if self.is_truncated:
            self.read_remaining()

    def _advance(self, end: int) -> str:
        read, self._position = self._text[self._position : end], end
        self.offset += len(read)
        if self._recorded is not None:
            self._recorded.append(read)
        if self._since_checkpoint is not None:
            self._since_checkpoint.append(read)
        return read


class ReplyParser:
    """Runs a format's coroutine over one reply, and returns the pieces that it emits, never empty ones."""

    __slots__ = ("_coroutine", "_has_returned", "_reader", "thinking")

    def __init__(self, read: Callable[[ReplyReader], Reading], *, parallel_calls: bool = True):
        self._reader = ReplyReader(parallel_calls=parallel_calls)
        self._coroutine = read(self._reader)
        self._has_returned = False
        self.thinking = False  # whether the text so far ends inside the reasoning
        self._resume()

    def push(self, text: str, finish: FinishReason | None = None, cut_by: str | None = None) -> list[Piece]:
        """Parse more text. With the last of it, pass `finish`, and any stop string that it was `cut_by`."""
        if self._has_returned:
            return [text] if text else []
        reader = self._reader
        reader.feed(text)
        if finish:
            reader.ended, reader.is_truncated, reader.cut_by = True, finish == "length", cut_by
        self._resume()
        pieces = merged(reader.pieces)
        reader.pieces.clear()
        return pieces

    def _resume(self) -> None:
        try:
            self._coroutine.send(None)
        except StopIteration:
            self._has_returned = True
            self._reader.emit_content(self._reader.read_remaining())
        self.thinking = self._reader.thinking
