"""`ToolFormat` describes how a model writes tool calls, and parses the part that most formats share.

A call is emitted once its name is known and its arguments begin. Anything that fails before then is content.
"""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from baton_gateway.parsers.json_calls import read_json_calls
from baton_gateway.parsers.reader import ReplyReader

ToolSchemas = Mapping[str, dict[str, Any]]  # each tool's parameter schema, by the tool's name
T = TypeVar("T")
FormatReader = Callable[[ReplyReader, ToolSchemas], Awaitable[T]]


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
    # Reads the calls after an opening and its whitespace, and returns whether they were well-formed.
    read_calls: FormatReader[bool] = lambda reader, _: read_json_calls(reader)
    read_reply: FormatReader[None] | None = None  # replaces all of `read`
    other_markers: str = ""  # further tokens that the parser needs to see
    end_of_turn: str | None = None  # a token other than EOS that ends a reply with calls

    @property
    def markers(self) -> str:
        """Text that contains every special token that the parser needs to see."""
        tags = vars(self.parameter).values() if self.parameter else ()
        return " ".join((*self.openings, self.call, self.closing, self.other_markers, *tags))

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

    async def read(self, reader: ReplyReader, schemas: ToolSchemas, *, only_at_start: bool = False) -> None:
        """Parse content and the calls in it. With `only_at_start`, a tag inside the content is just text."""
        if self.read_reply:
            return await self.read_reply(reader, schemas)
        if self.allows_bare and not (only_at_start and self.openings):
            await _read_bare_calls(reader, schemas)
        if not self.openings or (only_at_start and not await reader.sees(self.openings[0])):
            return None
        while True:
            opening, gap = await reader.read_text_until(self.openings, reader.emit_content)
            if opening is None:
                return reader.emit_content(gap)
            reader.checkpoint(gap + opening)
            await reader.skip_space()
            is_valid = await self.read_calls(reader, schemas)
            if (text := reader.end_checkpoint()) and not is_valid:
                reader.emit_content(text)
            else:
                await reader.skip_space()
                await reader.consume(self.closing)  # models sometimes end their turn without it
                await reader.skip_space()


async def _read_bare_calls(reader: ReplyReader, schemas: ToolSchemas) -> None:
    """Read JSON calls that have no opening. An object is a call only if it names an offered tool."""
    reader.checkpoint()
    await reader.skip_space()
    while await reader.peek() in ("{", "["):
        await read_json_calls(reader, names=schemas)
        if text := reader.end_checkpoint():
            reader.unread(text)
            return
        await reader.read_while(r"[;\s]")
        reader.checkpoint()
    reader.unread(reader.end_checkpoint())
