"""Calls written as `{"name": "f", "arguments": {...}}`. The arguments keep the model's own spelling."""

from collections.abc import Container

import msgspec

from baton_gateway.parsers.reader import ReplyReader, Sink

ARGUMENT_KEYS = ("arguments", "parameters")
CALL_KEYS = ("name", "type", *ARGUMENT_KEYS)


async def copy_json(reader: ReplyReader, sink: Sink) -> bool:
    """Pass on one value, without checking it. Returns whether its strings and brackets were closed."""
    if await reader.peek() not in ('"', "{", "["):
        sink(scalar := await reader.run(r"[\w.+-]"))
        return bool(scalar)
    depth = 0
    # Outside a string, `<` is the closing tag of a call that lacks a bracket.
    while (mark := await reader.peek()) not in ("", "<"):
        sink(await reader.character())
        if mark == '"' and not await _copy_rest_of_string(reader, sink):
            return False
        depth += (mark in "{[") - (mark in "}]")
        if not depth:
            return True
        await reader.run(r'[^"{}\[\]<]', sink)
    return False


async def _copy_rest_of_string(reader: ReplyReader, sink: Sink) -> bool:
    while True:
        await reader.run(r'[^"\\]', sink)
        sink(mark := await reader.character())
        if mark != "\\":
            return bool(mark)
        sink(await reader.character())


async def _string(reader: ReplyReader) -> str | None:
    parts: list[str] = []
    if not await reader.sees('"') or not await copy_json(reader, parts.append):
        return None
    try:
        return msgspec.json.decode("".join(parts), type=str)
    except msgspec.DecodeError:
        return None


async def _read_call(reader: ReplyReader, among: Container[str] | None) -> bool:
    name: str | None = None
    early: list[str] = []  # arguments that came before the name
    begun = False
    if not await reader.take("{"):
        return False
    while True:
        await reader.space()
        key = await _string(reader)
        await reader.space()
        if key is None or not await reader.take(":") or not (name or among is None or key in CALL_KEYS):
            return False
        await reader.space()
        if key == "name" and name is None:
            name = await _string(reader)
            whole = bool(name) and (among is None or name in among)
        elif key in ARGUMENT_KEYS and not (begun or early):
            if not await reader.sees("{"):
                whole = await reader.take("null")
            elif name:
                reader.call(name)
                begun, whole = True, await copy_json(reader, reader.arguments)
            else:
                whole = await copy_json(reader, early.append)
        else:
            whole = await copy_json(reader, lambda _: None)
        if not whole:
            return False
        await reader.space()
        if not await reader.take(","):
            break
    closed = await reader.take("}")
    if closed and name and not begun:
        reader.call(name)
        reader.arguments("".join(early) or "{}")
    return begun or (closed and bool(name))


async def read_json_calls(reader: ReplyReader, among: Container[str] | None = None) -> bool:
    """Read one call, or a list of them. With `among`, only those names count."""
    await reader.space()
    if not await reader.take("["):
        return await _read_call(reader, among)
    await reader.space()
    while not await reader.take("]"):
        if not await _read_call(reader, among):
            return False
        await reader.run(r"[,\s]")
        if not await reader.sees("]"):
            reader.mark()
    return True
