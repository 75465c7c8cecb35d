"""Mistral: `[TOOL_CALLS]f[ARGS]{...}` for each call, or in older models one JSON list after that token."""

from dataclasses import replace

from baton_gateway.parsers.json_calls import copy_json, read_json_calls
from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.reasoning import ReasoningFormat
from baton_gateway.parsers.tools import Schemas, ToolFormat


async def _read_calls(reader: ReplyReader, schemas: Schemas) -> bool:
    await reader.space()
    if await reader.peek() in ("[", "{"):
        return await read_json_calls(reader)
    name = await reader.run(r"[^\[{\n]")
    if await reader.take("[CALL_ID]"):
        await reader.run(r"\w")
    await reader.take("[ARGS]")
    await reader.space()
    if not await reader.sees("{"):
        return False
    reader.call(name)
    return await copy_json(reader, reader.arguments)


LIST_FORMAT = ToolFormat(
    names=("mistral",),
    sign="[TOOL_CALLS]",
    openings=("[TOOL_CALLS]",),
    first="[",
    between=", ",
    last="]",
    read_calls=_read_calls,
    other_markers="[CALL_ID][ARGS]",
)
FORMAT = replace(
    LIST_FORMAT, sign="[ARGS]", first="", call="NAME[ARGS]ARGUMENTS", between="[TOOL_CALLS]", last=""
)
REASONING = ReasoningFormat(names=("mistral",), sign="[THINK]", opening="[THINK]", closing="[/THINK]")
