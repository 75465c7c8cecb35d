"""LFM2: `<|tool_call_start|>[f(text='a', n=[1]), g()]<|tool_call_end|>`, a list of calls in Python."""

from types import MappingProxyType
from typing import Any

from baton_gateway.parsers.json_calls import copy_json
from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.tools import Schemas, ToolFormat
from baton_gateway.parsers.xml_calls import as_json, respelt

_WORDS = MappingProxyType({"True": "true", "False": "false", "None": "null"})


async def _translate_string(reader: ReplyReader) -> bool:
    """The template escapes nothing, so a quote ends the string only where a value can end."""
    quote = await reader.character()
    reader.arguments('"')
    while True:
        await reader.run(rf"[^{quote}\\]", lambda text: reader.arguments(as_json(text)[1:-1]))
        if not (mark := await reader.character()):
            return False
        following = await reader.peek()
        if mark == quote and following in ("", *",:)]}"):
            reader.arguments('"')
            return True
        if mark == "\\" and following and following in "\"'\\bfnrtu":
            reader.arguments(f"\\{await reader.character()}".replace("\\'", "'"))
        else:
            reader.arguments(as_json(mark)[1:-1])


async def _translate_value(reader: ReplyReader) -> bool:
    depth = 0
    while True:
        await reader.space()
        if (mark := await reader.peek()) in ("", "<"):
            return False
        if mark in "\"'":
            if not await _translate_string(reader):
                return False
        elif mark in "{}[](),:":
            depth += (mark in "{[(") - (mark in "}])")
            reader.arguments((await reader.character()).replace("(", "[").replace(")", "]"))
        else:
            word = (await reader.run(r"[^,:)}\]<]")).rstrip()
            reader.arguments(_WORDS.get(word) or respelt(word) or as_json(word))
        if depth <= 0:
            return not depth


async def _translate_arguments(reader: ReplyReader) -> bool:
    if await reader.sees("{"):  # a grammar asks for plain JSON
        return await copy_json(reader, reader.arguments) and await reader.take(")")
    reader.arguments("{")
    comma = ""
    while not await reader.take(")"):
        key = (await reader.run("[^=)<]")).strip()
        if not await reader.take("="):
            return False
        reader.arguments(f"{comma}{as_json(key)}:")
        if not await _translate_value(reader):
            return False
        await reader.run(r"[,\s]")
        comma = ","
    reader.arguments("}")
    return True


async def _read_calls(reader: ReplyReader, schemas: Schemas) -> bool:
    await reader.space()
    if not await reader.take("["):
        return False
    while not await reader.take("]"):
        name = (await reader.run(r"[^(\]<\n]")).strip()
        if not name or not await reader.take("("):
            return False
        reader.call(name)
        if not await _translate_arguments(reader):
            return False
        await reader.run(r"[,\s]")
    return True


def _keywords(arguments: dict[str, Any]) -> str:
    return ", ".join(
        f"{key}={as_json(value) if isinstance(value, str) else repr(value)}"
        for key, value in arguments.items()
    )


FORMAT = ToolFormat(
    names=("lfm2",),
    sign='"List of tools: ',
    openings=("<|tool_call_start|>",),
    first="[",
    call="NAME(ARGUMENTS)",
    between=", ",
    last="]",
    closing="<|tool_call_end|>",
    write_arguments=_keywords,
    read_calls=_read_calls,
)
