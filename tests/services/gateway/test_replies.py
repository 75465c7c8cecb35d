"""What clients get for tokens that a test dictates."""

import json
import struct
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from baton_wire.messages import Generate
from baton_wire.tokens import Token, Tokens
from tests.services.gateway.scripted import CONTEXT_LIMIT, ScriptedWorker, events_of, gateway_for, tokens_for

HI = [{"role": "user", "content": "Hi"}]
FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
THOUGHT_AND_CALLS = (
    '<think>\nHm.\n</think>\n\nOne moment.\n<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>\n'
    '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
)


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        (None, "Naïve 😀 日本語 ends. More"),
        ("本", "Naïve 😀 日"),
        (["ds. M", "😀 日本x"], "Naïve 😀 日本語 en"),
        ("N", ""),
    ],
)
def test_the_stream_joined_equals_the_unstreamed_reply(parrot, stop, text):
    parrot.will_say("Naïve 😀 日本語 ends. More")
    asked = {"stop": stop, "return_token_ids": True}
    whole = parrot.chat(**asked).json()
    chunks = events_of(parrot.chat(stream=True, **asked))
    ChatCompletion.model_validate(whole)
    choices = [ChatCompletionChunk.model_validate(chunk).choices[0] for chunk in chunks]
    assert "".join(choice.delta.content or "" for choice in choices) == text
    assert whole["choices"][0]["message"]["content"] == text
    assert [token for choice in choices for token in choice.token_ids] == whole["choices"][0]["token_ids"]
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["stop"]


def test_ids_and_usage_end_at_the_token_that_completes_a_stop_string(parrot):
    ids = parrot.will_say("one two three four five")
    reply = parrot.complete(stop="o thr").json()
    assert (reply["choices"][0]["text"], reply["choices"][0]["token_ids"]) == ("one tw", ids[:3])
    assert reply["usage"]["completion_tokens"] == 3


def test_a_stop_string_waits_for_min_tokens(parrot):
    parrot.will_say("a. b. c.")
    assert parrot.complete(stop=".", min_tokens=3).json()["choices"][0]["text"] == "a. b"


def test_a_stop_token_counts_but_gives_no_text(parrot):
    ids = parrot.will_say("one two")
    reply = parrot.complete(stop_token_ids=[ids[1]], max_tokens=2).json()
    choice = reply["choices"][0]
    assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("one", ids[:2], "stop")


def test_the_token_that_completes_a_grammar_keeps_its_text(model):
    worker = ScriptedWorker()
    with gateway_for(model, [worker]) as gateway, ThreadPoolExecutor() as pool:
        reply = pool.submit(gateway.complete, response_format={"type": "json_object"})
        ids = model.tokenizer.encode('{"n": 1}', add_special_tokens=False)
        worker.send(Tokens(tokens_for(worker.expect(Generate), ids, "stop")))
        assert reply.result().json()["choices"][0]["text"] == '{"n": 1}'


def test_usage_is_streamed_only_when_asked(parrot):
    ids = parrot.will_say("one two")
    assert not any(
        chunk.get("usage") or not chunk["choices"] for chunk in events_of(parrot.chat(stream=True))
    )
    response = parrot.chat(stream=True, stream_options={"include_usage": True})
    *body, last = events_of(response)
    assert all(chunk["usage"] is None for chunk in body)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], len(ids))
    assert response.text.endswith("data: [DONE]\n\n")
    running = events_of(
        parrot.chat(stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True})
    )
    assert [chunk["usage"]["completion_tokens"] for chunk in running] == [0, 1, 2, 3, 3]


def test_log_probabilities_keep_their_bits_and_bytes(model):
    emoji = model.tokenizer.encode("😀", add_special_tokens=False)
    finishes = [None] * (len(emoji) - 1) + ["length"]
    values = [struct.unpack("f", struct.pack("I", bits))[0] for bits in (0xBE99999A, 0x80000001, 0xC2C80001)]
    worker = ScriptedWorker()
    with gateway_for(model, [worker]) as gateway, ThreadPoolExecutor() as pool:
        reply = pool.submit(gateway.chat, logprobs=True, top_logprobs=1)
        generate = worker.expect(Generate)
        worker.send(
            Tokens(
                [
                    Token(
                        generate.attempt,
                        len(generate.tokens) + place,
                        token,
                        value,
                        ((token, value),),
                        finish,
                    )
                    for place, (token, value, finish) in enumerate(zip(emoji, values, finishes, strict=True))
                ]
            )
        )
        entries = reply.result().json()["choices"][0]["logprobs"]["content"]
    assert [entry["logprob"] for entry in entries] == values
    assert [entry["top_logprobs"][0]["logprob"] for entry in entries] == values
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "😀"


