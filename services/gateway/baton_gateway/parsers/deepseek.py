"""DeepSeek: each call between two tokens, and all between two more. V3 and R1 fence the arguments as code."""

from dataclasses import replace

from baton_gateway.parsers.json_calls import copy_json
from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.tools import Schemas, ToolFormat

_CALLS, _CALL, _SEPARATOR, _CALL_END, _CALLS_END = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)


async def _read_calls(reader: ReplyReader, schemas: Schemas) -> bool:
    await reader.space()
    while await reader.take(_CALL):
        name = await reader.run("[^<\n]")
        if not await reader.take(_SEPARATOR):
            return False
        if name == "function" and not await reader.sees("{"):
            name = await reader.run("[^<\n]")
        await reader.space()
        await reader.take("```json")
        await reader.space()
        if not name or not await reader.sees("{"):
            return False
        reader.call(name)
        if not await copy_json(reader, reader.arguments):
            return False
        await reader.run(r"[\s`]")
        await reader.take(_CALL_END)
        await reader.space()
        reader.mark()
    return True


FORMAT_3_1 = ToolFormat(
    names=("deepseek_v31",),
    sign=_SEPARATOR,
    openings=(_CALLS,),
    call=f"{_CALL}NAME{_SEPARATOR}ARGUMENTS{_CALL_END}",
    between="",
    closing=_CALLS_END,
    read_calls=_read_calls,
)
FORMAT_3 = replace(
    FORMAT_3_1,
    names=("deepseek_v3",),
    sign=f"['type'] + '{_SEPARATOR}'",
    call=f"{_CALL}function{_SEPARATOR}NAME\n```json\nARGUMENTS\n```{_CALL_END}",
    between="\n",
)
