"""GLM: `<tool_call>f<arg_key>k</arg_key><arg_value>value</arg_value></tool_call>`.

GLM-4.5 and 4.6 put each tag on its own line. Later versions do not.
"""

from dataclasses import replace

from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.tools import ParameterTags, ToolFormat, ToolSchemas
from baton_gateway.parsers.xml_calls import read_xml_call

_PARAMETER = ParameterTags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>")


async def _read_calls(reader: ReplyReader, schemas: ToolSchemas) -> bool:
    name = (await reader.read_while("[^<{\n]")).rstrip()
    return await read_xml_call(reader, name, schemas.get(name, {}), _PARAMETER, "</tool_call>")


FORMAT_4_5 = ToolFormat(
    names=("glm45",),
    signature="<arg_key>",
    openings=("<tool_call>",),
    call="NAME\nARGUMENTS",
    between="</tool_call>\n<tool_call>",
    closing="</tool_call>",
    parameter=_PARAMETER,
    read_calls=_read_calls,
    end_of_turn="<|observation|>",
)
FORMAT_4_7 = replace(
    FORMAT_4_5,
    names=("glm47",),
    signature="</arg_key><arg_value>",
    call="NAMEARGUMENTS",
    between="</tool_call><tool_call>",
    parameter=replace(_PARAMETER, middle="</arg_key><arg_value>", gap=""),
)
