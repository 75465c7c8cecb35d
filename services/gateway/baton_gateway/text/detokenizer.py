"""Incremental detokenization of a stream of tokens."""

from codecs import utf_8_decode

from baton_gateway.text.tokenizer import Tokenizer


class IncrementalDetokenizer:
    """Converts tokens to text one at a time, holding back the bytes of an incomplete UTF-8 character."""

    __slots__ = ("_held", "_hidden", "_strip_space", "_tokenizer")

    def __init__(self, tokenizer: Tokenizer, hidden: frozenset[int], *, starts_text: bool):
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._held = b""
        self._strip_space = starts_text and tokenizer.pads_first_word

    def push(self, token: int) -> str:
        if token in self._hidden:
            return ""
        data = self._held + self._tokenizer.token_bytes(token)
        text, num_decoded = utf_8_decode(data, "replace")
        self._held = data[num_decoded:]
        if self._strip_space and text:
            self._strip_space = False
            return text.removeprefix(" ")
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")