def test_defaults_come_from_the_generation_config_but_never_a_length(thinking_parrot):
    thinking_parrot.will_say("Hello")
    for asked in ({}, {"temperature": 1, "top_k": -1, "ignore_eos": True, "stop_token_ids": [9]}):
        thinking_parrot.chat(**asked)
    plain, own = thinking_parrot.worker.expect(Generate), thinking_parrot.worker.expect(Generate)
    sampling = plain.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.stop_tokens) == (
        0.6,
        20,
        0.95,
        (0, 2),
    )
    assert plain.max_tokens == CONTEXT_LIMIT - plain.prompt_length
    assert (own.sampling.temperature, own.sampling.top_k, own.sampling.stop_tokens) == (1, 0, (9,))
    assert own.sampling.seed != sampling.seed


def test_reasoning_and_calls_are_the_same_streamed_or_not(thinking_parrot):
    thinking_parrot.will_say(THOUGHT_AND_CALLS)
    chat = thinking_parrot.openai.chat.completions
    with chat.stream(model="m", messages=HI, tools=TOOLS) as stream:
        streamed = stream.get_final_completion()
    for reply in (chat.create(model="m", messages=HI, tools=TOOLS), streamed):
        message = reply.choices[0].message
        assert (message.reasoning, message.reasoning_content, message.content) == (
            "Hm.",
            "Hm.",
            "One moment.",
        )
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == [{"n": 1}, {}]
        assert len({call.id for call in message.tool_calls}) == 2
        assert reply.choices[0].finish_reason == "tool_calls"


def test_the_servers_own_reply_can_be_sent_back(thinking_parrot, thinker):
    thinking_parrot.will_say(THOUGHT_AND_CALLS)
    message = (
        thinking_parrot.openai.chat.completions.create(model="m", messages=HI, tools=TOOLS).choices[0].message
    )
    result = {
        "role": "tool",
        "tool_call_id": message.tool_calls[0].id,
        "content": [{"type": "text", "text": "7"}],
    }
    thinking_parrot.will_say("Seven")
    assert thinking_parrot.chat(messages=[*HI, message.model_dump(), result], tools=TOOLS).status_code == 200
    *_, answer, last = thinker.tokenizer.decode(thinking_parrot.worker.expect(Generate).tokens).splitlines()
    assert json.loads(answer)["tool_calls"][0]["function"] == {"name": "f", "arguments": {"n": 1}}
    assert (json.loads(answer)["reasoning_content"], json.loads(last)["content"]) == ("Hm.", "7")


@pytest.mark.parametrize(
    ("thinks", "before"), [(True, "<think>\nHm.\n</think>\n\n"), (True, ""), (False, "")]
)
def test_constrained_json_lands_in_content(thinking_parrot, thinks, before):
    thinking_parrot.will_say(before + '{"n": 1}')
    reply = thinking_parrot.chat(
        response_format={"type": "json_object"}, chat_template_kwargs={"enable_thinking": thinks}
    )
    message = reply.json()["choices"][0]["message"]
    assert (message["content"], message.get("reasoning")) == ('{"n": 1}', "Hm." if before else None)
    assert ("</think>" in thinking_parrot.worker.expect(Generate).sampling.grammar) == thinks


def test_responses_stream_valid_events_that_build_the_unstreamed_response(thinking_parrot):
    ids = thinking_parrot.will_say(THOUGHT_AND_CALLS)
    asked = {"model": "m", "input": "Hi", "tools": [{"type": "function", **FUNCTION}]}
    events = events_of(thinking_parrot.http.post("/v1/responses", json=asked | {"stream": True}))
    schema = pydantic.TypeAdapter(ResponseStreamEvent)
    assert [schema.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    assert (
        "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta")
        == "One moment."
    )
    with thinking_parrot.openai.responses.stream(**asked) as stream:
        streamed = stream.get_final_response()
    for response in (
        Response.model_validate(thinking_parrot.http.post("/v1/responses", json=asked).json()),
        streamed,
    ):
        reasoning, _, call, _ = response.output
        assert (reasoning.content[0].text, response.output_text, call.arguments) == (
            "Hm.",
            "One moment.",
            '{"n": 1}',
        )
        assert (response.status, response.usage.output_tokens) == ("completed", len(ids))
        assert response.usage.output_tokens_details.reasoning_tokens == ids.index(49153) + 1


