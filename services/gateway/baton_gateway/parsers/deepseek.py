"""DeepSeek: a pair of tokens around each call, and a pair around all. V3 and R1 put arguments in a fence."""

from dataclasses import replace

from baton_gateway.parsers.json_calls import copy_json
from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.tools import ToolFormat, ToolSchemas

_CALLS, _CALL, _SEPARATOR, _CALL_END, _CALLS_END = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)


async def _read_calls(reader: ReplyReader, schemas: ToolSchemas) -> bool:
    while await reader.consume(_CALL):
        name = await reader.read_while("[^<\n]")
        if not await reader.consume(_SEPARATOR):
            return False
        if name == "function" and not await reader.sees("{"):
            name = await reader.read_while("[^<\n]")
        await reader.skip_space()
        await reader.consume("```json")
        await reader.skip_space()
        if not name or not await reader.sees("{"):
            return False
        reader.emit_call(name)
        if not await copy_json(reader, reader.emit_arguments):
            return False
        await reader.read_while(r"[\s`]")
        await reader.consume(_CALL_END)
        await reader.skip_space()
        reader.checkpoint()
    return True


FORMAT_3_1 = ToolFormat(
    names=("deepseek_v31",),
    signature=_SEPARATOR,
    openings=(_CALLS,),
    call=f"{_CALL}NAME{_SEPARATOR}ARGUMENTS{_CALL_END}",
    between="",
    closing=_CALLS_END,
    read_calls=_read_calls,
)
FORMAT_3 = replace(
    FORMAT_3_1,
    names=("deepseek_v3",),
    signature=f"['type'] + '{_SEPARATOR}'",
    call=f"{_CALL}function{_SEPARATOR}NAME\n```json\nARGUMENTS\n```{_CALL_END}",
    between="\n",
)
