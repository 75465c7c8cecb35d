"""gpt-oss: a reply is a series of messages, each a header, `<|message|>` and a body.

The header's channel marks reasoning (`analysis`) or content, and `to=functions.f` makes the body a call.
"""

import re
from dataclasses import replace

from baton_gateway.parsers.context import CallContext
from baton_gateway.parsers.json_calls import read_json_call
from baton_gateway.parsers.json_writer import JsonWriter
from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.reasoning import ReasoningFormat
from baton_gateway.parsers.schemas import properties_of
from baton_gateway.parsers.tools import ToolFormat
from baton_gateway.parsers.xml_calls import admitted_types

_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HEADER_STARTS = ("<|start|>", "<|channel|>", " to=")
# These end a message whose own end is missing. They are long, so that a mention of one tag does not.
_NEXT_HEADERS = (
    "<|start|>assistant<|channel|>",
    "<|start|>assistant to=",
    "<|channel|>commentary to=",
    "<|channel|>final<|message|>",
)


async def _read_header(reader: ReplyReader) -> str:
    parts: list[str] = []
    # If the prompt began the message, its header is not in the reply.
    if any([await reader.sees(start) for start in _HEADER_STARTS]):
        await reader.read_up_to(("<|message|>", "{"), parts.append)
        await reader.consume("<|message|>")
    return "".join(parts)


async def _read_call(reader: ReplyReader, context: CallContext, name: str) -> None:
    """Read a body as a call's arguments. Plain text is the value of a tool's only parameter."""
    gap = await reader.skip_space()
    schema = context.schemas.get(name, {})
    properties = properties_of(schema)
    if await reader.sees("{"):
        await read_json_call(reader, replace(context, ends=_ENDS), name)
        await reader.read_while(r"[\s}]")
    elif not await reader.peek() or await reader.sees_any(_ENDS):
        if not reader.is_call_cut(_ENDS):
            reader.emit_call(name)
            reader.emit_arguments("{}")
    elif [admitted_types(each, schema) for each in properties.values()] == [{"string"}]:
        reader.emit_call(name)
        writer = JsonWriter(reader.emit_arguments)
        writer.open("{")
        writer.key(*properties)
        writer.open_string()
        writer.extend_string(gap)
        await reader.read_up_to(_ENDS, writer.extend_string)
        writer.finish(is_whole=not reader.is_call_cut(_ENDS))


async def _read_messages(reader: ReplyReader, context: CallContext) -> None:
    while await reader.peek():
        header = await _read_header(reader)
        channel = header.rpartition("<|channel|>")[2]
        recipient = re.search(r"to=(?!assistant\b)([^\s<]+)", header)
        name = recipient[1].removeprefix("functions.") if recipient else ""
        # Code for a built-in tool that the model was trained on, such as `python`, is part of its reasoning.
        is_function = "to=functions." in header or name in context.schemas or await reader.sees_any(("{",))
        if is_call := bool(name and context.schemas and is_function):
            await _read_call(reader, context, context.tool_name(name) or name)
        reader.thinking = not is_call and (channel.startswith("analysis") or recipient is not None)
        sink = reader.emit_reasoning if reader.thinking else reader.emit_content
        is_answer = not header or channel.startswith("final")
        await reader.read_up_to(_ENDS if is_answer else _ENDS + _NEXT_HEADERS, sink)
        await reader.consume(*_ENDS)
        reader.thinking = False


FORMAT = ToolFormat(
    names=("openai",),
    signature="<|channel|>",
    openings=(),
    call="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
    between=None,
    read_reply=_read_messages,
    end_of_turn="<|call|>",
)
REASONING = ReasoningFormat(
    names=("openai_gptoss",),
    signature="<|channel|>",
    opening="<|channel|>analysis<|message|>",
    closing="<|end|>",
    after="<|start|>assistant",
    before_answer="<|channel|>final<|message|>",
    other_ends=_NEXT_HEADERS,
    read_answer=lambda reader: _read_messages(reader, CallContext({})),
)
