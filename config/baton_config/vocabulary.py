"""A model's vocabulary, read in one way for the gateway's tokenizer and for decode's grammars.

`tokenizer.json` has priority. The files beside it may declare further tokens, which get the next free ids
in the order that transformers adds them.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from baton_config.model_files import read_object, read_text
from baton_config.settings import StartupError

# Byte-level BPE writes printable bytes as themselves, and the others as U+0100 onwards.
_UNPRINTABLE_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_BYTE_LEVEL = dict(enumerate(_UNPRINTABLE_BYTES, 0x100))
_PRINTED_AS = {byte: code for code, byte in _BYTE_LEVEL.items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def byte_level_piece(data: bytes) -> str:
    """Return the vocabulary entry that stands for these bytes in byte-level BPE."""
    return data.decode("latin-1").translate(_PRINTED_AS)


def piece_bytes(piece: str, byte_level: bool) -> bytes:
    """Return the bytes of text that a vocabulary entry decodes to."""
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


class _TokenizerModel(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # a Unigram model has a list of pieces and scores

    def ids(self) -> dict[str, int]:
        if isinstance(self.vocab, dict):
            return self.vocab
        return {piece: number for number, (piece, _) in enumerate(self.vocab)}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _tokenizer_config(folder: Path) -> dict[str, Any]:
    config = read_object(folder / "tokenizer_config.json")
    return read_object(folder / "special_tokens_map.json") | {
        name: value for name, value in config.items() if value is not None
    }


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    return {
        name: _content(token)
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(_content(token), str)
    }


def _declared_tokens(folder: Path, settings: dict[str, Any]) -> Iterator[AddedToken]:
    special = [*_named_tokens(settings).values()]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = settings.get(key) or []
        special += map(_content, listed.values() if isinstance(listed, dict) else listed)
    if "added_tokens_decoder" in settings:
        by_id = msgspec.convert(settings["added_tokens_decoder"], dict[int, AddedToken], str_keys=True)
    else:
        legacy = msgspec.convert(read_object(folder / "added_tokens.json"), dict[str, int])
        by_id = {number: AddedToken(text, normalized=text not in special) for text, number in legacy.items()}
    for _, token in sorted(by_id.items()):
        yield msgspec.structs.replace(token, special=token.special or token.content in special)
    yield from (AddedToken(text, special=True) for text in msgspec.convert(special, list[str]))


class Vocabulary:
    def __init__(self, folder: Path):
        path = folder / "tokenizer.json"
        try:
            self._sections = msgspec.json.decode(read_text(path), type=dict[str, msgspec.Raw])
            self.added = self._section("added_tokens", list[AddedToken]) or []
            self._ids = msgspec.json.decode(self._sections.get("model", b"null"), type=_TokenizerModel).ids()
        except msgspec.DecodeError as error:
            raise StartupError(f"{path} is not a tokenizer: {error}.") from None
        decoder = self._section("decoder", dict) or {}
        self.decoders: list[dict[str, Any]] = decoder.get("decoders", [decoder])
        self.byte_level = any(stage.get("type") == "ByteLevel" for stage in self.decoders)
        settings = _tokenizer_config(folder)
        self.named_tokens = _named_tokens(settings)  # `bos_token` and the like, as chat templates use them
        try:
            self._add(list(_declared_tokens(folder, settings)))
        except (msgspec.ValidationError, TypeError) as error:
            raise StartupError(f"The added tokens in {folder} cannot be read: {error}.") from None

    def _section(self, name: str, kind: Any) -> Any:
        return msgspec.json.decode(self._sections.get(name, b"null"), type=kind | None)

    def to_json(self) -> str:
        """Return the text of a `tokenizer.json` that also has the tokens which the other files declare."""
        return msgspec.json.encode(self._sections | {"added_tokens": self.added}).decode()

    def token_ids(self) -> dict[str, int]:
        """Map every token to its id. The result does not depend on which file declared a token."""
        return self._ids | {token.content: token.id for token in self.added}

    def token_bytes(self, size: int) -> list[bytes]:
        """Return the bytes of each id below `size`. An id without a token gets empty bytes."""
        known = {number: piece_bytes(piece, self.byte_level) for piece, number in self._ids.items()}
        known |= {token.id: token.content.encode() for token in self.added}
        return [known.get(number, b"") for number in range(size)]

    def _add(self, declared: list[AddedToken]) -> None:
        known = {token.content for token in self.added}
        next_id = max([len(self._ids), *(token.id + 1 for token in self.added)])
        for token in declared:
            if token.content and token.content not in known:
                known.add(token.content)
                token.id = self._ids.get(token.content, next_id)
                next_id += token.id == next_id
                self.added.append(token)
