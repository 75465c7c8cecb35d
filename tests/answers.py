"""Requests to send, and answers in a form whose equality is equality of bits."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.fleet import wait_until


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]


def body(fleet, prompt, **fields):
    """Greedy and cold, unless `fields` say otherwise: a salt of its own keeps it from every cache."""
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


def ask(fleet, prompt, **fields):
    response = fleet.post("/v1/completions", body(fleet, prompt, **fields))
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    return Answer(choice["token_ids"], choice["logprobs"]["token_logprobs"])


def at_once(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def counter(fleet, role, name):
    """Summed over the workers of a role, as of a heartbeat that they sent while idle."""
    workers = fleet.wait_idle()["workers"]
    return sum(each.get("counters", {}).get(name, 0) for each in workers if each["role"] == role)


def wait_for_counter(fleet, role, name, least):
    return wait_until(lambda: (value := counter(fleet, role, name)) >= least and value, f"{least} {name}")
