"""Gemma 4: `<|tool_call>call:f{k:<|"|>text<|"|>,n:[1]}<tool_call|>`, which is JSON with other quoting."""

from baton_gateway.parsers.json_calls import copy_json
from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.reasoning import ReasoningFormat
from baton_gateway.parsers.tools import ToolFormat, ToolSchemas
from baton_gateway.parsers.xml_calls import as_json, to_json_literal

_QUOTE = '<|"|>'


async def _translate_object(reader: ReplyReader) -> bool:
    open_brackets: list[str] = []
    is_key = False
    while True:
        await reader.skip_space()
        character = await reader.peek()
        if await reader.consume(_QUOTE):
            reader.emit_arguments('"')
            if not await reader.read_until((_QUOTE,), reader.emit_escaped):
                return False
            reader.emit_arguments('"')
        elif character in ("", "<"):
            return False
        elif character == '"':  # under a grammar, the model writes plain JSON
            await copy_json(reader, reader.emit_arguments)
        elif character in "{}[],:":
            reader.emit_arguments(await reader.read_character())
            if character in "{[":
                open_brackets.append(character)
            elif character in "}]":
                open_brackets.pop()
                if not open_brackets:
                    return True
            is_key = character in "{," and open_brackets[-1] == "{"
        elif is_key:
            reader.emit_arguments(as_json((await reader.read_while("[^:<]")).rstrip()))
        else:
            word = (await reader.read_while(r"[^,}\]<]")).rstrip()
            reader.emit_arguments(to_json_literal(word) or as_json(word))


async def _read_calls(reader: ReplyReader, schemas: ToolSchemas) -> bool:
    if not await reader.consume("call:"):
        return False
    name = await reader.read_while("[^{<\n]")
    if not name or not await reader.sees("{"):
        return False
    reader.emit_call(name)
    return await _translate_object(reader)


FORMAT = ToolFormat(
    names=("gemma4",),
    signature="<|tool_call>",
    openings=("<|tool_call>",),
    call="call:NAMEARGUMENTS",
    between="<tool_call|><|tool_call>",
    closing="<tool_call|>",
    read_calls=_read_calls,
    other_markers=_QUOTE,
    end_of_turn="<|tool_response>",
)
REASONING = ReasoningFormat(
    names=("gemma4",), signature="<channel|>", opening="<|channel>thought", closing="<channel|>"
)
