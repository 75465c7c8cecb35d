"""`ToolFormat` describes how a model writes tool calls, and reads the tags around them.

A call is emitted once its name is known and its arguments begin. Anything that fails before then is content.
"""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from baton_gateway.parsers.context import CallContext
from baton_gateway.parsers.json_calls import read_json_calls
from baton_gateway.parsers.reader import ReplyReader

ToolSchemas = Mapping[str, dict[str, Any]]  # each tool's parameter schema, by the tool's name
T = TypeVar("T")
FormatReader = Callable[[ReplyReader, CallContext], Awaitable[T]]


@dataclass(frozen=True)
class ParameterTags:
    """How an XML-like format writes one argument: `opening`, key, `middle`, value, `closing`, `gap`."""

    opening: str
    middle: str
    closing: str
    gap: str = "\n"


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    names: tuple[str, ...]  # for --tool-call-parser, as vLLM spells them
    signature: str  # text that identifies this format in a chat template
    # Calls are written as `openings[0]`, `first`, each `call` with `between` them, `last` and `closing`.
    openings: tuple[str, ...]
    first: str = ""
    call: str = '{"name": "NAME", "arguments": ARGUMENTS}'
    between: str | None  # None if a reply can hold only one call
    last: str = ""
    closing: str = ""
    parameter: ParameterTags | None = None  # if None, a grammar requires JSON arguments
    write_arguments: Callable[[dict[str, Any]], str] = lambda value: json.dumps(value, ensure_ascii=False)
    allows_bare: bool = False  # a reply may also start with JSON calls that have no opening
    # How a call begins whose opening the model left out. A tag counts anywhere, other text at a line's start.
    unopened: tuple[str, ...] = ()
    # Whether a call has markup of its own. If not, only `closing` tells an unopened call from ordinary text.
    has_inner_markup: bool = False
    # Reads the calls after an opening and its whitespace, and returns whether they were whole.
    read_calls: FormatReader[bool] = read_json_calls
    read_reply: FormatReader[None] | None = None  # reads all that follows the reasoning
    other_markers: str = ""  # further tokens that the parser needs to see
    end_of_turn: str | None = None  # a token other than EOS that ends a reply with calls

    @property
    def markers(self) -> str:
        """Text that contains every special token that the parser needs to see."""
        tags = vars(self.parameter).values() if self.parameter else ()
        return " ".join((*self.openings, self.call, self.closing, self.other_markers, *tags))

    @property
    def ends(self) -> tuple[str, ...]:
        """The tags that can follow a call, and so end one whose own end is missing."""
        after_arguments = self.call.partition("ARGUMENTS")[2].strip("\n`})")
        return tuple(filter(None, (after_arguments, self.closing, *self.openings)))

    def around_arguments(self, name: str) -> tuple[str, str]:
        before, _, after = self.call.partition("ARGUMENTS")
        if '"NAME"' in before:
            return before.replace('"NAME"', json.dumps(name, ensure_ascii=False)), after
        return before.replace("NAME", name), after

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        """Return the text that the model would have generated for these calls."""
        texts = [
            self._write_arguments(arguments).join(self.around_arguments(name)) for name, arguments in calls
        ]
        listed = (self.between or "").join(texts)
        return "".join((*self.openings[:1], self.first, listed, self.last, self.closing))

    def _write_arguments(self, arguments: dict[str, Any]) -> str:
        if (tags := self.parameter) is None:
            return self.write_arguments(arguments)
        return "".join(
            f"{tags.opening}{key}{tags.middle}"
            + (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            + f"{tags.closing}{tags.gap}"
            for key, value in arguments.items()
        )

    async def read_opening(self, reader: ReplyReader) -> bool:
        """Read an opening, as often as the model wrote it, and return whether there was one."""
        is_opened = False
        while await reader.consume(*self.openings):
            is_opened = True
            await reader.skip_space()
        return is_opened

    async def read_closing(self, reader: ReplyReader) -> bool:
        """Read the closing that follows calls, with any surplus brackets, and return whether it was there."""
        await reader.read_while(r"[\s}\])]")
        is_closed = False
        while self.closing and await reader.consume(self.closing):
            is_closed = True
            await reader.skip_space()
        return is_closed