def test_responses_items_make_the_prompt_that_chat_makes(thinking_parrot):
    thinking_parrot.will_say(THOUGHT_AND_CALLS)
    client, tools = thinking_parrot.openai, [{"type": "function", **FUNCTION}]
    output = client.responses.create(model="m", input="Hi", tools=tools).output
    calls = [
        {"id": call.call_id, "function": {"name": "f", "arguments": call.arguments}} for call in output[2:]
    ]
    thinking_parrot.will_say("Seven")
    question = {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    result = {"type": "function_call_output", "call_id": calls[0]["id"], "output": "7"}
    client.responses.create(model="m", instructions="Help.", input=[question, *output, result], tools=tools)
    messages = [
        {"role": "developer", "content": "Help."},
        *HI,
        {"role": "assistant", "content": "One moment.", "reasoning": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "7", "tool_call_id": calls[0]["id"]},
    ]
    thinking_parrot.chat(messages=messages, tools=TOOLS)
    assert thinking_parrot.worker.expect(Generate).tokens == thinking_parrot.worker.expect(Generate).tokens


def test_a_response_that_runs_out_of_tokens_says_so(parrot):
    parrot.will_say("one two three")
    response = parrot.openai.responses.create(model="m", input="Hi", max_output_tokens=2)
    assert (response.output_text, response.status) == ("one two", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_arguments_stream_as_they_are_written(thinking_parrot):
    thinking_parrot.will_say('<tool_call>{"name": "f", "arguments": {"n": "one two three"}}</tool_call>')
    deltas = [
        chunk["choices"][0]["delta"] for chunk in events_of(thinking_parrot.chat(stream=True, tools=TOOLS))
    ]
    first, *others = [call for delta in deltas for call in delta.get("tool_calls", ())]
    assert (first["function"]["name"], first["type"], len(others) > 3) == ("f", "function", True)
    assert all(call.keys() == {"index", "function"} for call in others)
    assert "".join(call["function"]["arguments"] for call in (first, *others)) == '{"n": "one two three"}'


def test_a_call_that_is_cut_short_says_so_and_can_be_sent_back(parrot):
    ids = parrot.will_say('<tool_call>[{"name": "f", "arguments": {"n": ')
    (choice,) = parrot.chat(tools=TOOLS, max_tokens=len(ids) - 1).json()["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["arguments"]) == ("length", '{"n":{"incomplete":true}}')
    result = {"role": "tool", "tool_call_id": call["id"], "content": None}
    assert parrot.chat(messages=[*HI, choice["message"], result], tools=TOOLS).status_code == 200


@pytest.mark.parametrize(
    ("rest", "stop", "value"), [(', "m": 1}}]', ', "m"', {"incomplete": True}), ("", "<|im_end|>", "a")]
)
def test_a_stop_string_after_a_whole_value_cuts_a_call_unless_it_only_names_eos(parrot, rest, stop, value):
    parrot.will_say('<tool_call>[{"name": "f", "arguments": {"n": "a"' + rest)
    (call,) = parrot.chat(tools=TOOLS, stop=stop).json()["choices"][0]["message"]["tool_calls"]
    chunks = events_of(parrot.chat(tools=TOOLS, stop=stop, stream=True))
    parts = [part for chunk in chunks for part in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert "".join(part["function"]["arguments"] for part in parts) == call["function"]["arguments"]
    tools = [{"name": "f", "input_schema": {"type": "object"}}]
    body = {"messages": HI, "tools": tools, "stop_sequences": [stop], "max_tokens": 99}
    (block,) = parrot.http.post("/v1/messages", json=body).json()["content"]
    assert json.loads(call["function"]["arguments"]) == block["input"] == {"n": value}


def test_each_choice_begins_with_a_chunk_that_has_only_the_role(parrot):
    chunks = [chunk["choices"][0] for chunk in events_of(parrot.chat(stream=True, n=2, logprobs=True))]
    for index in range(2):
        first = next(chunk for chunk in chunks if chunk["index"] == index)
        assert (first["delta"], first["logprobs"]) == ({"role": "assistant", "content": ""}, None)


@pytest.mark.parametrize(
    ("fields", "text", "tokens"),
    [
        ({}, "one two", 4),
        ({"skip_special_tokens": False}, "one<|im_start|> two", 4),
        (
            {"skip_special_tokens": False, "include_stop_str_in_output": True},
            "one<|im_start|> two<|im_end|>",
            4,
        ),
        ({"stop": "<|im_start|>"}, "one", 2),
        ({"stop": ["e<|im_start|> t"]}, "on", 3),
        ({"stop": ["<|im_start|> three", "|"]}, "one two", 4),
        ({"stop": " tw", "include_stop_str_in_output": True}, "one tw", 3),
    ],
)
def test_special_tokens_and_stop_strings_are_shown_as_asked(parrot, fields, text, tokens):
    parrot.will_say("one<|im_start|> two")
    (choice,) = parrot.complete(**fields).json()["choices"]
    assert (choice["text"], len(choice["token_ids"]), choice["finish_reason"]) == (text, tokens, "stop")
    chunks = events_of(parrot.chat(stream=True, **fields))
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == text


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 3}, slice(-3, None)),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, slice(3)),
        ({"truncate_prompt_tokens": -1, "max_tokens": 10}, slice(10 - CONTEXT_LIMIT, None)),
    ],
)
def test_a_prompt_is_cut_only_as_asked(parrot, fields, kept):
    prompt = list(range(100, 100 + CONTEXT_LIMIT))
    assert parrot.complete(prompt=prompt, **fields).json()["choices"][0]["prompt_token_ids"] == prompt[kept]


