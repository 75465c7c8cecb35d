"""Qwen3-Coder and later: `<tool_call><function=f><parameter=k>value</parameter></function></tool_call>`."""

from baton_gateway.parsers.json_calls import read_json_calls
from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.tools import Parameter, Schemas, ToolFormat
from baton_gateway.parsers.xml_calls import read_xml_call

_PARAMETER = Parameter("<parameter=", ">\n", "\n</parameter>")


async def _read_calls(reader: ReplyReader, schemas: Schemas) -> bool:
    await reader.space()
    if not await reader.take("<function="):
        return await read_json_calls(reader)
    name = await reader.run("[^<>\n]")
    return (
        await reader.take(">")
        and await read_xml_call(reader, name, schemas.get(name, {}), _PARAMETER, "</function>")
        and await reader.take("</function>")
    )


FORMAT = ToolFormat(
    names=("qwen3_xml", "qwen3_coder"),
    sign="<parameter=",
    openings=("<tool_call>",),
    first="\n",
    call="<function=NAME>\nARGUMENTS</function>\n",
    between="</tool_call>\n<tool_call>\n",
    closing="</tool_call>",
    parameter=_PARAMETER,
    read_calls=_read_calls,
)
