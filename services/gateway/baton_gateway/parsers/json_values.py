"""Reads JSON as models write it, and passes on valid JSON. Well-formed text keeps its values and its layout.

One reader serves JSON, Gemma's quoting and Python's keyword arguments, because models slip from one into
another. It mends quotes, escapes, commas and brackets, and gives up where it would have to guess.
"""

import re

import msgspec

from baton_gateway.parsers.json_writer import JsonWriter, as_json
from baton_gateway.parsers.reader import ReplyParser, ReplyReader, Sink

_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_QUOTES = ('"', "'")
# The text that needs no change between each kind of quotes.
_VALID_TEXT = {quote: rf'(?:[^{quote}"\\\x00-\x1f]+|\\["\\/bfnrt])' for quote in _QUOTES}


async def _read_code_unit(reader: ReplyReader) -> str:
    """Read the four digits that follow `\\u`, or as many as there are."""
    digits = ""
    while len(digits) < 4 and re.fullmatch("[0-9a-fA-F]", await reader.peek()):
        digits += await reader.read_character()
    return digits


async def _read_escape(reader: ReplyReader) -> str:
    """Read what follows a backslash, and return it as JSON. If it is no escape, the backslash is text."""
    character = await reader.peek()
    if character and character in "'\"\\/bfnrt":
        return f"\\{await reader.read_character()}".replace("\\'", "'")
    if not await reader.consume("u"):
        return "\\\\" if character else ""
    if len(digits := await _read_code_unit(reader)) < 4:
        return f"\\\\u{digits}"
    if not 0xD800 <= int(digits, 16) < 0xE000:
        return f"\\u{digits}"
    with reader.trial() as trial:
        low = await _read_code_unit(reader) if await reader.consume("\\u") else ""
        trial.keep = int(digits, 16) < 0xDC00 <= int(low or "0", 16) < 0xE000
    return f"\\u{digits}\\u{low}" if trial.keep else "\\ufffd"  # strict parsers refuse half of a pair


async def _copy_to_quote(reader: ReplyReader, quote: str, sink: Sink) -> bool:
    """Copy text as the inside of a JSON string, and return whether `quote` ended it."""
    while True:
        await reader.read_while(_VALID_TEXT[quote], sink)
        character = await reader.read_character()
        if character in ("", quote):
            return bool(character)
        sink(await _read_escape(reader) if character == "\\" else as_json(character)[1:-1])


async def read_string(reader: ReplyReader) -> str | None:
    """Read a string between quotes, and return its value, or None if there is none."""
    parts: list[str] = []
    if await reader.peek() in _QUOTES and await _copy_to_quote(
        reader, await reader.read_character(), parts.append
    ):
        return msgspec.json.decode(f'"{"".join(parts)}"', type=str)
    return None


async def read_key(reader: ReplyReader, raw_quote: str = "") -> str | None:
    """Read a key, with or without quotes, and the colon or equals sign after it."""
    key: str | None
    if raw_quote and await reader.consume(raw_quote):
        parts: list[str] = []
        await reader.read_until((raw_quote,), parts.append)
        key = "".join(parts)
    elif await reader.peek() in _QUOTES:
        key = await read_string(reader)
    else:
        key = (await reader.read_while('[^:=<,{})\n"]')).rstrip() or None
    await reader.skip_space()
    return key if await reader.consume(":", "=") else None


