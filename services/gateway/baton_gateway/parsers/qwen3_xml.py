"""Qwen3-Coder and later: `<tool_call><function=f><parameter=k>value</parameter></function></tool_call>`."""

from baton_gateway.parsers.json_calls import read_json_calls
from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.tools import ParameterTags, ToolFormat, ToolSchemas
from baton_gateway.parsers.xml_calls import read_xml_call

_PARAMETER = ParameterTags("<parameter=", ">\n", "\n</parameter>")


async def _read_calls(reader: ReplyReader, schemas: ToolSchemas) -> bool:
    if not await reader.consume("<function="):
        return await read_json_calls(reader)
    name = await reader.read_while("[^<>\n]")
    return (
        await reader.consume(">")
        and await read_xml_call(reader, name, schemas.get(name, {}), _PARAMETER, "</function>")
        and await reader.consume("</function>")
    )


FORMAT = ToolFormat(
    names=("qwen3_xml", "qwen3_coder"),
    signature="<parameter=",
    openings=("<tool_call>",),
    first="\n",
    call="<function=NAME>\nARGUMENTS</function>\n",
    between="</tool_call>\n<tool_call>\n",
    closing="</tool_call>",
    parameter=_PARAMETER,
    read_calls=_read_calls,
)
