"""Log-probabilities, in the shapes that the routes give them."""

from typing import Any

from baton_gateway.text.tokenizer import Tokenizer
from baton_wire.messages import Token


class Logprobs:
    def __init__(self, tokenizer: Tokenizer, *, by_id: bool):
        self._tokenizer = tokenizer
        self._by_id = by_id

    def name(self, token: int) -> str:
        return f"token_id:{token}" if self._by_id else self._tokenizer.token_text(token)

    def entry(self, token: Token) -> dict[str, Any]:
        """As chat and responses show a token."""

        def describe(token_id: int, logprob: float | None) -> dict[str, Any]:
            data = self._tokenizer.token_bytes(token_id)
            return {"token": self.name(token_id), "logprob": logprob, "bytes": list(data)}

        return describe(token.id, token.logprob) | {"top_logprobs": [describe(*other) for other in token.top]}

    def columns(self, rows: list[tuple[Token, int]]) -> dict[str, Any]:
        """As completions show tokens, each with the place where its text starts."""

        def alternatives(token: Token) -> dict[str, float] | None:
            if token.logprob is None:
                return None
            named: dict[str, float] = {}
            for other, logprob in (*token.top, (token.id, token.logprob)):
                named.setdefault(self.name(other), logprob)
            return named

        return {
            "tokens": [self.name(token.id) for token, _ in rows],
            "token_logprobs": [token.logprob for token, _ in rows],
            "top_logprobs": [alternatives(token) for token, _ in rows],
            "text_offset": [offset for _, offset in rows],
        }
