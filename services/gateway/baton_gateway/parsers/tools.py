"""What describes a format of tool calls, and the reading that most formats share.

A call is given out once its name is known and its arguments begin. What fails before that point stays text.
"""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from baton_gateway.parsers.json_calls import read_json_calls
from baton_gateway.parsers.reader import ReplyReader

Schemas = Mapping[str, dict[str, Any]]  # of each tool's parameters, by its name


@dataclass(frozen=True)
class Parameter:
    """How an XML-like format writes one argument: `opening`, key, `middle`, value, `closing`, `gap`."""

    opening: str
    middle: str
    closing: str
    gap: str = "\n"


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    names: tuple[str, ...]  # for --tool-call-parser, as vLLM spells them
    sign: str  # found in the chat templates that teach this format
    # Calls are written as `openings[0]`, `first`, each `call` with `between` them, `last` and `closing`.
    openings: tuple[str, ...]
    first: str = ""
    call: str = '{"name": "NAME", "arguments": ARGUMENTS}'
    between: str | None  # None if a reply holds only one
    last: str = ""
    closing: str = ""
    parameter: Parameter | None = None  # without one, a grammar asks for the arguments as JSON
    write_arguments: Callable[[dict[str, Any]], str] = lambda value: json.dumps(value, ensure_ascii=False)
    bare: bool = False  # a reply may also begin with JSON calls that nothing announces
    # Reads the calls after an opening, and says whether they were well-formed.
    read_calls: Callable[[ReplyReader, Schemas], Awaitable[bool]] = lambda reader, _: read_json_calls(reader)
    read_reply: Callable[[ReplyReader, Schemas], Awaitable[None]] | None = None  # replaces all of `read`
    other_markers: str = ""  # tokens that the reading needs, besides those above
    end_of_turn: str | None = None  # a token that ends a reply with calls, if the usual one does not

    @property
    def markers(self) -> str:
        """The special tokens in this text must reach the parser."""
        tags = vars(self.parameter).values() if self.parameter else ()
        return " ".join((*self.openings, self.call, self.closing, self.other_markers, *tags))

    def around_arguments(self, name: str) -> tuple[str, str]:
        before, _, after = self.call.partition("ARGUMENTS")
        if '"NAME"' in before:
            return before.replace('"NAME"', json.dumps(name, ensure_ascii=False)), after
        return before.replace("NAME", name), after

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        """The text that a model would have written for these calls."""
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

    async def read(self, reader: ReplyReader, schemas: Schemas, *, only_at_start: bool = False) -> None:
        """Read content with calls in it. `only_at_start` is for content that a schema shapes."""
        if self.read_reply:
            return await self.read_reply(reader, schemas)
        if self.bare and not (only_at_start and self.openings):
            await _read_bare_calls(reader, schemas)
        if not self.openings or (only_at_start and not await reader.sees(self.openings[0])):
            return None
        while True:
            opening, gap = await reader.prose(self.openings, reader.content)
            if opening is None:
                return reader.content(gap)
            reader.mark(gap + opening)
            well_formed = await self.read_calls(reader, schemas)
            if (unread := reader.unmark()) and not well_formed:
                reader.content(unread)
            else:
                await reader.space()
                await reader.take(self.closing)  # models sometimes end their turn without it
                await reader.space()


async def _read_bare_calls(reader: ReplyReader, schemas: Schemas) -> None:
    """With no tag to go by, an object is a call only if it names a tool that was offered."""
    reader.mark()
    await reader.space()
    while await reader.peek() in ("{", "["):
        await read_json_calls(reader, among=schemas)
        if unread := reader.unmark():
            reader.put_back(unread)
            return
        await reader.run(r"[;\s]")
        reader.mark()
    reader.put_back(reader.unmark())
