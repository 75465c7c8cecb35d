"""Requests to send, and answers in a form whose equality is equality of bits."""

import secrets
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from benchmarks.testbed.fleet import Fleet, Json, T, wait_until

Prompt = str | list[int] | list[list[int]]
Item = TypeVar("Item")


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]


def body(fleet: Fleet, prompt: Prompt, **fields: Any) -> Json:
    """Build a greedy request whose fresh `cache_salt` misses every cache. `fields` override these."""
    return {
        "model": fleet.model,
        "prompt": prompt,
        "max_tokens": 16,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": 0,
        "return_token_ids": True,
        "cache_salt": secrets.token_hex(8),
        **fields,
    }


def ask(fleet: Fleet, prompt: Prompt, **fields: Any) -> Answer:
    response = fleet.post("/v1/completions", body(fleet, prompt, **fields))
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    return Answer(choice["token_ids"], choice["logprobs"]["token_logprobs"])


def at_once(function: Callable[[Item], T], items: Collection[Item]) -> list[T]:
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def counter(fleet: Fleet, role: str, name: str) -> int:
    """Sum a counter over the workers of a role, once they have sent a heartbeat while idle."""
    workers = fleet.wait_idle()["workers"]
    return sum(each.get("counters", {}).get(name, 0) for each in workers if each["role"] == role)


def wait_for_counter(fleet: Fleet, role: str, name: str, least: int) -> int:
    return wait_until(lambda: (value := counter(fleet, role, name)) >= least and value, f"{least} {name}")
