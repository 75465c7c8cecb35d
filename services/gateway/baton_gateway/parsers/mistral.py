"""Mistral: `[TOOL_CALLS]f[ARGS]{...}` for each call, or in older models one JSON list after that token."""

from dataclasses import replace

from baton_gateway.parsers.json_calls import copy_json, read_json_calls
from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.reasoning import ReasoningFormat
from baton_gateway.parsers.tools import ToolFormat, ToolSchemas


async def _read_calls(reader: ReplyReader, schemas: ToolSchemas) -> bool:
    if await reader.peek() in ("[", "{"):
        return await read_json_calls(reader)
    name = await reader.read_while(r"[^\[{\n]")
    if await reader.consume("[CALL_ID]"):
        await reader.read_while(r"\w")
    await reader.consume("[ARGS]")
    await reader.skip_space()
    if not await reader.sees("{"):
        return False
    reader.emit_call(name)
    return await copy_json(reader, reader.emit_arguments)


LIST_FORMAT = ToolFormat(
    names=("mistral",),
    signature="[TOOL_CALLS]",
    openings=("[TOOL_CALLS]",),
    first="[",
    between=", ",
    last="]",
    read_calls=_read_calls,
    other_markers="[CALL_ID][ARGS]",
)
FORMAT = replace(
    LIST_FORMAT, signature="[ARGS]", first="", call="NAME[ARGS]ARGUMENTS", between="[TOOL_CALLS]", last=""
)
REASONING = ReasoningFormat(names=("mistral",), signature="[THINK]", opening="[THINK]", closing="[/THINK]")
