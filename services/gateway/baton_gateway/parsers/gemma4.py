"""Gemma 4: `<|tool_call>call:f{k:<|"|>text<|"|>,n:[1]}<tool_call|>`, which is JSON with other quoting."""

from baton_gateway.parsers.context import CallContext
from baton_gateway.parsers.json_values import read_arguments
from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.reasoning import ReasoningFormat
from baton_gateway.parsers.tools import ToolFormat

_QUOTE = '<|"|>'


async def _read_calls(reader: ReplyReader, context: CallContext) -> bool:
    if not await reader.consume("call:"):
        context = context.in_doubt()
    name = context.tool_name(await reader.read_while("[^{(<\n]"))
    if not name or await reader.peek() not in ("{", "("):
        return False
    reader.emit_call(name)
    return await read_arguments(reader, reader.emit_arguments, context.ends, raw_quote=_QUOTE)


FORMAT = ToolFormat(
    names=("gemma4",),
    signature="<|tool_call>",
    openings=("<|tool_call>",),
    call="call:NAMEARGUMENTS",
    between="<tool_call|><|tool_call>",
    closing="<tool_call|>",
    unopened=("call:NAME{",),
    has_inner_markup=True,
    read_calls=_read_calls,
    other_markers=_QUOTE,
    end_of_turn="<|tool_response>",
)
REASONING = ReasoningFormat(
    names=("gemma4",),
    signature="<channel|>",
    opening="<|channel>thought",
    closing="<channel|>",
    stray_tags=("<|channel>", "<channel|>"),
)
