"""Reads text that arrives in pieces.

A format is a coroutine that reads a reply from start to end, as if all of it were there. `Reader` suspends it
whenever the next step depends on text still to come, so the result cannot depend on where pieces were cut.
Whatever follows once the format has returned is content.

Where the length limit cuts a reply, what might have become markup is dropped.
"""

import re
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from baton_gateway.parsers.pieces import Arguments, Call, Piece, Reasoning
from baton_gateway.text.stops import undecided_from

Sink = Callable[[str], None]
Reading = Coroutine[Any, Any, None]


@types.coroutine
def _more_text() -> Generator[None, None, None]:
    yield


class ReplyReader:
    def __init__(self, *, many_calls: bool):
        self.pieces: list[Piece] = []
        self.thinking = False
        self.ended = False
        self.is_cut = False  # it ended at the length limit
        self._wanted_more = False  # a step has met the end, and would otherwise have waited
        self._text = ""
        self._at = 0
        self._many_calls = many_calls
        self._calls = 0
        self._tentative: list[str] | None = None

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def put_back(self, text: str) -> None:
        self._text, self._at = text + self._text[self._at :], 0

    def content(self, text: str) -> None:
        if text:
            self.pieces.append(text)

    def reasoning(self, text: str) -> None:
        if text:
            self.pieces.append(Reasoning(text))

    def call(self, name: str) -> None:
        self._tentative = None
        self._calls += 1
        if self._many_calls or self._calls == 1:
            self.pieces.append(Call(name))

    def arguments(self, text: str) -> None:
        if text and (self._many_calls or self._calls == 1):
            self.pieces.append(Arguments(text))

    def mark(self, already_read: str = "") -> None:
        """Keep what is read from here on, in case no call comes of it."""
        self._tentative = [already_read]

    def unmark(self) -> str:
        """What was read since the mark, unless a call has begun, or the cut kept one from beginning."""
        read, self._tentative = "".join(self._tentative or ()), None
        return "" if self.is_cut and self._wanted_more else read

    async def sees(self, literal: str) -> bool:
        while True:
            ahead = self._text[self._at : self._at + len(literal)]
            if ahead == literal or not literal.startswith(ahead):
                return ahead == literal
            if self.ended:
                self._drop_if_cut()
                return False
            await _more_text()

    async def take(self, literal: str) -> bool:
        if found := await self.sees(literal):
            self._advance(self._at + len(literal))
        return found

    async def peek(self) -> str:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self.ended:
            await _more_text()
        if self._at == len(self._text):
            self._wanted_more = True
        return self._text[self._at : self._at + 1]

    async def character(self) -> str:
        character = await self.peek()
        return self._advance(self._at + len(character))

    async def run(self, characters: str, sink: Sink | None = None) -> str:
        """Read on through a regex class of characters. They are returned, unless a sink gets them."""
        parts: list[str] = []
        while True:
            match = re.compile(f"{characters}*").match(self._text, self._at)
            assert match
            (sink or parts.append)(self._advance(match.end()))
            if self.ended or self._at < len(self._text):
                self._wanted_more |= self._at == len(self._text)
                return "".join(parts)
            await _more_text()

    async def space(self) -> str:
        return await self.run(r"\s")

    async def until(self, markers: tuple[str, ...], sink: Sink) -> str | None:
        """Pass on the text before the first of the markers, and return that marker, if one comes."""
        pattern, in_order = re.compile("|".join(map(re.escape, markers)) or "(?!)"), sorted(markers)
        while not (match := pattern.search(self._text, self._at)):
            is_whole = self.ended and not self.is_cut
            sink(
                self._advance(len(self._text) if is_whole else undecided_from(self._text, in_order, self._at))
            )
            if self.ended:
                self._drop_if_cut()
                return None
            await _more_text()
        sink(self._advance(match.start()))
        return self._advance(match.end())

    async def prose(self, markers: tuple[str, ...], sink: Sink) -> tuple[str | None, str]:
        """Like `until`, but whitespace at the end is not passed on: it is returned with the marker."""
        gap: list[str] = []

        def trim(text: str) -> None:
            if words := text.rstrip():
                sink("".join(gap) + words)
                gap.clear()
            gap.append(text[len(words) :])

        return await self.until(markers, trim), "".join(gap)

    def rest(self) -> str:
        """All that has arrived and has not been read."""
        return self._advance(len(self._text))

    def _drop_if_cut(self) -> None:
        """The rest is the start of a marker. It is text only if the model itself ended there."""
        self._wanted_more = True
        if self.is_cut:
            self._at = len(self._text)

    def _advance(self, end: int) -> str:
        read, self._at = self._text[self._at : end], end
        if self._tentative is not None:
            self._tentative.append(read)
        return read


class ReplyParser:
    """Runs a format over one reply. No piece that it gives is empty."""

    def __init__(self, read: Callable[[ReplyReader], Reading], *, many_calls: bool = True):
        self._reader = ReplyReader(many_calls=many_calls)
        self._reading = read(self._reader)
        self._has_returned = False
        self._resume()

    @property
    def thinking(self) -> bool:
        return self._reader.thinking

    def push(self, text: str, *, last: bool = False, cut: bool = False) -> list[Piece]:
        """`cut` says that this last text is where the length limit fell."""
        if self._has_returned:
            return [text] if text else []
        reader = self._reader
        reader.feed(text)
        reader.ended, reader.is_cut = last, cut
        self._resume()
        pieces, reader.pieces = reader.pieces, []
        return pieces

    def _resume(self) -> None:
        try:
            self._reading.send(None)
        except StopIteration:
            self._has_returned = True
            self._reader.content(self._reader.rest())
