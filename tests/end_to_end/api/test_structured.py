"""Structured output, enforced by llguidance in a real decode worker."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import zmq

from baton_config.settings import TransportSettings
from baton_gateway.parsers.grammar import OutputConstraint, ReplyShape, build_grammar
from baton_gateway.text.tokenizer import Tokenizer
from baton_wire import codec, sockets
from baton_wire.messages import Failed, Ping
from baton_wire.tokens import Tokens
from benchmarks.testbed.answers import counter, wait_for_counter
from benchmarks.testbed.prompts import random_prompt
from tests.end_to_end.api.asking import EOS, bits, chat, complete, tokenize
from tests.services.gateway import thinking
from tests.services.gateway.schemas import SLOW_TO_COMPILE, chain_of_references
from tests.services.gateway.scripted import one_attempt


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def following(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


# Every value is bounded, so that even random weights come to an end.
DIGIT = {"type": "integer", "minimum": -9, "maximum": 9}
SCHEMA = record(
    word={"type": "string", "maxLength": 12},
    kind={"enum": ["é😀!", None]},
    rows={"type": "array", "items": record(n=DIGIT), "minItems": 1, "maxItems": 2},
)
PARAMETERS = {"add": record(a=DIGIT, b=DIGIT), "note": SCHEMA, "ping": None}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema}}
    for name, schema in PARAMETERS.items()
]
SAMPLED = {"temperature": 1, "seed": 1}


class Capital(pydantic.BaseModel):
    country: Literal["France", "Italy"]
    capital: str


def test_real_weights_fill_a_pydantic_model_on_chat_and_responses(server):
    question = [{"role": "user", "content": "Give the capital of France as JSON."}]
    asked = {"model": server.model, "temperature": 0}
    reply = server.client.chat.completions.parse(messages=question, response_format=Capital, **asked)
    response = server.client.responses.parse(input=question, text_format=Capital, **asked)
    assert (
        reply.choices[0].message.parsed
        == response.output_parsed
        == Capital(country="France", capital="Paris")
    )


def test_real_weights_write_a_json_object(server):
    question = 'Write a JSON object with one key, "capital", for France.'
    (choice,) = chat(server, question, response_format={"type": "json_object"}, max_tokens=80).choices
    assert json.loads(choice.message.content) == {"capital": "Paris"}
    assert choice.finish_reason == "stop"


def test_every_sampled_choice_fits_the_schema_whatever_the_bias(tiny_server):
    hostile = {"logit_bias": {EOS: 100, 0: 100, 1: 100}, "ignore_eos": True}
    reply = complete(
        tiny_server, "Hi", response_format=following(SCHEMA), n=16, max_tokens=999, **hostile, **SAMPLED
    )
    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.text), SCHEMA)
        assert (choice.finish_reason, choice.token_ids.index(EOS)) == ("stop", len(choice.token_ids) - 1)
    assert len({choice.text for choice in reply.choices}) == 16


@pytest.mark.parametrize("thinks", [True, False])
def test_json_lands_in_content_with_thinking_on_and_off(cramped_server, thinks):
    # The word leads until its penalty lets the closing tag pass it.
    (word,) = tokenize(cramped_server, " well")
    asked = {
        "logit_bias": {thinking.OPEN: 100, word: 100, thinking.CLOSE: 80},
        "frequency_penalty": 2,
        "response_format": following(SCHEMA),
        "chat_template_kwargs": {"enable_thinking": thinks},
    }
    message = chat(cramped_server, "Hi", **asked).choices[0].message
    jsonschema.validate(json.loads(message.content), SCHEMA)
    assert set(getattr(message, "reasoning", "").split()) == ({"well"} if thinks else set())
    chunks = chat(cramped_server, "Hi", stream=True, **asked)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == message.content


def calls_of(choice):
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
    for name, arguments in calls:
        jsonschema.validate(arguments, PARAMETERS[name] or record())
    return calls


def test_required_calls_follow_their_tools_and_stream_the_same(tiny_server):
    asked = {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS, "tool_choice": "required"}
    asked |= SAMPLED | {"model": tiny_server.model, "n": 12}
    calls = list(map(calls_of, tiny_server.client.chat.completions.create(**asked).choices))
    assert {name for made in calls for name, _ in made} == set(PARAMETERS)
    assert max(map(len, calls)) > 1
    with tiny_server.client.chat.completions.stream(**asked) as stream:
        assert list(map(calls_of, stream.get_final_completion().choices)) == calls
    single = tiny_server.client.chat.completions.create(parallel_tool_calls=False, **asked)
    assert [calls_of(choice) for choice in single.choices] == [made[:1] for made in calls]


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_named_tool_is_called_once_on_chat_and_responses(tiny_server, name):
    choice = {"type": "function", "function": {"name": name}}
    ((called, arguments),) = calls_of(chat(tiny_server, "Hi", tools=TOOLS, tool_choice=choice).choices[0])
    (item,) = tiny_server.client.responses.create(
        model=tiny_server.model,
        input="Hi",
        temperature=0,
        tools=[{"type": "function", **tool["function"]} for tool in TOOLS],
        tool_choice={"type": "function", "name": name},
    ).output
    assert (called, item.name, json.loads(item.arguments)) == (name, name, arguments)


def test_a_grammar_keeps_its_place_through_preemption(cramped_server):
    schema = {"type": "array", "items": record(n=DIGIT), "minItems": 8, "maxItems": 8}
    asked = SAMPLED | {"response_format": following(schema), "max_tokens": 200, "logprobs": 0}
    prompts = [random_prompt(90, seed) for seed in range(5)]
    alone = [complete(cramped_server, prompt, **asked).choices[0] for prompt in prompts]
    before = counter(cramped_server, "decode", "preemptions")
    assert list(map(bits, complete(cramped_server, prompts, **asked).choices)) == list(map(bits, alone))
    wait_for_counter(cramped_server, "decode", "preemptions", before + 1)
    assert all(len(json.loads(choice.text)) == 8 for choice in alone)


def test_a_schema_that_admits_no_text_gets_a_400_before_any_stream(tiny_server):
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        chat(tiny_server, "Hi", response_format=following({"$ref": "#"}), stream=True)


def test_a_long_chain_of_references_overflows_no_stack(tiny_server):
    (choice,) = complete(tiny_server, "Hi", response_format=following(chain_of_references(6000))).choices
    assert json.loads(choice.text) is True
    assert tiny_server.gateway.exit_code() is tiny_server.decodes[0].exit_code() is None


def test_a_small_grammar_runs_to_its_end_while_decode_compiles_a_large_one(tiny_server, smollm):
    large, small = (
        build_grammar(ReplyShape(constraint=OutputConstraint("schema", schema)), Tokenizer(smollm))
        for schema in ({"prefixItems": [SLOW_TO_COMPILE] * 2}, {"type": "string", "minLength": 999})
    )
    requests = {
        "compiling": {"max_tokens": 1, "grammar": large},
        "plain": {"max_tokens": 8, "grammar": small},
    }
    address = sockets.Address.parse(tiny_server.decodes[0].address)
    arrived = []
    with zmq.Context() as context, sockets.connect(context, address, TransportSettings(), 64) as decode:
        decode.send_multipart(codec.encode(Ping()))
        for name, sampling in requests.items():
            decode.send_multipart(codec.encode(one_attempt(name, name, [5, 6], **sampling)))
        while "compiling" not in arrived:
            message = codec.decode(decode.recv_multipart())
            assert not isinstance(message, Failed), message
            if isinstance(message, Tokens):
                arrived += [token.attempt for token in message.tokens]
            decode.send_multipart(codec.encode(Ping()))
    assert arrived == ["plain"] * 8 + ["compiling"]
