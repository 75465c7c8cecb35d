"""Incremental detokenization of a stream of tokens."""

import codecs

from baton_gateway.text.tokenizer import Tokenizer


class IncrementalDetokenizer:
    """Converts tokens to text one at a time, holding back the bytes of an incomplete UTF-8 character."""

    def __init__(self, tokenizer: Tokenizer, hidden: frozenset[int], *, starts_text: bool):
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._strip_space = starts_text and tokenizer.pads_first_word

    def push(self, token: int) -> str:
        if token in self._hidden:
            return ""
        text = self._decoder.decode(self._tokenizer.token_bytes(token))
        if self._strip_space and text:
            self._strip_space = False
            return text.removeprefix(" ")
        return text

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)
