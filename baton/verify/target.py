"""The server under test, and what it turns out to support."""

import secrets
from functools import cached_property
from typing import Any

from baton.remote import Remote, RemoteError
from baton.verify.answer import Answer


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
        self.context: int | None = self._card.get("max_model_len") or (self._card.get("meta") or {}).get(
            "n_ctx"
        )

    @cached_property
    def _extras(self) -> frozenset[str]:
        """The optional fields that the server takes. A strict one refuses those that it does not know."""
        self._post("Hello", 1, {})
        taken = set()
        for name, value in self._extra_fields("probe").items():
            try:
                self._post("Hello", 1, {name: value})
                taken.add(name)
            except RemoteError as error:
                if not error.is_refusal:
                    raise
        return frozenset(taken)

    def _extra_fields(self, salt: str | None) -> dict[str, Any]:
        fields = {"logprobs": 5, "cache_salt": salt or secrets.token_hex(8)}
        if self._card.get("owned_by") == "llamacpp":  # which ignores the salt
            fields["cache_prompt"] = salt is not None
        return fields

    def complete(self, prompt: str, max_tokens: int, *, salt: str | None = None, **sampling: float) -> Answer:
        """Greedy by default. Without a salt, the server is asked to use nothing that it has cached."""
        fields = {name: value for name, value in self._extra_fields(salt).items() if name in self._extras}
        return self._post(prompt, max_tokens, fields | sampling)

    def _post(self, prompt: str, max_tokens: int, fields: dict[str, Any]) -> Answer:
        body = {"model": self.model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, **fields}
        response = self.remote.call("/v1/completions", body)
        try:
            return Answer.parse(response)
        except (LookupError, TypeError, AttributeError):
            raise RemoteError(f"/v1/completions gave no completion: {str(response)[:200]}") from None

    def chat_tokens(self) -> list[int]:
        """A templated greeting; nothing where the server has no such route, or the model no template."""
        try:
            body = {"model": self.model, "messages": [{"role": "user", "content": "Hello"}]}
            return list(self.remote.call("/tokenize", body)["tokens"])
        except (RemoteError, LookupError, TypeError):
            return []
