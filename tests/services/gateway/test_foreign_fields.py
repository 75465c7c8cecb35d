"""Other servers' fields are honoured or refused by name, on every route that generates."""

import pytest

from baton_wire.messages import Generate
from tests.services.gateway.test_repeating import CHATS

ROUTES = CHATS | {"/v1/completions": {"prompt": "Hi"}}
UNIQUE = {"type": "array", "uniqueItems": True}
FOREIGN = {
    "regex": "a+", "ebnf": 'root ::= "a"', "format": "json", "lora_path": "a", "prompt_embeds": "AA==",
    "mirostat": 2, "typical_p": 0.5, "dry_multiplier": 0.8, "options": {"seed": 1}, "adapter_id": "a",
    "parameters": {"top_k": 1}, "do_sample": False, "extra_body": {"top_k": 1}, "enable_thinking": False,
}  # fmt: skip


def ask(parrot, path, **fields):
    return parrot.http.post(path, json=ROUTES[path] | fields)


def refused_field(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["param"]


@pytest.mark.parametrize("path", ROUTES)
def test_what_baton_lacks_is_refused_by_name_unless_it_asks_for_nothing(parrot, path):
    for name, value in FOREIGN.items():
        assert refused_field(ask(parrot, path, **{name: value})) == name
    assert ask(parrot, path, mirostat=0, typical_p=1.0, options={}, format="").status_code == 200


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("length", ["max_new_tokens", "num_predict", "max_tokens", "max_output_tokens"])
def test_a_field_that_differs_only_in_name_is_honoured(parrot, path, length):
    parrot.will_say("Hello")
    ask(parrot, path, **{"max_tokens": None, length: 7}, repeat_penalty=1.5, sampling_seed=3)
    asked = parrot.worker.expect(Generate)
    assert (asked.max_tokens, asked.sampling.repetition_penalty, asked.sampling.seed) == (7, 1.5, 3)


def test_an_alias_is_named_in_its_errors(parrot):
    assert refused_field(parrot.chat(repeat_penalty=0)) == "repeat_penalty"
    assert refused_field(parrot.chat(max_tokens=5, max_new_tokens=6)) == "max_new_tokens"
    assert parrot.chat(max_tokens=5, max_new_tokens=5, n_predict=-1).status_code == 200


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/responses", {"response_format": {"type": "json_object"}}),
        ("/v1/messages", {"reasoning_effort": "low"}),
        ("/v1/chat/completions", {"system": "Be brief."}),
        ("/v1/completions", {"tools": [{}]}),
        ("/v1/responses", {"tools": [{"type": "file_search"}]}),
        ("/v1/messages", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
    ],
)
def test_another_routes_field_and_a_request_for_hosted_tools_alone_are_refused(parrot, path, fields):
    assert refused_field(ask(parrot, path, **fields)) in fields


def test_a_schema_in_llama_cpps_place_is_strict(parrot):
    assert (
        refused_field(parrot.chat(response_format={"type": "json_object", "schema": UNIQUE}))
        == "response_format"
    )


@pytest.mark.parametrize("field", [{"images": ["AA=="]}, {"prefix": True}])
def test_a_messages_foreign_field_is_refused(parrot, field):
    message = {"role": "user", "content": "Hi"} | field
    assert refused_field(parrot.chat(messages=[message])) == f"messages[0].{next(iter(field))}"


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"structured_outputs": {"json": UNIQUE}}, "uniqueItems"),
        ({"json_schema": UNIQUE}, "uniqueItems"),
        ({"structured_outputs": {"json": {"type": "string", "pattern": r"^(?=\d{3}$).*"}}}, "look-around"),
        ({"structured_outputs": {"regex": r"(?=\d{3}).*"}}, "look-around"),
        ({"grammar": 'start: %json {"type": "array", "uniqueItems": true}'}, "uniqueItems"),
    ],
)
def test_other_servers_constraints_are_strict(parrot, path, fields, cause):
    response = ask(parrot, path, **fields)
    assert refused_field(response).partition(".")[0] in fields and cause in response.text
