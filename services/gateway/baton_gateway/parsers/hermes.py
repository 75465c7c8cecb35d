"""Hermes, Qwen, SmolLM3 and Granite 4: `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`."""

from baton_gateway.parsers import qwen3_xml
from baton_gateway.parsers.tools import ToolFormat

FORMAT = ToolFormat(
    names=("hermes", "granite4"),
    signature="<tool_call>",
    openings=("<tool_call>",),
    first="\n",
    between="\n</tool_call>\n<tool_call>\n",
    last="\n",
    closing="</tool_call>",
    unopened=('{"name"', "<function="),
    read_calls=qwen3_xml.FORMAT.read_calls,  # Qwen's models have seen both, inside the same tags
)
