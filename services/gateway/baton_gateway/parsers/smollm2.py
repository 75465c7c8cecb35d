"""SmolLM2: `<tool_call>[{"name": "f", "arguments": {...}}, ...]</tool_call>`.

Its model card describes this format, but its template does not. Any template without tools gets it.
"""

from baton_gateway.parsers import qwen3_xml
from baton_gateway.parsers.tools import ToolFormat

FORMAT = ToolFormat(
    names=("smollm2",),
    signature="<tool_call>[",
    openings=("<tool_call>",),
    first="[",
    between=", ",
    last="]",
    closing="</tool_call>",
    allows_bare=True,
    unopened=('[{"name"',),
    read_calls=qwen3_xml.FORMAT.read_calls,
)
