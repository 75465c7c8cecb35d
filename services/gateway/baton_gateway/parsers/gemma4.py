"""Gemma 4: `<|tool_call>call:f{k:<|"|>text<|"|>,n:[1]}<tool_call|>`, which is JSON with other quoting."""

from baton_gateway.parsers.json_calls import copy_json
from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.reasoning import ReasoningFormat
from baton_gateway.parsers.tools import Schemas, ToolFormat
from baton_gateway.parsers.xml_calls import as_json, respelt

_QUOTE = '<|"|>'


async def _translate_object(reader: ReplyReader) -> bool:
    open_brackets: list[str] = []
    is_key = False
    while True:
        await reader.space()
        mark = await reader.peek()
        if await reader.take(_QUOTE):
            reader.arguments('"')
            if not await reader.until((_QUOTE,), lambda text: reader.arguments(as_json(text)[1:-1])):
                return False
            reader.arguments('"')
        elif mark in ("", "<"):
            return False
        elif mark == '"':  # a grammar asks for plain JSON
            await copy_json(reader, reader.arguments)
        elif mark in "{}[],:":
            reader.arguments(await reader.character())
            if mark in "{[":
                open_brackets.append(mark)
            elif mark in "}]":
                open_brackets.pop()
                if not open_brackets:
                    return True
            is_key = mark in "{," and open_brackets[-1] == "{"
        elif is_key:
            reader.arguments(as_json((await reader.run("[^:<]")).rstrip()))
        else:
            word = (await reader.run(r"[^,}\]<]")).rstrip()
            reader.arguments(respelt(word) or as_json(word))


async def _read_calls(reader: ReplyReader, schemas: Schemas) -> bool:
    await reader.space()
    if not await reader.take("call:"):
        return False
    name = await reader.run("[^{<\n]")
    if not name or not await reader.sees("{"):
        return False
    reader.call(name)
    return await _translate_object(reader)


FORMAT = ToolFormat(
    names=("gemma4",),
    sign="<|tool_call>",
    openings=("<|tool_call>",),
    call="call:NAMEARGUMENTS",
    between="<tool_call|><|tool_call>",
    closing="<tool_call|>",
    read_calls=_read_calls,
    other_markers=_QUOTE,
    end_of_turn="<|tool_response>",
)
REASONING = ReasoningFormat(
    names=("gemma4",), sign="<channel|>", opening="<|channel>thought", closing="<channel|>"
)
