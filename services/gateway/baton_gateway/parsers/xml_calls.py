"""Parses arguments that each have a tag. Strings are unquoted, so only the schema tells 7 from "7"."""

import ast
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from baton_gateway.parsers.context import CallContext
from baton_gateway.parsers.json_calls import read_json_call
from baton_gateway.parsers.json_values import mend_json
from baton_gateway.parsers.json_writer import JsonWriter, as_json
from baton_gateway.parsers.reader import ReplyReader, Sink
from baton_gateway.parsers.schemas import Schema, properties_of
from baton_gateway.parsers.tools import ParameterTags

_JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
    str: {"string"},
}


def admitted_types(schema: Any, root: dict[str, Any]) -> set[str]:
    """Return the JSON types that a schema allows, or an empty set if it does not say."""
    types: set[str] = set()
    pending, followed = [schema], set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict):
            continue
        declared = schema.get("type")
        names = declared if isinstance(declared, list) else [declared]
        types.update(name for name in names if isinstance(name, str))
        if declared is None and isinstance(schema.get("enum"), list):
            types.update(*(_JSON_TYPES[type(value)] for value in schema["enum"]))
        for union in ("anyOf", "oneOf", "allOf"):
            if isinstance(schema.get(union), list):
                pending += schema[union]
        if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            pending.append(_lookup(root, *reference.split("/")[1:]))
    return types


def _lookup(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _to_json_literal(text: str) -> str | None:
    """Return the text as JSON, or None. Python literals count too, since some templates print those."""
    with suppress(msgspec.DecodeError, RecursionError):
        msgspec.json.decode(text)
        return text.strip()
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if text.strip() in ("True", "False", "None") or text.lstrip().startswith(("{", "[")):
            return msgspec.json.encode(ast.literal_eval(text.strip())).decode()
    return None


def _typed_value(text: str, types: set[str]) -> str:
    if (literal := _to_json_literal(text)) is None:
        is_container = bool(types & {"array", "object"}) and "string" not in types
        return (is_container and mend_json(text)) or as_json(text)
    value = msgspec.json.decode(literal)
    is_text = isinstance(value, str) or ("string" in types and not types & _JSON_TYPES[type(value)])
    return as_json(text) if is_text else literal


class _Parameters:
    """Reads the parameters of one call, and writes them as a JSON object."""

    def __init__(self, reader: ReplyReader, schema: Schema, tags: ParameterTags, ends: tuple[str, ...]):
        self._reader = reader
        self._schema = schema
        self._tags = tags
        self._ends = ends  # the tags that can follow the last parameter
        self._openings = tuple(end for end in ends if not end.startswith("</"))  # those of the next call
        self._writer = JsonWriter(reader.emit_arguments)
        self._missing_keys = set(properties_of(schema))

    async def read(self) -> bool:
        reader, is_whole = self._reader, True
        self._writer.open("{")
        while is_whole and await reader.sees(self._opening):
            is_whole = await self._read_parameter()
            await reader.skip_space()
        if is_whole and not any([await reader.sees(end) for end in self._ends]):
            is_whole = not reader.is_call_cut(self._ends)
        self._writer.finish(is_whole=is_whole)
        return is_whole

    @property
    def _opening(self) -> str:
        return self._tags.opening.rstrip('"')  # models also quote a key in other ways, or not at all

    async def _read_key(self) -> str | None:
        reader = self._reader
        after_key, *before_value = self._tags.middle.lstrip('"').replace("><", "> <").split()
        await reader.consume(self._opening)
        key = await reader.read_while("[^<>\n]")
        is_closed = await reader.consume(after_key)
        for tag in before_value:
            with reader.trial() as trial:
                await reader.skip_space()
                trial.keep = await reader.consume(tag) or reader.is_cut_off
            is_closed |= trial.keep
        if self._tags.middle.endswith("\n"):
            is_closed |= await reader.consume("\n")
        if not is_closed or reader.is_cut_off:
            return None
        return key if key in self._missing_keys else key.strip(" \"'")

    async def _read_parameter(self) -> bool:
        if (key := await self._read_key()) is None:
            return False
        self._missing_keys.discard(key)
        writer = self._writer
        writer.key(key)
        if (types := admitted_types(properties_of(self._schema).get(key), self._schema)) == {"string"}:
            writer.open_string()
            if is_whole := await self._copy_value(writer.extend_string):
                writer.close_string()
        else:  # the type is known only from the whole value
            parts: list[str] = []
            if is_whole := await self._copy_value(parts.append):
                writer.value(_typed_value("".join(parts), types))
        return is_whole

    async def _copy_value(self, sink: Sink) -> bool:
        """Copy a value, which may contain any tag. What follows a tag shows whether it ends the value."""
        reader, closing = self._reader, self._tags.closing.strip()
        tags = (closing, self._opening, *self._ends)
        # A line break before a tag is layout, if the format has one there.
        markers = (*tags, *(f"\n{tag}" for tag in tags[1:] if self._tags.gap), self._tags.closing)
        has_example = False  # a call begins inside the value, so the tags that follow may be that call's
        while marker := await reader.read_up_to(markers, sink):
            tag = marker.strip()
            has_example |= tag in self._openings
            if tag == closing or not has_example:
                with reader.trial():
                    await reader.consume("\n")
                    is_end = await self._is_end_of_value(tag) or reader.is_cut_off
                if is_end:
                    await reader.consume(self._tags.closing, closing)
                    return True
            await reader.consume(marker)
            sink(marker)
        return False

    async def _is_end_of_value(self, tag: str) -> bool:
        reader = self._reader
        if tag == self._opening:  # the closing tag is missing, if this is a parameter that has yet to come
            return await self._read_key() in self._missing_keys
        await reader.consume(tag)
        await reader.skip_space()
        if tag == self._tags.closing.strip():
            is_next = any([await reader.sees(each) for each in (self._opening, *self._ends)])
            return is_next or not await reader.peek()
        # The closing tag is also missing if the call's closing tags end the reply, or another call follows.
        if await reader.consume(*(end for end in self._ends if end not in (*self._openings, tag))):
            await reader.skip_space()
        return await reader.sees_any(self._openings) or not await reader.peek()


async def read_xml_call(
    reader: ReplyReader, context: CallContext, name: str | None, tags: ParameterTags
) -> bool:
    """Read the parameters that follow a call's name, and return whether they were whole."""
    await reader.skip_space()
    if name and await reader.sees("{"):  # a grammar requires JSON if tags cannot express the schema
        return await read_json_call(reader, context, name)
    closings = [end for end in context.ends if end.startswith("</")]
    if not name or not any([await reader.sees(tag) for tag in (tags.opening.rstrip('"'), *closings)]):
        return False
    reader.emit_call(name)
    return await _Parameters(reader, context.schemas.get(name, {}), tags, context.ends).read()


async def read_xml_calls(
    reader: ReplyReader, context: CallContext, tags: ParameterTags, opening: str, closing: str
) -> bool:
    """Read calls that are each written as `opening`, the name, `>`, the parameters and `closing`."""
    context = replace(context, ends=tuple(dict.fromkeys((closing, opening, *context.ends))))
    is_whole = False
    while await reader.consume(opening):
        name = context.tool_name(await reader.read_while("[^<>\n]"))
        await reader.consume(">")
        if not (is_whole := await read_xml_call(reader, context, name, tags)):
            break
        await reader.read_while(r"[\s}]")
        while await reader.consume(closing):
            await reader.skip_space()
        reader.checkpoint()
    return is_whole
