"""Stops a client's text from being tokenized as the special tokens that structure a prompt."""

import re
from collections.abc import Collection
from itertools import groupby
from typing import Any

# Inserted into a token's text, this mark stops the tokenizer from matching the token. The normalizer then
# removes it, so the text is tokenized as if it had never been there. Its characters come from three dead
# scripts that no text mixes. They are printable, so they survive a template that prints a value's `repr`.
BREAK = "\U00013000\U00010000\U00012000"


class Escaper:
    def __init__(self, tokens: Collection[str]):
        self._prefixes = {token[:end] for token in tokens for end in range(1, len(token))}
        self._longest = max(map(len, self._prefixes), default=0)
        # Only a token's first character is consumed, so that tokens which overlap are all found.
        starts = [
            f"{re.escape(first)}(?={'|'.join(re.escape(token[1:]) for token in group)})"
            for first, group in groupby(sorted(tokens), lambda token: token[0])
        ]
        self._starts = re.compile("|".join(starts) or "(?!)")

    def escape(self, value: Any) -> Any:
        """Copy a JSON value, so that the tokenizer finds none of the tokens in its keys and strings."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.escape, value))
        return self._escape_text(value) if isinstance(value, str) else value

    def _escape_text(self, text: str) -> str:
        # If the text ends with the start of a token, whatever the template prints next could complete it.
        trimmed = text.rstrip()
        if any(trimmed[-size:] in self._prefixes for size in range(1, min(self._longest, len(trimmed)) + 1)):
            text = trimmed + BREAK + text[len(trimmed) :]
        return self._starts.sub(rf"\g<0>{BREAK}", text)
