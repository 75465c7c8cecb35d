"""GLM: `<tool_call>f<arg_key>k</arg_key><arg_value>value</arg_value></tool_call>`.

GLM-4.5 and 4.6 put each tag on its own line. Later versions do not.
"""

from dataclasses import replace

from baton_gateway.parsers.context import CallContext
from baton_gateway.parsers.json_calls import read_json_calls
from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.tools import ParameterTags, ToolFormat
from baton_gateway.parsers.xml_calls import read_xml_call

_PARAMETER = ParameterTags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>")


async def _read_calls(reader: ReplyReader, context: CallContext) -> bool:
    if await reader.sees("{"):  # other models write JSON between the same tags
        return await read_json_calls(reader, context)
    name = context.tool_name(await reader.read_while("[^<{\n]"))
    await reader.skip_space()
    # Without arguments, only its name tells a call from a sentence such as "<tool_call> and </tool_call>".
    if name not in context.schemas and not await reader.sees(_PARAMETER.opening):
        return False
    return await read_xml_call(reader, context, name, _PARAMETER)


FORMAT_4_5 = ToolFormat(
    names=("glm45",),
    signature="<arg_key>",
    openings=("<tool_call>",),
    call="NAME\nARGUMENTS",
    between="</tool_call>\n<tool_call>",
    closing="</tool_call>",
    parameter=_PARAMETER,
    unopened=("NAME<arg_key>", "NAME\n<arg_key>"),
    has_inner_markup=True,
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
