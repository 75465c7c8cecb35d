"""MiniMax-M2: `<invoke name="f"><parameter name="k">value</parameter></invoke>` inside one pair of tags."""

from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.tools import Parameter, Schemas, ToolFormat
from baton_gateway.parsers.xml_calls import read_xml_call

_PARAMETER = Parameter('<parameter name="', '">', "</parameter>")


async def _read_calls(reader: ReplyReader, schemas: Schemas) -> bool:
    await reader.space()
    well_formed = False
    while await reader.take('<invoke name="'):
        name = await reader.run('[^"<\n]')
        well_formed = await reader.take('">') and await read_xml_call(
            reader, name, schemas.get(name, {}), _PARAMETER, "</invoke>"
        )
        await reader.take("</invoke>")
        await reader.space()
        if not well_formed:
            break
        reader.mark()
    return well_formed


FORMAT = ToolFormat(
    names=("minimax_m2",),
    sign="<minimax:tool_call>",
    openings=("<minimax:tool_call>",),
    first="\n",
    call='<invoke name="NAME">\nARGUMENTS</invoke>\n',
    between="",
    closing="</minimax:tool_call>",
    parameter=_PARAMETER,
    read_calls=_read_calls,
)