def test_responses_takes_the_tools_that_coding_agents_send(parrot, model, caplog):
    tools = [
        {"type": "web_search"},
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: /x/"},
        },
        {
            "type": "namespace",
            "name": "crm",
            "description": "Clients",
            "tools": [{"type": "function", **FUNCTION}],
        },
    ]
    parrot.will_say(
        '<tool_call>[{"name": "patch", "arguments": {"input": "a\\nb"}}, {"name": "crm__f", "arguments": {}}]'
    )
    asked = {"model": "m", "input": "Hi", "tools": tools, "reasoning": {"effort": "low", "summary": "auto"}}
    for event in events_of(parrot.http.post("/v1/responses", json=asked | {"stream": True})):
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    custom, function = parrot.openai.responses.create(**asked).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "a\nb")
    assert (function.type, function.namespace, function.name) == ("function_call", "crm", "f")
    assert "Skipping a tool of type 'web_search'" in caplog.text

    parrot.will_say("Done")
    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Patched"}
    parrot.openai.responses.create(**asked | {"input": [*HI, custom, function, result]})
    prompt = model.tokenizer.decode(parrot.worker.expect(Generate).tokens)
    assert all(
        part in prompt for part in ("Clients", "start: /x/", '"a\\nb"}}, {"name": "crm__f"', "Patched")
    )


def test_tokenize_gives_the_prompt_that_chat_sends_and_detokenize_undoes_it(parrot):
    parrot.will_say("Hello")
    parrot.chat()
    counted = parrot.http.post("/tokenize", json={"messages": HI}).json()
    assert counted["tokens"] == parrot.worker.expect(Generate).tokens
    assert (counted["count"], counted["max_model_len"]) == (len(counted["tokens"]), CONTEXT_LIMIT)
    tokens = parrot.http.post("/tokenize", json={"prompt": " é😀<|im_end|>"}).json()["tokens"]
    assert parrot.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": " é😀<|im_end|>"}


def test_openapi_describes_the_routes_and_their_limits(parrot):
    described = parrot.http.get("/openapi.json").json()
    body = described["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]["application/json"]
    schema = described["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]
    assert (schema["required"], schema["properties"]["n"]["maximum"]) == (["messages"], 128)
    assert parrot.openai.models.retrieve("m").max_model_len == CONTEXT_LIMIT


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_inside_its_closing_tag_leaves_no_markup_on_any_route(parrot, stream):
    ids = parrot.will_say('<tool_call>[{"name": "f", "arguments": {}}]</tool_call>')
    for path, fields in (
        ("/v1/chat/completions", {"messages": HI, "tools": TOOLS}),
        ("/v1/responses", {"input": "Hi", "tools": [{"type": "function", **FUNCTION}]}),
        ("/v1/messages", {"messages": HI, "tools": [{"name": "f"}]}),
    ):
        text = parrot.http.post(path, json=fields | {"max_tokens": len(ids) - 2, "stream": stream}).text
        assert '"name":"f"' in text and "</" not in text
