"""Writes rules in llguidance's Lark dialect."""

import json
import re
from typing import Any

from baton_gateway.text.tokenizer import Tokenizer

# With unlimited whitespace, a small model may emit nothing else until it runs out of tokens. With no line
# breaks, one that wants to close an object on a new line picks the comma instead, and never ends either.
_WHITESPACE = r" |\n[ \t]{0,40}"
_ANY = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Lark:
    def __init__(self, tokenizer: Tokenizer):
        self._tokenizer = tokenizer
        self._rules: dict[tuple[str, str], str] = {}

    def source(self, start: str) -> str:
        rules = [f"{name}{options}: {body}" for (options, body), name in self._rules.items()]
        return "\n".join([f"start: {start}", *rules])

    def rule(self, body: str, *, lazy: bool = False) -> str:
        """Define a rule and return its name. A lazy one ends at its first match, even if text could go on."""
        return self._rules.setdefault(("[lazy]" if lazy else "", body), f"rule_{len(self._rules)}")

    def terminal(self, body: str) -> str:
        return self._rules.setdefault(("", body), f"TEXT_{len(self._rules)}")

    def json(self, schema: dict[str, Any], *, strict: bool) -> str:
        options = {"whitespace_pattern": _WHITESPACE, "lenient": not strict}
        return self.rule("%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False))

    def exact(self, text: str, *, like_json: bool = False) -> str:
        """Match exactly this text. A special token matches no literal, so it is referred to by its id.

        The lexer takes the longest match and never backtracks. So where constrained JSON content could start
        with the same text, `like_json` splits the text into the same terminals as JSON does.
        """
        terms = []
        for index, part in enumerate(self._tokenizer.split_at_specials(text)):
            if index % 2:
                terms.append(f"<[{self._tokenizer.added[part]}]>")
            elif part:
                terms += map(literal, re.findall(r'(?s)"(?:\\.|[^"\\])*"|.', part) if like_json else [part])
        return " ".join(terms)

    def text_without(self, markers: tuple[str, ...], other_than: str | None = None) -> str:
        """Match any text that contains none of the markers, and does not match the regex `other_than`."""
        banned = [f"{_ANY} {literal(marker)} {_ANY}" for marker in markers]
        banned += [other_than] if other_than else []
        return self.terminal(_ANY + "".join(f" & ~({pattern})" for pattern in banned))

    def text_through(self, marker: str, text: str | None = None) -> str:
        """Match any text, or the terminal `text`, up to and including the first `marker`."""
        if self._tokenizer.added.get(marker) in self._tokenizer.special:
            return f"{text or self.text_without((marker,))}? {self.exact(marker)}"
        return self.rule(f"{text or _ANY} {literal(marker)}", lazy=True)
