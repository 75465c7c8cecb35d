"""What coding agents send and wait for. tests/agents has their whole runs, against real workers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import get_args, get_type_hints

import pydantic
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import ResponseInputItemParam, ResponseStreamEvent

from baton.cli import parse
from baton.flags import read
from baton_gateway.api import event_stream, pipeline
from baton_gateway.api.prompts import fit_output
from baton_gateway.errors import ApiError
from baton_gateway.fleet.dispatcher import Capacity
from baton_gateway.settings import GatewaySettings
from baton_wire.messages import Accepted, Generate
from baton_wire.tokens import Tokens
from tests.services.gateway.scripted import CONTEXT_LIMIT, ScriptedWorker, events_of, gateway_for, tokens_for
from tests.services.gateway.test_foreign_fields import ROUTES, ask, refused_field
from tests.services.gateway.test_replies import FUNCTION, HI, TOOLS

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
PNG = "iVBORw0KGgo="
NOTE = "An image was left out here"
PATCH = {"type": "custom", "custom": {"name": "patch", "description": "Edits."}}


def asked_for(gateway, path, **fields):
    gateway.will_say("Hello")
    response = ask(gateway, path, **fields)
    assert response.status_code == 200, response.text
    return gateway.worker.expect(Generate)


@pytest.fixture
def prompt_of(thinking_parrot, thinker):
    """The template prints each message as JSON."""
    return lambda path, **fields: thinker.tokenizer.decode(asked_for(thinking_parrot, path, **fields).tokens)


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("max_tokens", [32_000, -1])
def test_a_reply_may_run_to_the_end_of_the_context(parrot, path, max_tokens):
    asked = asked_for(parrot, path, max_tokens=max_tokens)
    assert asked.prompt_length + asked.max_tokens == CONTEXT_LIMIT


@pytest.mark.parametrize(
    ("bound", "flags"),
    [("model", []), ("max_model_len", ["--max-model-len"]), ("kv_cache_memory", ["--kv-cache-memory"])],
)
def test_an_overflow_is_worded_as_agents_parse_it_and_names_the_flag_that_helps(bound, flags):
    with pytest.raises(ApiError) as raised:
        fit_output(5, 20_000, Capacity(14_560, 100, bound), "messages")
    assert re.search(r"prompt is too long\D*(\d+) tokens > (\d+)", str(raised.value)).groups() == (
        "20000",
        "14559",
    )
    assert re.findall(r"--[a-z-]+", str(raised.value)) == flags


def test_a_streamed_response_reports_an_overflow_as_its_failure(parrot):
    too_long = {"input": "word " * CONTEXT_LIMIT}
    created, failed = events_of(ask(parrot, RESPONSES, stream=True, **too_long).raise_for_status())
    assert (created["type"], failed["type"]) == ("response.created", "response.failed")
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
    assert refused_field(ask(parrot, RESPONSES, **too_long)) == "input"
    assert refused_field(ask(parrot, RESPONSES, stream=True, temperature=9)) == "temperature"


@pytest.mark.parametrize(
    ("path", "opening", "keep_alive"),
    [(RESPONSES, "response.created", "response.in_progress"), (MESSAGES, "message_start", "ping")],
)
def test_a_long_prefill_gets_the_opening_events_and_then_more(parrot, monkeypatch, path, opening, keep_alive):
    monkeypatch.setattr(pipeline, "_OPENING_SECONDS", 0.01)
    monkeypatch.setattr(event_stream, "KEEP_ALIVE_SECONDS", 0.01)
    first, last = parrot.will_say("Hello")
    parrot.worker.says = None
    request = parrot.http.build_request("POST", path, json=ROUTES[path] | {"stream": True})
    with ThreadPoolExecutor() as pool:
        opened = pool.submit(parrot.http.send, request, stream=True)
        asked = parrot.worker.expect(Generate)
        parrot.worker.send(Accepted(asked.attempt))
    events = (json.loads(line[6:]) for line in opened.result().iter_lines() if line.startswith("data: "))
    seen = [next(events) for _ in range(4)]
    assert [event["type"] for event in seen] == [opening, *[keep_alive] * 3]
    hello, end = tokens_for(asked, [first, last], "stop")
    parrot.worker.send(Tokens([hello]))
    while "Hello" not in json.dumps(seen[-2]) or seen[-1]["type"] != keep_alive:
        seen.append(next(events))
    parrot.worker.send(Tokens([end]))
    seen += events
    if path == RESPONSES:
        schema = pydantic.TypeAdapter(ResponseStreamEvent)
        numbers = [schema.validate_python(each).sequence_number for each in seen]
        assert numbers == list(range(len(seen)))
        *_, in_the_middle = (each["response"] for each in seen if each["type"] == keep_alive)
        assert in_the_middle["output"][0]["content"][0]["text"] == "Hello"
    else:
        assert seen[-2]["system_fingerprint"] == seen[0]["message"]["system_fingerprint"]


def test_every_served_name_is_answered_and_listed_for_both_kinds_of_client(model):
    settings = read(GatewaySettings, parse(["serve", "m", "--served-model-name", "big", "small,er"])[0])
    worker = ScriptedWorker()
    worker.says = [100, 2]
    with gateway_for(replace(model, names=settings.served_model_name), [worker]) as gateway:
        assert gateway.chat(model="small,er").json()["model"] == "big"
        assert "'big', 'small,er'" in gateway.chat(model="m").json()["error"]["message"]
        assert [card.id for card in gateway.openai.models.list()] == ["big", "small,er"]
        card = gateway.http.get("/v1/models/small,er").json()
    assert (card["type"], card["display_name"], card["max_input_tokens"]) == ("model", "small,er", 8191)
    assert (
        pydantic.TypeAdapter(pydantic.AwareDatetime).validate_python(card["created_at"]).timestamp()
        == card["created"]
    )


@pytest.mark.parametrize(
    ("kind", "value"),
    [("choice", ["a", "b"]), ("regex", "a+"), ("json", FUNCTION["parameters"]), ("grammar", 'start: "a"')],
)
def test_guided_fields_make_the_grammar_of_structured_outputs(parrot, kind, value):
    earlier = asked_for(parrot, CHAT, **{f"guided_{kind}": value}).sampling.grammar
    assert earlier and earlier == asked_for(parrot, CHAT, structured_outputs={kind: value}).sampling.grammar


def test_claude_codes_billing_line_is_left_out(prompt_of):
    header, text = "x-anthropic-billing-header: cc_version=2.1.97.abc; cch=d1547;", "Help.\nBe kind."
    blocks = [{"type": "text", "text": each} for each in (header, text)]
    plain = prompt_of(MESSAGES, system=text)
    assert prompt_of(MESSAGES, system=blocks) == prompt_of(MESSAGES, system=f"{header}\n{text}") == plain
    assert prompt_of(MESSAGES, system=blocks[:1]) == prompt_of(MESSAGES)
    assert header in prompt_of(MESSAGES, system=blocks[::-1])


def with_image(path):
    """The name of the route's list of messages, an image part, and a call whose result holds the image."""
    if path == MESSAGES:
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]}
        result = {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": [image]}],
        }
    elif path == RESPONSES:
        image = {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}"}
        call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "c", "output": [image]}
    else:
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
        call = {
            "role": "assistant",
            "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}],
        }
        result = {"role": "tool", "tool_call_id": "c", "content": [image]}
    return "input" if path == RESPONSES else "messages", {"role": "user", "content": [image]}, [call, result]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_an_image_is_refused_only_in_the_users_newest_message(thinking_parrot, prompt_of, path):
    field, picture, tool_turn = with_image(path)
    for messages, count in (([*HI, *tool_turn], 1), ([*HI, *tool_turn, picture], 2), ([picture, *HI], 1)):
        prompt = prompt_of(path, **{field: messages})
        assert prompt.count(NOTE) == count and PNG not in prompt
    for messages in ([*HI, picture], [*HI, picture, {"role": "assistant", "content": "It shows"}]):
        assert refused_field(ask(thinking_parrot, path, **{field: messages})) == f"{field}[1].content[0]"


