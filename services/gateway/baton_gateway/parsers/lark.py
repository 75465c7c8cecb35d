"""Writes rules in llguidance's Lark dialect."""

import json
import re
from typing import Any

from baton_gateway.text.tokenizer import Tokenizer

# Given free whitespace, a small model may write nothing else until it runs out of tokens. Given no line
# breaks, one that would close an object on a new line takes the comma instead, and never ends either.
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
        """A lazy rule ends at its first match, and then wins over text that could go on."""
        return self._rules.setdefault(("[lazy]" if lazy else "", body), f"rule_{len(self._rules)}")

    def terminal(self, body: str) -> str:
        return self._rules.setdefault(("", body), f"TEXT_{len(self._rules)}")

    def json(self, schema: dict[str, Any], *, strict: bool) -> str:
        options = {"whitespace_pattern": _WHITESPACE, "lenient": not strict}
        return self.rule("%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False))

    def spell(self, text: str, *, like_json: bool = False) -> str:
        """Exactly this text. A special token in it matches no literal, and has to be named by its id.

        The lexer takes the longest match and never goes back, so where a JSON answer could begin the same
        way, `like_json` cuts the text as JSON's own terminals are cut.
        """
        words = []
        for number, part in enumerate(self._tokenizer.split_at_specials(text)):
            if number % 2:
                words.append(f"<[{self._tokenizer.added[part]}]>")
            elif part:
                words += map(literal, re.findall(r'(?s)"(?:\\.|[^"\\])*"|.', part) if like_json else [part])
        return " ".join(words)

    def _is_special(self, text: str) -> bool:
        return self._tokenizer.added.get(text) in self._tokenizer.special

    def text_without(self, markers: tuple[str, ...], other_than: str | None = None) -> str:
        """Any text that holds none of the markers, and does not match the regex `other_than`."""
        banned = [f"{_ANY} {literal(marker)} {_ANY}" for marker in markers]
        banned += [other_than] if other_than else []
        return self.terminal(_ANY + "".join(f" & ~({one})" for one in banned))

    def text_through(self, marker: str, text: str | None = None) -> str:
        """Any text, or the terminal `text`, up to and with the first `marker`."""
        if self._is_special(marker):
            return f"{text or self.text_without((marker,))}? {self.spell(marker)}"
        return self.rule(f"{text or _ANY} {literal(marker)}", lazy=True)
