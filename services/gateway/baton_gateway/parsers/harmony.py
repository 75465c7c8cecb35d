"""gpt-oss: a reply is a series of messages, each a header, `<|message|>` and a body.

The header's channel marks reasoning (`analysis`) or content, and `to=functions.f` makes the body a call.
"""

import re

from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.reasoning import ReasoningFormat
from baton_gateway.parsers.tools import ToolFormat, ToolSchemas

_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HEADER_STARTS = ("<|start|>", "<|channel|>", " to=")


async def _read_messages(reader: ReplyReader, schemas: ToolSchemas) -> None:
    while await reader.peek():
        parts: list[str] = []
        # If the prompt began the message, its header is not in the reply.
        if any([await reader.sees(start) for start in _HEADER_STARTS]):
            await reader.read_until(("<|message|>",), parts.append)
        header = "".join(parts)
        recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", header)
        if recipient and schemas and await reader.peek():
            reader.emit_call(recipient[1])
            sink = reader.emit_arguments
        else:
            reader.thinking = "<|channel|>analysis" in header
            sink = reader.emit_reasoning if reader.thinking else reader.emit_content
        await reader.read_until(_ENDS, sink)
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
    read_answer=lambda reader: _read_messages(reader, {}),
)
