"""`/v1/messages`, for tokens that a test dictates. tests/clients has the same with Anthropic's package."""

import pytest

from baton_wire.messages import Generate
from tests.services.gateway.scripted import CONTEXT_LIMIT, ScriptedWorker, events_of, gateway_for
from tests.services.gateway.test_replies import FUNCTION, HI, THOUGHT_AND_CALLS, TOOLS

OWN_TOOLS = [{"name": "f", "input_schema": FUNCTION["parameters"]}]


def ask(gateway, path="", **fields):
    return gateway.http.post(f"/v1/messages{path}", json={"messages": HI, "max_tokens": 99} | fields)


def without_ids(blocks):
    return [
        {key: value for key, value in block.items() if key not in ("id", "signature")} for block in blocks
    ]


def test_thinking_text_and_calls_are_blocks_and_stream_in_order(thinking_parrot):
    ids = thinking_parrot.will_say(THOUGHT_AND_CALLS)
    message = ask(thinking_parrot, tools=OWN_TOOLS).json()
    assert without_ids(message["content"]) == [
        {"type": "thinking", "thinking": "Hm."},
        {"type": "text", "text": "One moment."},
        {"type": "tool_use", "name": "f", "input": {"n": 1}},
        {"type": "tool_use", "name": "f", "input": {}},
    ]
    assert (message["stop_reason"], message["usage"]["output_tokens"]) == ("tool_use", len(ids))

    start, *middle, ending, stop = events_of(ask(thinking_parrot, tools=OWN_TOOLS, stream=True))
    assert (start["type"], start["message"]["content"], stop["type"]) == ("message_start", [], "message_stop")
    assert (ending["delta"]["stop_reason"], ending["usage"]) == ("tool_use", message["usage"])
    assert [event["index"] for event in middle] == sorted(event["index"] for event in middle)
    written = [(0, "thinking", "Hm."), (1, "text", "One moment."), (2, "partial_json", '{"n": 1}')]
    for index, key, text in written:
        first, *deltas, last = [event for event in middle if event["index"] == index]
        assert (first["type"], last["type"]) == ("content_block_start", "content_block_stop")
        assert "".join(event["delta"].get(key, "") for event in deltas) == text


def test_blocks_make_the_prompt_that_chat_makes_and_count_tokens_counts(thinking_parrot):
    thinking_parrot.will_say(THOUGHT_AND_CALLS)
    blocks = ask(thinking_parrot, tools=OWN_TOOLS).json()["content"][:3]
    call_id = blocks[2]["id"]
    result = {"type": "tool_result", "tool_use_id": call_id, "content": [{"type": "text", "text": "7"}]}
    asked = {
        "system": [{"type": "text", "text": "Help.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            *HI,
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [result, {"type": "text", "text": "And?"}]},
        ],
        "tools": OWN_TOOLS,
        "thinking": {"type": "disabled"},
    }
    thinking_parrot.will_say("Seven")
    ask(thinking_parrot, **asked)
    calls = [{"id": call_id, "function": {"name": "f", "arguments": '{"n": 1}'}}]
    messages = [
        {"role": "system", "content": "Help."},
        *HI,
        {"role": "assistant", "content": "One moment.", "reasoning": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "7", "tool_call_id": call_id},
        {"role": "user", "content": "And?"},
    ]
    thinking_parrot.chat(messages=messages, tools=TOOLS, chat_template_kwargs={"enable_thinking": False})
    prompt = thinking_parrot.worker.expect(Generate).tokens
    assert prompt == thinking_parrot.worker.expect(Generate).tokens
    assert ask(thinking_parrot, "/count_tokens", **asked).json() == {"input_tokens": len(prompt)}


@pytest.mark.parametrize(
    ("fields", "text", "ending"),
    [
        ({}, "one two three", ("end_turn", None)),
        ({"max_tokens": 2}, "one two", ("max_tokens", None)),
        ({"max_tokens": 2 * CONTEXT_LIMIT}, "one two three", ("end_turn", None)),
        ({"stop_sequences": ["four", " tw"]}, "one", ("stop_sequence", " tw")),
    ],
)
def test_a_message_says_why_it_ended(parrot, fields, text, ending):
    parrot.will_say("one two three")
    message = ask(parrot, **fields).json()
    assert (message["content"][0]["text"], (message["stop_reason"], message["stop_sequence"])) == (
        text,
        ending,
    )


def test_a_last_message_of_the_assistant_is_continued(parrot, model):
    parrot.will_say(" two")
    message = ask(parrot, messages=[*HI, {"role": "assistant", "content": "one"}]).json()
    assert model.tokenizer.decode(parrot.worker.expect(Generate).tokens).endswith("assistant\none")
    assert message["content"] == [{"type": "text", "text": " two"}]


def test_errors_and_the_key_take_anthropics_form(model):
    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    with gateway_for(model, [ScriptedWorker()], api_key="sesame") as gateway:
        del gateway.http.headers["Authorization"]
        assert ask(gateway).json()["error"]["type"] == "authentication_error"
        gateway.http.headers["x-api-key"] = "sesame"
        refused = ask(gateway, messages=image).json()
    assert (refused["type"], refused["error"]["type"]) == ("error", "invalid_request_error")
    assert "messages[0].content[0] is of type 'image'" in refused["error"]["message"]
