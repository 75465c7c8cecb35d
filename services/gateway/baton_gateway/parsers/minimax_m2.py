"""MiniMax-M2: `<invoke name="f"><parameter name="k">value</parameter></invoke>` inside one pair of tags."""

from baton_gateway.parsers.context import CallContext
from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.tools import ParameterTags, ToolFormat
from baton_gateway.parsers.xml_calls import read_xml_calls

_PARAMETER = ParameterTags('<parameter name="', '">', "</parameter>")


async def _read_calls(reader: ReplyReader, context: CallContext) -> bool:
    return await read_xml_calls(reader, context, _PARAMETER, "<invoke name=", "</invoke>")


FORMAT = ToolFormat(
    names=("minimax_m2",),
    signature="<minimax:tool_call>",
    openings=("<minimax:tool_call>",),
    first="\n",
    call='<invoke name="NAME">\nARGUMENTS</invoke>\n',
    between="",
    closing="</minimax:tool_call>",
    parameter=_PARAMETER,
    unopened=("<invoke name=",),
    has_inner_markup=True,
    read_calls=_read_calls,
)
