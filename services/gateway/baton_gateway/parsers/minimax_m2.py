"""MiniMax-M2: `<invoke name="f"><parameter name="k">value</parameter></invoke>` inside one pair of tags."""

from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.tools import ParameterTags, ToolFormat, ToolSchemas
from baton_gateway.parsers.xml_calls import read_xml_call

_PARAMETER = ParameterTags('<parameter name="', '">', "</parameter>")


async def _read_calls(reader: ReplyReader, schemas: ToolSchemas) -> bool:
    well_formed = False
    while await reader.consume('<invoke name="'):
        name = await reader.read_while('[^"<\n]')
        well_formed = await reader.consume('">') and await read_xml_call(
            reader, name, schemas.get(name, {}), _PARAMETER, "</invoke>"
        )
        await reader.consume("</invoke>")
        await reader.skip_space()
        if not well_formed:
            break
        reader.checkpoint()
    return well_formed


FORMAT = ToolFormat(
    names=("minimax_m2",),
    signature="<minimax:tool_call>",
    openings=("<minimax:tool_call>",),
    first="\n",
    call='<invoke name="NAME">\nARGUMENTS</invoke>\n',
    between="",
    closing="</minimax:tool_call>",
    parameter=_PARAMETER,
    read_calls=_read_calls,
)
