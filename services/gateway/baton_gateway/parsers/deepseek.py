"""DeepSeek: a pair of tokens around each call, and a pair around all. V3 and R1 put arguments in a fence."""

from dataclasses import replace

from baton_gateway.parsers.context import CallContext
from baton_gateway.parsers.json_calls import read_json_call
from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.tools import ToolFormat

_CALLS, _CALL, _SEPARATOR, _CALL_END, _CALLS_END = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)


async def _read_call(reader: ReplyReader, context: CallContext) -> bool:
    name = await reader.read_while("[^<{\n]")
    if await reader.consume(_SEPARATOR) and name == "function" and not await reader.sees("{"):
        name = await reader.read_while("[^<{\n]")
    await reader.skip_space()
    await reader.consume("```json", "```")
    is_whole = await read_json_call(reader, context, name)
    if is_whole:
        await reader.read_while(r"[\s`}]")
        while await reader.consume(_CALL_END):
            await reader.skip_space()
    return is_whole


async def _read_calls(reader: ReplyReader, context: CallContext) -> bool:
    if not await reader.sees(_CALL):  # the model left it out
        return await _read_call(reader, context.in_doubt())
    while await reader.consume(_CALL):
        if not await _read_call(reader, context):
            return False
        reader.checkpoint()
    return True


FORMAT_3_1 = ToolFormat(
    names=("deepseek_v31",),
    signature=_SEPARATOR,
    openings=(_CALLS,),
    call=f"{_CALL}NAME{_SEPARATOR}ARGUMENTS{_CALL_END}",
    between="",
    closing=_CALLS_END,
    unopened=(_CALL,),
    has_inner_markup=True,
    read_calls=_read_calls,
)
FORMAT_3 = replace(
    FORMAT_3_1,
    names=("deepseek_v3",),
    signature=f"['type'] + '{_SEPARATOR}'",
    call=f"{_CALL}function{_SEPARATOR}NAME\n```json\nARGUMENTS\n```{_CALL_END}",
    between="\n",
)