class _ValueReader:
    def __init__(self, reader: ReplyReader, sink: Sink, ends: tuple[str, ...], raw_quote: str):
        self._reader = reader
        self._sink = sink
        self._writer = JsonWriter(sink)
        self._ends = (*ends, "```")
        self._raw_quote = raw_quote
        self._closers: list[str] = []  # the brackets that the model has yet to write, outermost first

    async def read(self, *, is_object: bool) -> bool:
        is_whole = await self._read(is_object)
        self._writer.finish(is_whole=is_whole)
        return is_whole

    async def _read(self, is_object: bool) -> bool:
        reader, writer = self._reader, self._writer
        if is_object:
            self._closers.append(_CLOSERS[await reader.read_character()])
            writer.open("{")
        elif not await self._read_value():
            return False
        could_end = False  # a value came last, so at most brackets are missing if the call ends here
        while self._closers:
            writer.space(await reader.skip_space())
            character, depth = await reader.peek(), len(self._closers)
            if not character or await reader.sees_any(self._ends):
                return could_end and not reader.is_call_cut(self._ends)
            if character in ",}])" and writer.has_key:
                return False
            if character == ",":
                await reader.read_character()
            elif character in "}])":
                await self._close(character)
            elif writer.expects_key:
                if (key := await read_key(reader, self._raw_quote)) is None:
                    return False
                writer.key(key)
            elif not await self._read_value():
                return False
            could_end = character != "," and not writer.has_key and len(self._closers) <= depth
        return True

    async def _close(self, bracket: str) -> None:
        """Close the innermost container. A wrong bracket is an outer one's, unless a comma follows it."""
        if bracket == self._closers.pop() or await self._reader.sees_any((f"{bracket},",)):
            await self._reader.read_character()
        self._writer.close()

    async def _read_value(self) -> bool:
        reader, writer = self._reader, self._writer
        if self._raw_quote and await reader.consume(self._raw_quote):
            writer.open_string()
            if is_closed := bool(await reader.read_until((self._raw_quote,), writer.extend_string)):
                writer.close_string()
            return is_closed
        if (character := await reader.peek()) in _QUOTES:
            return await self._read_quoted(await reader.read_character())
        if character in _CLOSERS:
            self._closers.append(_CLOSERS[await reader.read_character()])
            writer.open("{" if character == "{" else "[")
            return True
        return await self._read_unquoted()

    async def _read_unquoted(self) -> bool:
        reader = self._reader
        word = await reader.read_while(r"[\w.+-]")
        literal = _PYTHON_LITERALS.get(word, word)
        if not (_LITERAL.fullmatch(literal) and re.fullmatch(r'[\s,}\])<\["`]?', await reader.peek())):
            word = (word + await reader.read_while(r"""[^,{}\[\]()<"\n]""")).rstrip()
            if self._raw_quote:
                await reader.consume(self._raw_quote)  # only the opening quote was missing
            if not word or await reader.peek() in ('"', *_CLOSERS):
                return False
            literal = as_json(word)
        if reader.is_call_cut(self._ends):
            return False
        self._writer.value(literal)
        return True

    async def _read_quoted(self, quote: str) -> bool:
        """Read a string value, in which the model may have left quotes unescaped."""
        self._writer.open_string()
        # Double quotes come in pairs, so none closes the string while an inner one is open. Python's do not
        # count, because LFM2's template escapes none.
        counts_pairs, is_inside_pair = quote == '"' and self._closers[:1] != [")"], False
        while await _copy_to_quote(self._reader, quote, self._sink):
            if not is_inside_pair and await self._is_after_value():
                self._writer.close_string()
                return True
            is_inside_pair ^= counts_pairs
            self._writer.extend_string(quote)
        return False

    async def _is_after_value(self) -> bool:
        reader = self._reader
        if await reader.peek() in ("", *",}]") or not self._closers:
            return True
        with reader.trial():
            gap = await reader.skip_space()
            is_next_value = bool(gap) and await reader.peek() in _QUOTES  # the comma is missing
            if self._closers[-1] == ")" and await reader.consume(")"):
                await reader.read_while(r"[\s)]")
            return is_next_value or await reader.peek() in ("", *",}]") or await reader.sees_any(self._ends)


async def read_arguments(reader: ReplyReader, sink: Sink, ends: tuple[str, ...], raw_quote: str = "") -> bool:
    """Read arguments from their `{` or `(` on, and return whether they were whole. `sink` gets a JSON object.

    `ends` are the tags that can follow the arguments. Between two of `raw_quote`, nothing is escaped.
    """
    return await _ValueReader(reader, sink, ends, raw_quote).read(is_object=True)


async def read_value(reader: ReplyReader, ends: tuple[str, ...] = ()) -> str | None:
    """Read a value of any type, and return it as JSON, or None if it was not whole."""
    parts: list[str] = []
    return (
        "".join(parts) if await _ValueReader(reader, parts.append, ends, "").read(is_object=False) else None
    )


def mend_json(text: str) -> str | None:
    """Return an object or a list as valid JSON, or None if the text is anything else."""
    values: list[str | None] = []

    async def read(reader: ReplyReader) -> None:
        values.append(await read_value(reader))

    text = text.strip()
    if not text.startswith(("{", "[")):
        return None
    surplus = ReplyParser(read).push(text, "stop")
    return None if surplus else values[0]
