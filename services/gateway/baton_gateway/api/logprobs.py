"""Formats log-probabilities in the shape that each route returns."""

from typing import Any

import msgspec

from baton_gateway.text.tokenizer import Tokenizer
from baton_wire.tokens import Token

_MIN_LOGPROB = -9999.0  # JSON has no infinity, so OpenAI and vLLM report this for a masked token


def _finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > _MIN_LOGPROB else _MIN_LOGPROB


class LogprobFormatter:
    def __init__(self, tokenizer: Tokenizer, *, by_id: bool):
        self._tokenizer = tokenizer
        self._by_id = by_id

    def token_name(self, token: int) -> str:
        return f"token_id:{token}" if self._by_id else self._tokenizer.token_text(token)

    def chat_entry(self, token: Token) -> dict[str, Any]:
        def describe(token_id: int, logprob: float | None) -> dict[str, Any]:
            data = self._tokenizer.token_bytes(token_id)
            return {"token": self.token_name(token_id), "logprob": _finite(logprob), "bytes": list(data)}

        return describe(token.id, token.logprob) | {"top_logprobs": [describe(*top) for top in token.top]}

    def prompt_logprobs(self, scores: list[Token], num_top: int) -> msgspec.Raw:
        """Encode vLLM's `prompt_logprobs`: a list with an entry for each token, and null for the first."""
        token_text = self._tokenizer.token_text

        def ranked(token: Token) -> dict[int, Any]:
            top = [(token_id, value, rank) for rank, (token_id, value) in enumerate(token.top[:num_top], 1)]
            return {
                token_id: {"logprob": _finite(logprob), "rank": rank, "decoded_token": token_text(token_id)}
                for token_id, logprob, rank in ((token.id, token.logprob, token.rank), *top)
            }

        # Encode token by token: one large call would hold the GIL, and its objects take far more memory.
        encoded = bytearray(b"[null")
        for token in scores:
            encoded += b"," + msgspec.json.encode(ranked(token))
        encoded += b"]"
        return msgspec.Raw(encoded)

    def columns(self, rows: list[tuple[Token, int]], num_top: int) -> dict[str, Any]:
        """Format tokens for the completions route. Each row is a token and the offset of its text."""

        def alternatives(token: Token) -> dict[str, float | None] | None:
            if token.logprob is None:
                return None
            named: dict[str, float | None] = {}
            for token_id, logprob in (*token.top[:num_top], (token.id, token.logprob)):
                named.setdefault(self.token_name(token_id), _finite(logprob))
            return named

        return {
            "tokens": [self.token_name(token.id) for token, _ in rows],
            "token_logprobs": [_finite(token.logprob) for token, _ in rows],
            "top_logprobs": [alternatives(token) for token, _ in rows],
            "text_offset": [offset for _, offset in rows],
        }
