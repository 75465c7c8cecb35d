"""The server under test, and which optional request fields it accepts."""

import secrets
from functools import cached_property
from typing import Any

from baton.remote import Remote, RemoteError
from baton.verify.completion import Completion


class Unsupported(Exception):
    """The server or its model cannot take part in a check. The message says why."""


class Target:
    def __init__(self, remote: Remote, model: str | None) -> None:
        self.remote = remote
        try:
            cards = {card["id"]: card for card in remote.call("/v1/models")["data"]}
            self.model: str = model or next(iter(cards))
        except (LookupError, TypeError, StopIteration):
            raise RemoteError(f"{remote.url}/v1/models lists no model.") from None
        if self.model not in cards:
            raise RemoteError(f"{remote.url} does not serve {model}. It has {', '.join(cards)}.")
        self._card = cards[self.model]
        details = self._card.get("meta") or {}  # llama.cpp's
        self.context: int | None = self._card.get("max_model_len") or details.get("n_ctx")

    @cached_property
    def _accepted_fields(self) -> frozenset[str]:
        """Probe each optional field, since a strict server refuses a request with one it does not know."""
        self._post("Hello", 1, {})
        accepted = set()
        for name, value in self._optional_fields("probe").items():
            try:
                self._post("Hello", 1, {name: value})
                accepted.add(name)
            except RemoteError as error:
                if not error.is_refusal:
                    raise
        return frozenset(accepted)

    def _optional_fields(self, salt: str | None) -> dict[str, Any]:
        fields = {"logprobs": 5, "cache_salt": salt or secrets.token_hex(8)}
        if self._card.get("owned_by") == "llamacpp":  # which ignores the salt
            fields["cache_prompt"] = salt is not None
        return fields

    def complete(
        self, prompt: str, max_tokens: int, *, salt: str | None = None, **sampling: float
    ) -> Completion:
        """Request a completion, greedy by default. Without a `salt`, it should miss the prefix cache."""
        return self._post(prompt, max_tokens, self._fields(salt) | sampling)

    def chat(self, parts: list[dict[str, Any]], max_tokens: int, salt: str) -> Completion:
        """Request the greedy answer to one message."""
        fields = self._fields(salt) | {"messages": [{"role": "user", "content": parts}]}
        if "logprobs" in fields:
            fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
        return self._generate("/v1/chat/completions", max_tokens, fields)

    def _fields(self, salt: str | None) -> dict[str, Any]:
        optional = self._optional_fields(salt)
        return {name: value for name, value in optional.items() if name in self._accepted_fields}

    def _post(self, prompt: str, max_tokens: int, fields: dict[str, Any]) -> Completion:
        return self._generate("/v1/completions", max_tokens, {"prompt": prompt, **fields})

    def _generate(self, path: str, max_tokens: int, fields: dict[str, Any]) -> Completion:
        response = self.remote.call(
            path, {"model": self.model, "max_tokens": max_tokens, "temperature": 0, **fields}
        )
        try:
            return Completion.parse(response)
        except (LookupError, TypeError, AttributeError):
            raise RemoteError(f"{path} gave no completion: {str(response)[:200]}") from None

    def chat_tokens(self) -> list[int]:
        """Tokenize a one-message chat. The list is empty without a `/tokenize` route or a chat template."""
        try:
            body = {"model": self.model, "messages": [{"role": "user", "content": "Hello"}]}
            return list(self.remote.call("/tokenize", body)["tokens"])
        except (RemoteError, LookupError, TypeError):
            return []
