"""Nemotron Nano 2: `<TOOLCALL>[{"name": "f", "arguments": {...}}]</TOOLCALL>`.

Nemotron 3 writes Qwen's XML.
"""

from baton_gateway.parsers.tools import ToolFormat

FORMAT = ToolFormat(
    names=("nemotron_json",),
    signature="<TOOLCALL>",
    openings=("<TOOLCALL>",),
    first="[",
    between=", ",
    last="]",
    closing="</TOOLCALL>",
    unopened=('[{"name"',),
)
