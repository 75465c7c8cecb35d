"""A model's tokens, read alike by the gateway and by decode's grammars.

`tokenizer.json` is the truth. The files beside it may declare further tokens, which get the next free ids
in the order that transformers adds them.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from baton_config.model_files import read_object, read_text
from baton_config.settings import StartupError


def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level BPE writes printable bytes as themselves, and the rest as U+0100 onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {0x100 + place: byte for place, byte in enumerate(others)}


_BYTE_LEVEL = _byte_level_alphabet()
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def piece_bytes(piece: str, byte_level: bool) -> bytes:
    """The text that an entry of the vocabulary stands for."""
    if byte_level:
        try:
            return piece.translate(_BYTE_LEVEL).encode("latin-1")
        except UnicodeEncodeError:
            return piece.encode()
    if match := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(match[1])
    return piece.replace("\u2581", " ").encode()


class AddedToken(msgspec.Struct):
    content: str
    id: int = 0
    special: bool = False
    normalized: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


class _Pieces(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # the second is Unigram's

    def ids(self) -> dict[str, int]:
        if isinstance(self.vocab, dict):
            return self.vocab
        return {piece: number for number, (piece, _) in enumerate(self.vocab)}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _settings(folder: Path) -> dict[str, Any]:
    config = read_object(folder / "tokenizer_config.json")
    return read_object(folder / "special_tokens_map.json") | {
        name: value for name, value in config.items() if value is not None
    }


def _named(settings: dict[str, Any]) -> dict[str, str]:
    return {
        name: _content(token)
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(_content(token), str)
    }


def _declared(folder: Path, settings: dict[str, Any]) -> Iterator[AddedToken]:
    special = [*_named(settings).values()]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = settings.get(key) or []
        special += map(_content, listed.values() if isinstance(listed, dict) else listed)
    if "added_tokens_decoder" in settings:
        by_id = msgspec.convert(settings["added_tokens_decoder"], dict[int, AddedToken], str_keys=True)
    else:
        older = msgspec.convert(read_object(folder / "added_tokens.json"), dict[str, int])
        by_id = {number: AddedToken(text, normalized=text not in special) for text, number in older.items()}
    for _, token in sorted(by_id.items()):
        yield msgspec.structs.replace(token, special=token.special or token.content in special)
    yield from (AddedToken(text, special=True) for text in msgspec.convert(special, list[str]))


class Vocabulary:
    def __init__(self, folder: Path):
        path = folder / "tokenizer.json"
        try:
            self._parts = msgspec.json.decode(read_text(path), type=dict[str, msgspec.Raw])
            self.added = self.part("added_tokens", list[AddedToken]) or []
            self._ids = msgspec.json.decode(self._parts.get("model", b"null"), type=_Pieces).ids()
        except msgspec.DecodeError as error:
            raise StartupError(f"{path} is not a tokenizer: {error}.") from None
        decoder = self.part("decoder", dict) or {}
        self.decoders: list[dict[str, Any]] = decoder.get("decoders", [decoder])
        self.byte_level = any(stage.get("type") == "ByteLevel" for stage in self.decoders)
        settings = _settings(folder)
        self.named_tokens = _named(settings)  # `bos_token` and the like, as chat templates use them
        try:
            self._add(list(_declared(folder, settings)))
        except (msgspec.ValidationError, TypeError) as error:
            raise StartupError(f"The added tokens in {folder} cannot be read: {error}.") from None

    def part(self, name: str, kind: Any) -> Any:
        return msgspec.json.decode(self._parts.get(name, b"null"), type=kind | None)

    def to_json(self) -> str:
        """The text of a `tokenizer.json` that holds every token."""
        return msgspec.json.encode(self._parts | {"added_tokens": self.added}).decode()

    def token_ids(self) -> dict[str, int]:
        """What each id means, however the files were written."""
        return self._ids | {token.content: token.id for token in self.added}

    def token_bytes(self, size: int) -> list[bytes]:
        """Of the ids below `size`. An id without a token has none."""
        known = {number: piece_bytes(piece, self.byte_level) for piece, number in self._ids.items()}
        known |= {token.id: token.content.encode() for token in self.added}
        return [known.get(number, b"") for number in range(size)]

    def _add(self, declared: list[AddedToken]) -> None:
        known = {token.content for token in self.added}
        free = max([len(self._ids), *(token.id + 1 for token in self.added)])
        for token in declared:
            if token.content and token.content not in known:
                known.add(token.content)
                token.id = self._ids.get(token.content, free)
                free += token.id == free
                self.added.append(token)
