"""Requests to send, and answers in a form whose equality is equality of bits."""

import secrets
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from benchmarks.testbed.fleet import Fleet, Json, T, wait_until

Prompt = str | list[int] | list[list[int]] | list[Json]  # the last is a chat's messages
Item = TypeVar("Item")


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]

    def add(self, choice: Json) -> "Answer":
        """Append a choice, or a chunk of one, from a completion or a chat."""
        scores = choice["logprobs"] or {}
        self.tokens.extend(choice.get("token_ids") or ())
        self.logprobs.extend(
            scores.get("token_logprobs") or [one["logprob"] for one in scores.get("content", ())]
        )
        return self


def _is_chat(prompt: Prompt) -> bool:
    return any(isinstance(part, dict) for part in prompt[:1])


def path_of(prompt: Prompt) -> str:
    return "/v1/chat/completions" if _is_chat(prompt) else "/v1/completions"


def headers_of(tenant: str | None) -> dict[str, str]:
    return {"X-Tenant-Id": tenant} if tenant else {}


def body(fleet: Fleet, prompt: Prompt, **fields: Any) -> Json:
    """Build a greedy request whose fresh `cache_salt` misses every cache. `fields` override these."""
    return {
        "model": fleet.model,
        **({"messages": prompt, "logprobs": True} if _is_chat(prompt) else {"prompt": prompt, "logprobs": 0}),
        "max_tokens": 16,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
        "cache_salt": secrets.token_hex(8),
        **fields,
    }


def respond(fleet: Fleet, prompt: Prompt, *, tenant: str | None = None, **fields: Any) -> Json:
    response = fleet.http.post(
        path_of(prompt), json=body(fleet, prompt, **fields), headers=headers_of(tenant)
    )
    assert response.status_code == 200, response.text
    return dict(response.json())


def answer_of(response: Json) -> Answer:
    (choice,) = response["choices"]
    return Answer([], []).add(choice)


def cached_tokens(response: Json) -> int:
    return int(response["usage"]["prompt_tokens_details"]["cached_tokens"])


def ask(fleet: Fleet, prompt: Prompt, **fields: Any) -> Answer:
    return answer_of(respond(fleet, prompt, **fields))


def at_once(function: Callable[[Item], T], items: Collection[Item]) -> list[T]:
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def counter(fleet: Fleet, role: str, name: str) -> int:
    """Sum a counter over the workers of a role, once they are idle."""
    workers = [each for each in fleet.workers if each.role == role and each.expected]
    return sum(each.idle_heartbeat().counters.get(name, 0) for each in workers)


def wait_for_counter(fleet: Fleet, role: str, name: str, least: int) -> int:
    return wait_until(lambda: (value := counter(fleet, role, name)) >= least and value, f"{least} {name}")
