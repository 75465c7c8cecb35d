"""Loads the model's `tokenizer.json` directly, because transformers' tokenizer classes would import torch."""

import hashlib
import json
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import tokenizers
from tokenizers import normalizers

from baton_config.settings import StartupError
from baton_config.vocabulary import Vocabulary, piece_bytes
from baton_gateway.text.escaping import BREAK

_BREAKS = (BREAK, json.dumps(BREAK)[1:-1])  # the second is for templates that print JSON as ASCII
_TAG = re.compile(r"[<\[].+[>\]]")


def _remove_breaks(backend: tokenizers.Tokenizer) -> None:
    """Strip the escape marks in the normalizer, which runs after added tokens have been matched."""
    stages = [normalizers.Replace(spelling, "") for spelling in _BREAKS]
    backend.normalizer = normalizers.Sequence([*stages, *filter(None, [backend.normalizer])])


def _load(source: str, path: Path) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"{path} is not a tokenizer: {error}.") from None
    backend.no_truncation()
    backend.no_padding()
    return backend


class Tokenizer:
    def __init__(self, folder: Path):
        path = folder / "tokenizer.json"
        if not path.exists():
            raise StartupError(
                f"{folder} has no tokenizer.json. Load the tokenizer with transformers' AutoTokenizer, "
                "and write the file with save_pretrained."
            )
        vocabulary = Vocabulary(folder)
        source = vocabulary.to_json()
        self._backend = self._escaped_backend = _load(source, path)
        tags = [token for token in vocabulary.added if token.special or _TAG.fullmatch(token.content)]
        self.tags = [token.content for token in tags]  # the added tokens that can be escaped
        # A tag that is matched after normalization would have lost its escape mark by then. Matching it
        # earlier can change its neighbours' tokens, so that is done only for text with an escape mark.
        if any(token.normalized for token in tags):
            for token in tags:
                token.normalized = False
            self._escaped_backend = _load(vocabulary.to_json(), path)
        _remove_breaks(self._escaped_backend)
        self._byte_level = vocabulary.byte_level
        # SentencePiece puts a space before the first word, and its decoder takes that off again.
        self.pads_first_word = any(
            stage.get("type") == "Strip"
            or (stage.get("type") == "Metaspace" and stage.get("prepend_scheme") != "never")
            for stage in vocabulary.decoders
        )
        self.digest = hashlib.sha256(source.encode()).hexdigest()
        self.named_tokens = vocabulary.named_tokens
        added = self._backend.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self.special = frozenset(token_id for token_id, token in added.items() if token.special)
        self.special_except = cache(self.special.difference)  # so that requests share one set
        self.size: int = self._backend.get_vocab_size()
        self.longest_token: int = max(map(len, self._backend.get_vocab()))
        self._bytes = {token_id: content.encode() for content, token_id in self.added.items()}
        specials = sorted((added[token_id].content for token_id in self.special), key=len, reverse=True)
        self._special_text = re.compile(f"({'|'.join(map(re.escape, specials)) or '(?!)'})")
        self._blank = re.compile(f"{self._special_text.pattern}*+")
        self._bos = self.named_id("bos_token")

    def named_id(self, name: str) -> int | None:
        content = self.named_tokens.get(name)
        return self._backend.token_to_id(content) if content else None

    def is_blank(self, text: str) -> bool:
        """Whether the text is empty or consists only of special tokens."""
        return self._blank.fullmatch(text) is not None

    def split_at_specials(self, text: str) -> list[str]:
        """Split text into plain parts, at even indexes, and special tokens, at odd ones."""
        return self._special_text.split(text)

    def specials_in(self, text: str) -> set[int]:
        return {self.added[token] for token in self.split_at_specials(text)[1::2]}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Tokenize text, and drop a doubled BOS. It is a batch of one: only batch calls release the GIL."""
        backend = self._escaped_backend if any(mark in text for mark in _BREAKS) else self._backend
        ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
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
            data = self._bytes[token] = piece_bytes(self._backend.id_to_token(token) or "", self._byte_level)
        return data

    def token_text(self, token: int) -> str:
        """Return a token's name in logprobs. Bytes that are not valid UTF-8 are spelled as OpenAI does."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
