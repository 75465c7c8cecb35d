"""Seeds, call ids and dates: all that a client needs to repeat an answer."""

from dataclasses import replace
from datetime import datetime

import pytest

from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from baton_gateway.text import template
from baton_gateway.text.template import ChatTemplate
from baton_wire.messages import Generate
from tests.services.gateway.scripted import ScriptedWorker, events_of, gateway_for
from tests.services.gateway.test_replies import FUNCTION, HI, THOUGHT_AND_CALLS, TOOLS

DATED = "{% set form = '%d %b %Y' %}{{ strftime_now(form) }}: {{ messages[0].content }}"
CHATS = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 99},
}
OFFERS = {
    "/v1/chat/completions": {"tools": TOOLS, "n": 2},
    "/v1/responses": {"tools": [{"type": "function", **FUNCTION}]},
    "/v1/messages": {"tools": [{"name": "f", "input_schema": FUNCTION["parameters"]}]},
}


def set_clock(monkeypatch, now):
    class Clock(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.fromisoformat(now)

    monkeypatch.setattr(template, "datetime", Clock)


def call_ids(value):
    if isinstance(value, dict | list):
        return set().union(*map(call_ids, value.values() if isinstance(value, dict) else value))
    return {value} if str(value).startswith(("call_", "toolu_")) else set()


def test_a_seed_of_minus_one_is_no_seed(parrot):
    parrot.will_say("Hello")
    reported = [parrot.complete(seed=seed).json()["seed"] for seed in (-1, -1, 2**32 - 1)]
    assert reported == [parrot.worker.expect(Generate).sampling.seed for _ in reported]
    assert reported[0] != reported[1] and reported[2] == 2**32 - 1


@pytest.mark.parametrize("path", CHATS)
def test_call_ids_follow_from_the_request_streamed_or_not(thinking_parrot, path):
    def ask(**fields):
        return thinking_parrot.http.post(path, json=CHATS[path] | OFFERS[path] | fields)

    thinking_parrot.will_say(THOUGHT_AND_CALLS)
    greedy = call_ids(ask(temperature=0).json())
    assert len(greedy) == 2 * OFFERS[path].get("n", 1)
    assert call_ids(events_of(ask(temperature=0, stream=True))) == greedy
    first, other = ask().json(), ask().json()
    assert call_ids(ask(seed=first["seed"]).json()) == call_ids(first)
    assert not call_ids(first) & call_ids(other)


def test_call_ids_stay_unique_where_a_template_prints_no_ids_and_old_turns_are_dropped(parrot):
    parrot.will_say('<tool_call>[{"name": "f", "arguments": {}}]</tool_call>')
    seen, messages = set(), HI
    for _ in range(4):
        message = parrot.chat(messages=messages, tools=TOOLS, temperature=0).json()["choices"][0]["message"]
        seen.add(call_id := message["tool_calls"][0]["id"])
        messages = [*HI, message, {"role": "tool", "tool_call_id": call_id, "content": "Again"}]
    assert len(seen) == 4


@pytest.mark.parametrize("path", CHATS)
def test_the_fingerprint_brings_back_the_date_of_its_answer(bytes_folder, monkeypatch, path):
    model, worker = load_model(bytes_folder, "m", GatewaySettings(chat_template=DATED)), ScriptedWorker()
    worker.says = [70]
    plain = model.system_fingerprint(worker.fingerprint.digest)
    pinned = replace(model, settings=replace(model.settings, require_fingerprint=f"{plain}-19990101"))

    def ask(**fields):
        reply = gateway.http.post(path, json=CHATS[path] | fields).raise_for_status().json()
        return model.tokenizer.decode(worker.expect(Generate).tokens), reply["system_fingerprint"]

    with gateway_for(pinned, [worker]) as gateway:
        set_clock(monkeypatch, "2030-01-02T23:59")
        first = ask()
        assert first == ("02 Jan 2030: Hi", f"{plain}-20300102")
        set_clock(monkeypatch, "2030-01-03T00:01")
        assert ask(system_fingerprint=first[1]) == first
        assert ask() == ask(system_fingerprint=plain) == ("03 Jan 2030: Hi", f"{plain}-20300103")
        assert ask(chat_template_kwargs={"now": "2000-05-06"}) == ("06 May 2000: Hi", plain)
        assert gateway.complete(system_fingerprint=first[1]).json()["system_fingerprint"] == plain
        refused = gateway.http.post(path, json=CHATS[path] | {"system_fingerprint": f"{plain}-20301399"})
        assert refused.json()["error"]["param"] == "system_fingerprint"


def test_a_template_that_prints_the_time_gets_the_time(monkeypatch):
    set_clock(monkeypatch, "2030-01-02T13:14:15")
    timed = ChatTemplate({"default": "\n  {%set a = 1%}{{ strftime_now('%A %-d, %H:%M') }}"}, {})
    assert timed.render(HI, None, {"now": timed.now()}) == "\nWednesday 2, 13:14"
