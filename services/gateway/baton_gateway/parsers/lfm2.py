"""LFM2: `<|tool_call_start|>[f(text='a', n=[1]), g()]<|tool_call_end|>`, a list of calls in Python."""

from typing import Any

from baton_gateway.parsers.json_calls import copy_json
from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.tools import ToolFormat, ToolSchemas
from baton_gateway.parsers.xml_calls import as_json, to_json_literal


async def _translate_string(reader: ReplyReader) -> bool:
    """Convert a string to JSON. The template escapes nothing, so a quote ends it only before a delimiter."""
    quote = await reader.read_character()
    reader.emit_arguments('"')
    while True:
        await reader.read_while(rf"[^{quote}\\]", reader.emit_escaped)
        if not (character := await reader.read_character()):
            return False
        following = await reader.peek()
        if character == quote and following in ("", *",:)]}"):
            reader.emit_arguments('"')
            return True
        if character == "\\" and following and following in "\"'\\bfnrtu":
            reader.emit_arguments(f"\\{await reader.read_character()}".replace("\\'", "'"))
        else:
            reader.emit_escaped(character)


async def _translate_value(reader: ReplyReader) -> bool:
    depth = 0
    while True:
        await reader.skip_space()
        if (character := await reader.peek()) in ("", "<"):
            return False
        if character in "\"'":
            if not await _translate_string(reader):
                return False
        elif character in "{}[](),:":
            depth += (character in "{[(") - (character in "}])")
            reader.emit_arguments((await reader.read_character()).replace("(", "[").replace(")", "]"))
        else:
            word = (await reader.read_while(r"[^,:)}\]<]")).rstrip()
            reader.emit_arguments(to_json_literal(word) or as_json(word))
        if depth <= 0:
            return not depth


async def _translate_arguments(reader: ReplyReader) -> bool:
    if await reader.sees("{"):  # under a grammar, the model writes plain JSON
        return await copy_json(reader, reader.emit_arguments) and await reader.consume(")")
    reader.emit_arguments("{")
    comma = ""
    while not await reader.consume(")"):
        key = (await reader.read_while("[^=)<]")).strip()
        if not await reader.consume("="):
            return False
        reader.emit_arguments(f"{comma}{as_json(key)}:")
        if not await _translate_value(reader):
            return False
        await reader.read_while(r"[,\s]")
        comma = ","
    reader.emit_arguments("}")
    return True


async def _read_calls(reader: ReplyReader, schemas: ToolSchemas) -> bool:
    if not await reader.consume("["):
        return False
    while not await reader.consume("]"):
        name = (await reader.read_while(r"[^(\]<\n]")).strip()
        if not name or not await reader.consume("("):
            return False
        reader.emit_call(name)
        if not await _translate_arguments(reader):
            return False
        await reader.read_while(r"[,\s]")
    return True


def _keyword_arguments(arguments: dict[str, Any]) -> str:
    return ", ".join(
        f"{key}={as_json(value) if isinstance(value, str) else repr(value)}"
        for key, value in arguments.items()
    )


FORMAT = ToolFormat(
    names=("lfm2",),
    signature='"List of tools: ',
    openings=("<|tool_call_start|>",),
    first="[",
    call="NAME(ARGUMENTS)",
    between=", ",
    last="]",
    closing="<|tool_call_end|>",
    write_arguments=_keyword_arguments,
    read_calls=_read_calls,
)
