"""Qwen3-Coder and later: `<tool_call><function=f><parameter=k>value</parameter></function></tool_call>`."""

from baton_gateway.parsers.context import CallContext
from baton_gateway.parsers.json_calls import read_json_calls
from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.tools import ParameterTags, ToolFormat
from baton_gateway.parsers.xml_calls import read_xml_calls

_PARAMETER = ParameterTags("<parameter=", ">\n", "\n</parameter>")


async def _read_calls(reader: ReplyReader, context: CallContext) -> bool:
    if not await reader.sees("<function="):
        return await read_json_calls(reader, context)
    return await read_xml_calls(reader, context, _PARAMETER, "<function=", "</function>")


FORMAT = ToolFormat(
    names=("qwen3_xml", "qwen3_coder"),
    signature="<parameter=",
    openings=("<tool_call>",),
    first="\n",
    call="<function=NAME>\nARGUMENTS</function>\n",
    between="</tool_call>\n<tool_call>\n",
    closing="</tool_call>",
    parameter=_PARAMETER,
    unopened=("<function=",),
    has_inner_markup=True,
    read_calls=_read_calls,
)
