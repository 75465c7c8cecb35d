"""Real models call tools and reason, through the openai package."""

import json

import pytest

pytestmark = pytest.mark.timeout(1800)

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}
TODAY = {"chat_template_kwargs": {"now": "2025-07-26"}}  # both templates print the date


def reply(server, stream, **asked):
    chat = server.client.chat.completions
    asked |= {"model": server.model, "temperature": 0, "extra_body": TODAY}
    if not stream:
        return chat.create(**asked).choices[0]
    with chat.stream(**asked) as events:
        return events.get_final_completion().choices[0]


def test_a_tool_loop_finishes_and_streams_the_same(real_server):
    asked = {
        "tools": [{"type": "function", "function": WEATHER}],
        "reasoning_effort": "none",
        "max_tokens": 80,
    }
    said = []
    for stream in (False, True):
        messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
        choice = reply(real_server, stream, messages=messages, **asked)
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
        assert json.loads(call.function.arguments) == {"city": "Oslo"}

        result = {"role": "tool", "tool_call_id": call.id, "content": '{"sky": "snow", "celsius": -17}'}
        choice = reply(real_server, stream, messages=[*messages, choice.message, result], **asked)
        assert (choice.finish_reason, "17" in choice.message.content) == ("stop", True)
        said.append((call.function.arguments, choice.message.content))
    assert said[0] == said[1]


def test_reasoning_arrives_apart_from_the_content(name, request):
    if name != "smollm3":
        pytest.skip("not applicable: this model does not reason")
    messages = [
        {"role": "system", "content": "Think in one sentence, then give only the number."},
        {"role": "user", "content": "What is 2 + 3?"},
    ]
    message = reply(request.getfixturevalue("real_server"), True, messages=messages, max_tokens=400).message
    assert message.reasoning.strip() and message.reasoning_content == message.reasoning
    assert "5" in message.content and "think>" not in message.reasoning + message.content
