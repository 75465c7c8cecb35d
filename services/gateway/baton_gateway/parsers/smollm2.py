"""SmolLM2: `<tool_call>[{"name": "f", "arguments": {...}}, ...]</tool_call>`.

Its model card teaches this, and its template does not. Every model whose template knows no tools gets it.
"""

from baton_gateway.parsers import qwen3_xml
from baton_gateway.parsers.tools import ToolFormat

FORMAT = ToolFormat(
    names=("smollm2",),
    sign="<tool_call>[",
    openings=("<tool_call>",),
    first="[",
    between=", ",
    last="]",
    closing="</tool_call>",
    bare=True,
    read_calls=qwen3_xml.FORMAT.read_calls,
)