def test_anthropics_other_blocks_reach_the_model_as_text(prompt_of):
    def text(words):
        return [{"type": "text", "text": words}]

    found = {"type": "web_search_result", "title": "w6", "url": "u", "encrypted_content": "SECRET"}
    pdf = {
        "type": "document",
        "source": {"type": "base64", "media_type": "application/pdf", "data": "SECRET"},
    }
    results = [
        {"type": "tool_reference", "tool_name": "w9"},
        {"type": "search_result", "title": "w10", "source": "w11", "content": text("w12")},
        {"type": "browser_state", "tabs": [{"title": "w13"}]},
        pdf,
    ]
    user = [
        {"type": "document", "title": "w1", "context": "w2", "source": {"type": "text", "data": "w3"}},
        {"type": "document", "source": {"type": "content", "content": text("w4")}},
    ]
    assistant = [
        {"type": "redacted_thinking", "data": "SECRET"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "w5"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]},
        *text("w7"),
        {"type": "tool_use", "id": "c", "name": "w8", "input": {}},
    ]
    messages = [
        {"role": "user", "content": user},
        {"role": "system", "content": "SECRET", "clear_at": "next_user_message"},
        {"role": "assistant", "content": assistant},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": results}]},
        {
            "role": "system",
            "content": [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "w14"}}],
        },
    ]
    prompt = prompt_of(MESSAGES, messages=messages, thinking={"type": "adaptive", "display": "updates"})
    assert re.findall(r"w(\d+)", prompt) == [str(number) for number in range(1, 15)]
    assert re.findall(r'"role": "(\w+)"', prompt) == [
        "user",
        "assistant",
        "tool",
        "assistant",
        "tool",
        "system",
    ]
    assert "SECRET" not in prompt and "A document was left out" in prompt


