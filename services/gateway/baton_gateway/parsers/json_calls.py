"""Parses calls that are written as `{"name": "f", "arguments": {...}}`, or as a name and then JSON."""

from collections.abc import Awaitable, Callable

from baton_gateway.parsers.context import CallContext
from baton_gateway.parsers.json_values import mend_json, read_arguments, read_key, read_string, read_value
from baton_gateway.parsers.json_writer import as_json
from baton_gateway.parsers.reader import ReplyReader
from baton_gateway.parsers.schemas import properties_of

ARGUMENT_KEYS = ("arguments", "parameters")
CALL_KEYS = ("name", "type", *ARGUMENT_KEYS)


async def read_json_call(reader: ReplyReader, context: CallContext, written_name: str) -> bool:
    """Read the JSON arguments that follow a call's name, and return whether they were whole."""
    await reader.skip_space()
    if not (name := context.tool_name(written_name)) or not await reader.sees("{"):
        return False
    reader.emit_call(name)
    return await read_arguments(reader, reader.emit_arguments, context.ends)


async def _read_whole_arguments(reader: ReplyReader, context: CallContext) -> str | None:
    """Read arguments that cannot stream: they precede the name, are null, or are JSON inside a string."""
    if await reader.peek() in ('"', "'"):
        text = await read_string(reader)
        arguments = None if text is None else mend_json(text or "{}")
    else:
        arguments = await read_value(reader, context.ends)
    if arguments in ("null", "[]"):
        return "{}"
    return arguments if arguments and arguments.startswith("{") else None


async def _is_object_closed(reader: ReplyReader, context: CallContext, has_arguments: bool) -> bool:
    """Read the brace that closes a call's object. What follows a call closes it too."""
    if await reader.consume("}") or await reader.sees_any((*context.ends, "{", "]", "```")):
        return True
    return has_arguments and not await reader.peek() and not reader.is_cut_off


async def _read_object(reader: ReplyReader, context: CallContext) -> bool:
    name: str | None = None
    arguments: str | None = None  # those that could not stream
    other_members: dict[str, str | None] = {}
    has_begun = is_wrapped = False
    if not await reader.consume("{"):
        return False
    await reader.skip_space()
    while not await _is_object_closed(reader, context, arguments is not None):
        key = await read_key(reader)
        if key is None or (context.only_offered and not name and key not in CALL_KEYS):
            return has_begun
        await reader.skip_space()
        if key == "function" and not name and await reader.consume("{"):  # as in OpenAI's API
            is_valid = is_wrapped = True
        elif key == "name" and not name:
            name = context.tool_name(await read_string(reader) or "")
            is_valid = name is not None
        elif key not in ARGUMENT_KEYS or has_begun or arguments:
            other_members[key] = await read_value(reader, context.ends)
            is_valid = other_members[key] is not None
        elif name and await reader.sees("{"):
            has_begun, is_valid = True, await read_json_call(reader, context, name)
        else:
            arguments = await _read_whole_arguments(reader, context)
            is_valid = arguments is not None
        if not is_valid:
            return False
        await reader.read_while(r"[,\s]")
    if is_wrapped:
        await reader.read_while(r"[\s}]")
    if name and not has_begun:
        # Without a key for them, the arguments are those members that the tool declares.
        declared = properties_of(context.schemas.get(name, {}))
        members = [f"{as_json(key)}:{value}" for key, value in other_members.items() if key in declared]
        if not (arguments or members) and other_members.keys() - {"type", "id"}:
            return False  # such as a tool's description
        reader.emit_call(name)
        reader.emit_arguments(arguments or f"{{{','.join(members)}}}")
    return name is not None


async def read_list(
    reader: ReplyReader,
    context: CallContext,
    read_call: Callable[[ReplyReader, CallContext], Awaitable[bool]],
) -> bool:
    """Read the calls that follow a list's opening bracket. The closing bracket may be missing."""
    await reader.skip_space()
    while not await reader.consume("]"):
        if not await read_call(reader, context):
            return False
        await reader.read_while(r"[,\s})]")
        if await reader.sees_any(context.ends) or not await reader.peek():
            break
        if not await reader.sees("]"):
            reader.checkpoint()
    return True


async def read_json_calls(reader: ReplyReader, context: CallContext) -> bool:
    """Read one call or a list of calls, which may be in a code fence, and return whether they were whole."""
    if is_fenced := await reader.consume("```json", "```"):
        await reader.skip_space()
    is_list = await reader.consume("[")
    is_whole = await (read_list(reader, context, _read_object) if is_list else _read_object(reader, context))
    if is_whole and is_fenced:
        await reader.read_while(r"[\s}`]")
    return is_whole
