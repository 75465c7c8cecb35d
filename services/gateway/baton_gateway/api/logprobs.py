"""Log-probabilities, in the shapes that the routes give them."""

from typing import Any

import msgspec

from baton_gateway.text.tokenizer import Tokenizer
from baton_wire.tokens import Token

_LEAST = -9999.0  # JSON has no infinity, so OpenAI and vLLM write this for a token that is ruled out


def _finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > _LEAST else _LEAST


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
            return {"token": self.name(token_id), "logprob": _finite(logprob), "bytes": list(data)}

        return describe(token.id, token.logprob) | {"top_logprobs": [describe(*other) for other in token.top]}

    def of_prompt(self, scores: list[Token], count: int) -> msgspec.Raw:
        """vLLM's `prompt_logprobs`, in which the first token has none."""

        def ranked(token: Token) -> dict[int, Any]:
            rows = [(other, logprob, rank) for rank, (other, logprob) in enumerate(token.top[:count], 1)]
            return {
                other: {
                    "logprob": _finite(logprob),
                    "rank": rank,
                    "decoded_token": self._tokenizer.token_text(other),
                }
                for other, logprob, rank in ((token.id, token.logprob, token.rank), *rows)
            }

        # Encoded one by one, since encoding holds the GIL, and the objects would take far more memory.
        encoded = bytearray(b"[null")
        for token in scores:
            encoded += b"," + msgspec.json.encode(ranked(token))
        encoded += b"]"
        return msgspec.Raw(encoded)

    def columns(self, rows: list[tuple[Token, int]], count: int) -> dict[str, Any]:
        """As completions show tokens, each with the place where its text starts."""

        def alternatives(token: Token) -> dict[str, float | None] | None:
            if token.logprob is None:
                return None
            named: dict[str, float | None] = {}
            for other, logprob in (*token.top[:count], (token.id, token.logprob)):
                named.setdefault(self.name(other), _finite(logprob))
            return named

        return {
            "tokens": [self.name(token.id) for token, _ in rows],
            "token_logprobs": [_finite(token.logprob) for token, _ in rows],
            "top_logprobs": [alternatives(token) for token, _ in rows],
            "text_offset": [offset for _, offset in rows],
        }