def test_every_kind_of_input_item_is_shown_to_the_model_or_refused_for_its_own_reason(
    thinking_parrot, thinker
):
    kinds = {
        kind
        for item in get_args(ResponseInputItemParam)
        for kind in re.findall(r"'(\w+)'", str(get_type_hints(item)["type"]))
    }
    fields = {"role": "user", "name": "f", "call_id": "c"} | dict.fromkeys(
        ("content", "output", "current_time", "input", "code"), "MARK"
    )
    fields |= {"tools": [{"type": "function", "name": "MARK"}]}
    refused = set()
    for kind in kinds:
        thinking_parrot.will_say("Hello")
        item = fields | {"type": kind} | ({"arguments": '{"a": "MARK"}'} if kind == "function_call" else {})
        response = ask(thinking_parrot, RESPONSES, input=[*HI, item])
        if response.status_code == 200:
            assert "MARK" in thinker.tokenizer.decode(thinking_parrot.worker.expect(Generate).tokens), kind
        else:
            assert refused_field(response) == "input[1].type" and "does not know" not in response.text, kind
            refused.add(kind)
    assert len(kinds - refused) > 20 and "item_reference" in refused


def test_a_past_web_search_is_a_call_with_its_result(prompt_of):
    search = {"type": "web_search_call", "id": "ws", "status": "completed", "action": {"query": "cats"}}
    shot = {"type": "computer_screenshot", "image_url": PNG}
    prompt = prompt_of(RESPONSES, input=[*HI, search, {"type": "computer_call_output", "output": shot}])
    _, call, result, screenshot = map(json.loads, prompt.splitlines())
    assert call["tool_calls"][0]["function"] == {
        "name": "web_search",
        "arguments": {"action": {"query": "cats"}},
    }
    assert (result["tool_call_id"], result["content"]) == ("ws", '{"status":"completed"}')
    assert NOTE in screenshot["content"] and PNG not in prompt


def test_verbosity_is_a_line_of_the_system_message(prompt_of):
    brief = prompt_of(RESPONSES, text={"verbosity": "low"})
    assert brief == prompt_of(CHAT, verbosity="low") and "Keep your answers brief." in brief
    assert prompt_of(CHAT, verbosity="medium") == prompt_of(CHAT)


def test_a_custom_tool_of_chat_is_called_with_text_and_its_call_can_be_sent_back(thinking_parrot, prompt_of):
    calls = [{"name": "patch", "arguments": {"input": 'a\n"b"'}}, {"name": "f", "arguments": {"n": 1}}]
    thinking_parrot.will_say(
        "".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls + calls[:1])
    )
    asked = {"tools": [PATCH, *TOOLS], "seed": 1}
    (choice,) = ChatCompletion.model_validate(thinking_parrot.chat(**asked).json()).choices
    patch, function, again = choice.message.tool_calls
    assert (patch.custom.input, function.function.arguments, again.custom) == (
        'a\n"b"',
        '{"n": 1}',
        patch.custom,
    )
    chunks = events_of(thinking_parrot.chat(stream=True, **asked))
    streamed = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert [streamed[0], streamed[-1]] == [patch.to_dict() | {"index": 0}, again.to_dict() | {"index": 2}]
    prompt = prompt_of(CHAT, messages=[*HI, choice.message.to_dict()], **asked)
    assert prompt.count(json.dumps(calls[0])) == 2


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_limit_the_grammar_and_leave_the_prompt_alone(thinking_parrot, mode):
    def of_chat(*allowed):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}
        return {"tools": [PATCH, *TOOLS], "tool_choice": choice}

    asked = asked_for(thinking_parrot, CHAT, **of_chat(PATCH))
    assert asked.tokens == asked_for(thinking_parrot, CHAT, tools=[PATCH, *TOOLS]).tokens
    alone = asked_for(thinking_parrot, CHAT, **of_chat(PATCH) | {"tools": [PATCH]})
    assert "patch" in asked.sampling.grammar and asked.sampling.grammar == alone.sampling.grammar
    tools = [{"type": "custom", **PATCH["custom"]}, {"type": "function", **FUNCTION}]
    choice = {"type": "allowed_tools", "mode": mode, "tools": [tools[0], {"type": "web_search"}]}
    same = asked_for(thinking_parrot, RESPONSES, tools=tools, tool_choice=choice)
    assert (same.tokens, same.sampling.grammar) == (asked.tokens, asked.sampling.grammar)
    unknown = {"type": "function", "function": {"name": "g"}}
    assert refused_field(thinking_parrot.chat(**of_chat(unknown))) == "tool_choice"
    assert thinking_parrot.chat(**of_chat()).status_code == (200 if mode == "auto" else 400)
