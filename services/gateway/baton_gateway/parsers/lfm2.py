"""LFM2: `<|tool_call_start|>[f(text='a', n=[1]), g()]<|tool_call_end|>`, a list of calls in Python."""

from typing import Any

from baton_gateway.parsers.context import CallContext
from baton_gateway.parsers.json_calls import read_json_call, read_json_calls, read_list
from baton_gateway.parsers.json_values import read_arguments
from baton_gateway.parsers.json_writer import as_json
from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.tools import ToolFormat


async def _read_call(reader: ReplyReader, context: CallContext) -> bool:
    if await reader.sees("{"):  # the model writes JSON if its system message asks for that
        return await read_json_calls(reader, context)
    written = await reader.read_while(r"[^(\]<\n]")
    if await reader.sees_any(("({",)):  # under a grammar, the arguments are plain JSON
        await reader.consume("(")
        is_whole = await read_json_call(reader, context, written)
        await reader.consume(")")
        return is_whole
    if not (name := context.tool_name(written)) or not await reader.sees("("):
        return False
    reader.emit_call(name)
    return await read_arguments(reader, reader.emit_arguments, context.ends)


async def _read_calls(reader: ReplyReader, context: CallContext) -> bool:
    if not await reader.consume("["):
        return await _read_call(reader, context.in_doubt())
    return await read_list(reader, context, _read_call)


def _keyword_arguments(arguments: dict[str, Any]) -> str:
    return ", ".join(
        f"{key}={as_json(value) if isinstance(value, str) else repr(value)}"
        for key, value in arguments.items()
    )


FORMAT = ToolFormat(
    names=("lfm2",),
    signature="List of tools: ",
    openings=("<|tool_call_start|>",),
    first="[",
    call="NAME(ARGUMENTS)",
    between=", ",
    last="]",
    closing="<|tool_call_end|>",
    write_arguments=_keyword_arguments,
    unopened=("[NAME(",),
    read_calls=_read_calls,
)
