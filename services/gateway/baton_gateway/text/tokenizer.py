"""The model's `tokenizer.json`, without transformers' tokenizer classes, which would load torch."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

import tokenizers

from baton_wire.settings import StartupError
from baton_wire.vocabulary import Vocabulary


def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level BPE writes printable bytes as themselves, and the rest as U+0100 onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {0x100 + place: byte for place, byte in enumerate(others)}


_BYTE_LEVEL = _byte_level_alphabet()
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    def __init__(self, folder: Path):
        path = folder / "tokenizer.json"
        if not path.exists():
            raise StartupError(
                f"{folder} has no tokenizer.json. Load the tokenizer with transformers' AutoTokenizer, "
                "and write the file with save_pretrained."
            )
        vocabulary = Vocabulary(folder)
        source = vocabulary.source()
        try:
            self._backend = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing narrower
            raise StartupError(f"{path} is not a tokenizer: {error}.") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        decoder = vocabulary.part("decoder", dict) or {}
        stages = decoder.get("decoders", [decoder])
        self._byte_level = any(stage.get("type") == "ByteLevel" for stage in stages)
        # SentencePiece puts a space before the first word, and its decoder takes that off again.
        self.pads_first_word = any(
            stage.get("type") == "Strip"
            or (stage.get("type") == "Metaspace" and stage.get("prepend_scheme") != "never")
            for stage in stages
        )
        self.digest = hashlib.sha256(source.encode()).hexdigest()
        self.named_tokens = vocabulary.named
        added = self._backend.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: number for number, token in added.items()}
        self.special = frozenset(number for number, token in added.items() if token.special)
        self.size: int = self._backend.get_vocab_size()
        self.longest_token: int = max(map(len, self._backend.get_vocab()))
        self._bytes = {number: content.encode() for content, number in self.added.items()}
        specials = sorted((added[number].content for number in self.special), key=len, reverse=True)
        self._blank = re.compile(f"(?:{'|'.join(map(re.escape, specials))})*+")
        self._bos = self.named_id("bos_token")

    def named_id(self, name: str) -> int | None:
        content = self.named_tokens.get(name)
        return self._backend.token_to_id(content) if content else None

    def is_blank(self, text: str) -> bool:
        """Whether it is empty, or only special tokens."""
        return self._blank.fullmatch(text) is not None

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """BOS is never doubled. Only the library's batch calls release the GIL, hence a batch of one."""
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        start = 0
        while start + 1 < len(ids) and ids[start] == ids[start + 1] == self._bos:
            start += 1
        return ids[start:]

    def decode(self, ids: Iterable[int]) -> str:
        text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.pads_first_word else text

    def token_bytes(self, token: int) -> bytes:
        data = self._bytes.get(token)
        if data is None:
            # A model's vocabulary may be padded beyond its tokenizer's.
            data = self._bytes[token] = self._piece_bytes(self._backend.id_to_token(token) or "")
        return data

    def token_text(self, token: int) -> str:
        """How log-probabilities name a token. Part of a character is spelled out, as OpenAI does it."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _piece_bytes(self, piece: str) -> bytes:
        if self._byte_level:
            try:
                return piece.translate(_BYTE_LEVEL).encode("latin-1")
            except UnicodeEncodeError:
                return piece.encode()
        if match := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace("\u2581", " ").encode()
