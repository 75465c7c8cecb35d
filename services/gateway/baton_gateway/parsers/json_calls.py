"""Parses calls written as `{"name": "f", "arguments": {...}}`. The arguments are passed on verbatim."""

from collections.abc import Container

import msgspec

from baton_gateway.parsers.reader import ReplyReader, Sink

ARGUMENT_KEYS = ("arguments", "parameters")
CALL_KEYS = ("name", "type", *ARGUMENT_KEYS)


async def copy_json(reader: ReplyReader, sink: Sink) -> bool:
    """Copy one JSON value to `sink`, unvalidated. Returns whether its strings and brackets were closed."""
    if await reader.peek() not in ('"', "{", "["):
        sink(scalar := await reader.read_while(r"[\w.+-]"))
        return bool(scalar)
    depth = 0
    # Outside a string, `<` starts the closing tag of a call whose last bracket is missing.
    while (character := await reader.peek()) not in ("", "<"):
        sink(await reader.read_character())
        if character == '"' and not await _copy_rest_of_string(reader, sink):
            return False
        depth += (character in "{[") - (character in "}]")
        if not depth:
            return True
        await reader.read_while(r'[^"{}\[\]<]', sink)
    return False


async def _copy_rest_of_string(reader: ReplyReader, sink: Sink) -> bool:
    while True:
        await reader.read_while(r'[^"\\]', sink)
        sink(character := await reader.read_character())
        if character != "\\":
            return bool(character)
        sink(await reader.read_character())


async def _read_string(reader: ReplyReader) -> str | None:
    parts: list[str] = []
    if not await reader.sees('"') or not await copy_json(reader, parts.append):
        return None
    try:
        return msgspec.json.decode("".join(parts), type=str)
    except msgspec.DecodeError:
        return None


async def _read_call(reader: ReplyReader, names: Container[str] | None) -> bool:
    name: str | None = None
    early_arguments: list[str] = []  # those that came before the name
    has_begun = False
    if not await reader.consume("{"):
        return False
    while True:
        await reader.skip_space()
        key = await _read_string(reader)
        await reader.skip_space()
        if key is None or not await reader.consume(":") or not (name or names is None or key in CALL_KEYS):
            return False
        await reader.skip_space()
        if key == "name" and name is None:
            name = await _read_string(reader)
            is_valid = bool(name) and (names is None or name in names)
        elif key in ARGUMENT_KEYS and not (has_begun or early_arguments):
            if not await reader.sees("{"):
                is_valid = await reader.consume("null")
            elif name:
                reader.emit_call(name)
                has_begun, is_valid = True, await copy_json(reader, reader.emit_arguments)
            else:
                is_valid = await copy_json(reader, early_arguments.append)
        else:
            is_valid = await copy_json(reader, lambda _: None)
        if not is_valid:
            return False
        await reader.skip_space()
        if not await reader.consume(","):
            break
    closed = await reader.consume("}")
    if closed and name and not has_begun:
        reader.emit_call(name)
        reader.emit_arguments("".join(early_arguments) or "{}")
    return has_begun or (closed and bool(name))


async def read_json_calls(reader: ReplyReader, names: Container[str] | None = None) -> bool:
    """Read one call or a list of calls, and return whether they were well-formed and among any `names`."""
    if not await reader.consume("["):
        return await _read_call(reader, names)
    await reader.skip_space()
    while not await reader.consume("]"):
        if not await _read_call(reader, names):
            return False
        await reader.read_while(r"[,\s]")
        if not await reader.sees("]"):
            reader.checkpoint()
    return True
