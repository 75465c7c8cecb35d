"""Checks of an agent's requests that hold for every API: what was computed, and the bits."""

import json
from typing import NamedTuple

from baton_gateway.api.anthropic.request import MessagesBody, prepare_message
from baton_gateway.api.body import BodyReader
from baton_gateway.api.openai.chat import ChatBody, prepare_chat
from baton_gateway.api.openai.responses import ResponsesBody, prepare_response
from baton_gateway.api.sampling import RequestContext
from baton_gateway.fleet.dispatcher import Capacity
from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from benchmarks.testbed.fleet import wait_until
from tests.agents.scripted_model import CONTEXT

BLOCK = 16
_ROUTES = {
    "/v1/chat/completions": (ChatBody, prepare_chat),
    "/v1/responses": (ResponsesBody, prepare_response),
    "/v1/messages": (MessagesBody, prepare_message),
}


class Turn(NamedTuple):
    request: dict
    num_prompt_tokens: int
    num_cached_tokens: int


def prompts_of(turns, path, checkpoint):
    """The token ids that the gateway makes of each request."""
    model, (kind, prepare) = load_model(checkpoint, "m", GatewaySettings()), _ROUTES[path]
    context = RequestContext("", "", model, Capacity(CONTEXT, model.tokenizer.size, "model"), None)
    bodies = (BodyReader().read(json.dumps(turn.request).encode(), None, kind) for turn in turns)
    prompts = [prepare(body, context).generation.prompts[0] for body in bodies]
    assert list(map(len, prompts)) == [turn.num_prompt_tokens for turn in turns]
    return prompts


def num_shared(first, second):
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def assert_only_new_tokens_were_computed(turns, prompts):
    """Every whole block that a prompt shares with an earlier one came from the cache."""
    for index, (turn, prompt) in enumerate(zip(turns, prompts, strict=True)):
        shared = max((num_shared(earlier, prompt[:-1]) for earlier in prompts[:index]), default=0)
        assert turn.num_cached_tokens >= shared // BLOCK * BLOCK, index


def num_computed_tokens(server):
    """What both workers together have computed, once their heartbeats say that they are idle."""
    readings = []

    def is_settled():
        readings.append(
            [(each["steps"], each["counters"]) for each in server.http.get("/status").json()["workers"]]
        )
        return readings[-20:] == [readings[-1]] * 20

    wait_until(is_settled, server.output)
    return sum(counters.get("computed_tokens", 0) for _, counters in readings[-1])


def bits_of(server, prompts):
    """The tokens and log-probabilities that follow each prompt, with how much of it was cached."""
    asked = ({"prompt": prompt, "logprobs": 5, "return_token_ids": True} for prompt in prompts)
    replies = [server.http.post("/v1/completions", json=body).raise_for_status().json() for body in asked]
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    return [reply["choices"] for reply in replies], cached
