"""Mistral: `[TOOL_CALLS]f[ARGS]{...}` for each call, or in older models one JSON list after that token."""

from dataclasses import replace

from baton_gateway.parsers.context import CallContext
from baton_gateway.parsers.json_calls import read_json_call, read_json_calls
from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.reasoning import ReasoningFormat
from baton_gateway.parsers.tools import ToolFormat


async def _read_calls(reader: ReplyReader, context: CallContext) -> bool:
    if await reader.peek() in ("[", "{", "`"):
        return await read_json_calls(reader, context)
    name = await reader.read_while(r"[^\[{\n]")
    if await reader.consume("[CALL_ID]"):
        await reader.read_while(r"\w")
    if not await reader.consume("[ARGS]"):
        context = context.in_doubt()
    return await read_json_call(reader, context, name)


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
    LIST_FORMAT,
    signature="[ARGS]",
    first="",
    call="NAME[ARGS]ARGUMENTS",
    between="[TOOL_CALLS]",
    last="",
    unopened=("NAME[ARGS]",),
    has_inner_markup=True,
)
REASONING = ReasoningFormat(names=("mistral",), signature="[THINK]", opening="[THINK]", closing="[/THINK]")
