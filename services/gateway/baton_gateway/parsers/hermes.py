"""Hermes and Qwen: `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`."""

import re

from baton_gateway.parsers.pieces import Parser, ToolCall
from baton_gateway.parsers.tools import Schemas, TaggedCalls, ToolFormat, read_json_call

_OPENING = "<tool_call>"
_CLOSING = "</tool_call>"


def _read(body: str) -> list[ToolCall]:
    call = read_json_call(body)
    return [call] if call else []


def _ends_outside_a_string(body: str) -> bool:
    return re.sub(r"\\.", "", body).count('"') % 2 == 0


def _parser(schemas: Schemas) -> Parser:
    return TaggedCalls(_OPENING, _CLOSING, _read, _ends_outside_a_string)


FORMAT = ToolFormat(sign=_OPENING, markers=(_OPENING, _CLOSING), parser=_parser)
