"""Granite 3: `<|tool_call|>[{"name": "f", "arguments": {...}}, ...]`, and two ways of reasoning."""

from baton_gateway.parsers.reasoning import ReasoningFormat
from baton_gateway.parsers.tools import ToolFormat

FORMAT = ToolFormat(
    names=("granite",),
    signature="<|tool_call|>",
    openings=("<|tool_call|>", "<tool_call>"),  # 3.1 writes the second, as plain text
    first="[",
    between=", ",
    last="]",
    allows_bare=True,
)
REASONING_3_2 = ReasoningFormat(
    names=("granite",),
    signature="Here is my thought process:",
    opening="Here is my thought process:",
    closing="Here is my response:",
)
REASONING_3_3 = ReasoningFormat(
    names=("granite",),
    signature="<response></response>",
    opening="<think>",
    closing="</think>",
    answer_tags=("<response>", "</response>"),
)
