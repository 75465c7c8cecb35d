"""The run's requests, each with the reference answer that it got alone, uncached and before any fault."""

import base64
import io
import random
from typing import NamedTuple

from PIL import Image

from benchmarks.chaos.models import ADAPTERS, IMAGE_TOKEN_PIXELS
from benchmarks.testbed.answers import Answer, Prompt, answer_of, ask, cached_tokens, headers_of, respond
from benchmarks.testbed.checkpoints import BOUNDARY
from benchmarks.testbed.fleet import Fleet, Json
from benchmarks.testbed.prompts import random_prompt

TENANTS = ("ann", "bob", "eve")
PRIORITIES = (-1, 0, 1)

_PAIR = {"a": {"type": "integer"}, "b": {"type": "array", "items": {"type": "boolean"}}}
_SCHEMA = {"type": "object", "properties": _PAIR, "required": ["a", "b"]}
_STYLES: tuple[Json, ...] = (
    {},
    {"temperature": 1, "top_p": 0.9},
    {"temperature": 0.8, "repetition_penalty": 1.3, "presence_penalty": 0.5, "min_tokens": 5},
    {
        "temperature": 1,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}},
    },
)


class Case(NamedTuple):
    prompt: Prompt
    fields: Json
    reference: Answer
    features: frozenset[str]  # any of "adapter", "image" and "crossing"


def _chat(length: int, picture: int) -> list[Json]:
    """Return a chat of about `length` tokens. All pictures have one size, so only their pixels differ."""
    size = (5 * IMAGE_TOKEN_PIXELS, 4 * IMAGE_TOKEN_PIXELS)
    pixels = random.Random(picture).randbytes(3 * size[0] * size[1])
    Image.frombytes("RGB", size, pixels).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [
        {"type": "text", "text": "Look at this."},
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "Why" + " so" * max(0, length - 38)},
    ]
    return [{"role": "user", "content": parts}]


def draw_case(fleet: Fleet, rng: random.Random, number: int) -> Case:
    """Draw a prompt that decode prefills itself, that crosses the LongRoPE boundary, or that starts past it.

    Any twelve consecutive numbers give each of those with and without an image, and with and without an
    adapter.
    """
    length = rng.randrange(*[(1, 64), (BOUNDARY - 24, BOUNDARY), (BOUNDARY + 1, 300)][number % 3])
    has_image, has_adapter = number % 2 == 1, number % 4 >= 2
    prompt = _chat(length, rng.randrange(4)) if has_image else random_prompt(300, rng.randrange(4))[:length]
    fields = {"max_tokens": rng.randrange(15, 50), "seed": rng.randrange(2**32), **rng.choice(_STYLES)}
    if has_adapter:
        fields["model"] = rng.choice(ADAPTERS)
    response = respond(fleet, prompt, **fields)
    crosses = response["usage"]["prompt_tokens"] <= BOUNDARY < response["usage"]["total_tokens"] - 1
    features = {"adapter": has_adapter, "image": has_image, "crossing": crosses}
    return Case(prompt, fields, answer_of(response), frozenset(name for name in features if features[name]))


def embed(fleet: Fleet, texts: list[list[int]], tenant: str | None = None, priority: int = 0) -> list[str]:
    """Return each text's vector, as the base64 of its bytes."""
    request = {"input": texts, "encoding_format": "base64", "priority": priority}
    response = fleet.http.post("/v1/embeddings", json=request, headers=headers_of(tenant))
    assert response.status_code == 200, response.text
    return [each["embedding"] for each in response.json()["data"]]


def check_that_features_matter(fleet: Fleet) -> None:
    """Fail if an adapter, an image or a tenant is ignored, which equal answers would not show."""
    answers = [ask(fleet, _chat(60, picture)) for picture in range(2)]
    answers += [ask(fleet, _chat(60, 0), model=name) for name in ADAPTERS]
    assert len({tuple(each.logprobs) for each in answers}) == len(answers), "an image or adapter is ignored"
    first, second, *_ = TENANTS
    hits = [
        cached_tokens(respond(fleet, _chat(60, 0), tenant=tenant, cache_salt="tenants"))
        for tenant in (first, first, first, second)  # by the third, each decode worker may have had one
    ]
    assert hits[0] == hits[3] == 0 < hits[2], (
        f"each tenant should have its own cache, but the hits are {hits}"
    )
