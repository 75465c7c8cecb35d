"""What is accepted, and how the rest is refused."""

import gzip
import json
import logging
import random
from dataclasses import replace
from functools import partial

import pytest
from openai.types import chat, completion_create_params, responses

from baton_gateway.api.openai.chat import ChatBody
from baton_gateway.api.openai.completions import CompletionBody
from baton_gateway.api.openai.responses import ResponsesBody
from baton_gateway.settings import GatewaySettings
from baton_wire.messages import Generate
from tests.services.gateway.fuzzing import HI, SEEDS, TOOL, mutate
from tests.services.gateway.scripted import CONTEXT_LIMIT, VOCAB_SIZE, ScriptedWorker, gateway_for


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(
    ("field", "inside", "beyond"),
    [
        ("temperature", [0, 1e-300, 2], [-0.1, 2.1, "hot", "nan", [1]]),
        ("top_p", [0, 1], [-0.1, 1.1]),
        ("top_k", [-1, 0, 2**31 - 1], [-2, 2**31, 1.5]),
        ("min_p", [0, 1], [-0.1, 1.1]),
        ("presence_penalty", [-2, 2], [-2.1, 2.1]),
        ("frequency_penalty", [-2, 2], [-2.1, 10**400]),
        ("repetition_penalty", [0.01, 100], [0, 101]),
        ("seed", [-(2**63), 2**64 - 1], [-(2**63) - 1, 2**64, "x"]),
        ("n", [1, 128], [0, 129, True]),
        ("max_tokens", [1, -1, 2**31 - 1], [0, -2, 10**30]),
        ("bad_words", [[], ["x" * 128] * 4096], [[" "], ["x" * 129], ["x"] * 4097, "x"]),
        ("allowed_token_ids", [[0, VOCAB_SIZE - 1]], [[], [-1], [VOCAB_SIZE], [10**30]]),
        ("min_tokens", [0, 16], [-1, 17]),
        ("logprobs", [0, 20], [-1, 21]),
        (
            "logit_bias",
            [{"0": -100, str(VOCAB_SIZE - 1): 100}],
            [{"-1": 1}, {str(VOCAB_SIZE): 1}, {"a": 1}, {"1": 101}],
        ),
        ("stop_token_ids", [[0, VOCAB_SIZE - 1]], [[-1], [VOCAB_SIZE], [10**30], [1] * 1025]),
        ("stop", ["", ["x" * 1024] * 64], ["x" * 1025, ["x"] * 65, 7]),
        ("cache_salt", ["x" * 1024], ["x" * 1025]),
        (
            "prompt",
            [[0, VOCAB_SIZE - 1], [1] * (CONTEXT_LIMIT - 1), " "],
            [[-1], [VOCAB_SIZE], [1, "a"], [[1]] * 1025],
        ),
        ("suffix", [""], ["end"]),
        ("best_of", [1], [2]),
    ],
)
def test_every_value_is_taken_at_its_limits_and_refused_by_name_beyond(parrot, field, inside, beyond):
    for value in inside:
        assert parrot.complete(**{field: value}).status_code == 200, value
    for value in beyond:
        error = refusal(parrot.complete(**{field: value}, stream=True))
        assert error["param"].partition("[")[0] == field and field in error["message"], error


@pytest.mark.parametrize("prompt", ["", "<|im_start|>", "<|im_start|><|im_end|>", [], [[]], ["a", ""]])
def test_lost_prompt_is_refused(parrot, prompt):
    assert refusal(parrot.complete(prompt=prompt))["code"] == "empty_prompt"


def test_special_token_ids_are_taken_as_they_are(parrot):
    parrot.will_say("Hello")
    parrot.complete(prompt=[1, 1])
    assert parrot.worker.expect(Generate).tokens == [1, 1]


@pytest.mark.parametrize("prompt", [[5] * CONTEXT_LIMIT, "word " * CONTEXT_LIMIT, "x" * 4_000_000], ids=len)
def test_a_prompt_beyond_the_context_is_refused_before_any_stream(parrot, prompt):
    error = refusal(parrot.complete(prompt=prompt, stream=True))
    assert error["code"] == "context_length_exceeded" and "8,192" in error["message"]
    assert "prompt is too long" in error["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": ""}]}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"max_tokens": CONTEXT_LIMIT, "truncate_prompt_tokens": -1}, "truncate_prompt_tokens"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_choice": ["a"], "structured_outputs": {"regex": "a"}}, "guided_choice"),
        ({"allowed_token_ids": [5], "guided_choice": ["a"]}, "allowed_token_ids"),
        ({"allowed_token_ids": [81], "bad_words": ["a"]}, "allowed_token_ids"),
        ({"messages": [*HI, {"role": "assistant", "audio": {"id": "a"}}]}, "messages[1].audio"),
        ({"messages": [{**HI[0], "function_call": {"name": "f"}}]}, "messages[0].tool_calls"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.choice"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"tools": [TOOL], "tool_choice": "required", "min_tokens": 9}, "min_tokens"),
        ({"grammar": "root := 'a"}, "grammar"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
        ({"tools": [TOOL, TOOL], "tool_choice": "required"}, "tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
            "response_format",
        ),
        ({"response_format": {"type": "json_object"}, "min_tokens": 9}, "min_tokens"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"modalities": ["audio"]}, "modalities"),
    ],
)
def test_a_bad_chat_is_refused_by_field(parrot, fields, param):
    assert refusal(parrot.chat(stream=True, **fields))["param"] == param


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff\x80{",
        b'{"prompt": "\\ud800"}',
        b'{"a":' * 101 + b"1" + b"}" * 101,
        b"[" * 100_000,
    ],
    ids=len,
)
def test_a_broken_body_is_a_400(parrot, body):
    assert refusal(parrot.http.post("/v1/completions", content=body))["code"] == "invalid_json"


def test_wrong_model_path_method_and_state_have_their_statuses(parrot):
    assert refusal(parrot.chat(model="other"), 404)["code"] == "model_not_found"
    assert refusal(parrot.http.post("/v1/images/generations"), 404)["code"] == "unknown_route"
    assert refusal(parrot.http.get("/v1/completions"), 405)["code"] == "method_not_allowed"
    stateful = parrot.http.post("/v1/responses", json={"input": "a", "previous_response_id": "resp_1"})
    assert refusal(stateful)["param"] == "previous_response_id"


@pytest.mark.parametrize("path", ["/update_weights", "/init_communicator/"])
def test_a_weight_update_is_refused_by_name(parrot, path):
    assert path in refusal(parrot.http.post(path, json={}))["message"]


def test_a_response_that_would_be_huge_is_refused(parrot):
    error = refusal(parrot.complete(prompt=[5] * 4000, n=128, prompt_logprobs=20))
    assert "the limit is 8,388,608" in error["message"]


def test_only_allowed_origins_may_call_from_a_browser(parrot, model):
    origin = {"Origin": "http://app.test"}
    assert "Access-Control-Allow-Origin" not in parrot.http.get("/health", headers=origin).headers
    worker = ScriptedWorker()
    worker.says = [100, 2]
    with gateway_for(model, [worker], api_key="sesame", allowed_origins=("http://app.test",)) as gateway:
        send, path = partial(gateway.http.request, headers=origin | {"Authorization": ""}), "/v1/completions"
        streamed = gateway.http.post(path, json={"prompt": "a", "stream": True}, headers=origin)
        for response, status in ((send("OPTIONS", path), 200), (send("POST", path), 401), (streamed, 200)):
            assert response.status_code == status
            assert response.headers["Access-Control-Allow-Origin"] == "http://app.test"
        foreign = gateway.http.options(path, headers={"Origin": "http://other.test"})
        assert "Access-Control-Allow-Origin" not in foreign.headers


def test_a_pinned_fingerprint_is_served_by_its_workers_or_refused(model):
    workers = [ScriptedWorker(model="a"), ScriptedWorker(model="b")]
    workers[0].says, workers[1].says = [100, 2], [200, 2]
    first, second = (model.system_fingerprint(worker.fingerprint.digest) for worker in workers)
    with gateway_for(model, workers) as gateway:
        for fingerprint, token in [(second, 200)] * 3 + [(first, 100)] * 3:
            reply = gateway.complete(system_fingerprint=fingerprint).json()
            assert (reply["system_fingerprint"], reply["choices"][0]["token_ids"][0]) == (fingerprint, token)
        error = refusal(gateway.complete(system_fingerprint="fp_other", stream=True), 409)
        assert first in error["message"] and second in error["message"]

    for required, health, status in ((first, 200, 200), (second, 503, 409)):
        worker = ScriptedWorker(model="a")
        worker.says = [100, 2]
        pinned = replace(model, settings=GatewaySettings(require_fingerprint=required))
        with gateway_for(pinned, [worker]) as gateway:
            assert (gateway.http.get("/health").status_code, gateway.complete().status_code) == (
                health,
                status,
            )
            assert gateway.complete(system_fingerprint=first).status_code == status


def test_a_wrongly_encoded_body_spoils_no_later_request(parrot):
    response = parrot.http.post("/v1/completions", content=b"{}", headers={"Content-Encoding": "gzip"})
    assert refusal(response)["code"] == "invalid_body"
    assert parrot.complete().status_code == 200


@pytest.mark.parametrize(
    ("declared", "kind"),
    [
        (chat.completion_create_params.CompletionCreateParamsBase, ChatBody),
        (completion_create_params.CompletionCreateParamsBase, CompletionBody),
        (responses.response_create_params.ResponseCreateParamsBase, ResponsesBody),
    ],
)
def test_every_field_of_the_openai_package_is_known(declared, kind):
    assert set(declared.__annotations__) <= {*kind.__struct_fields__, *kind.REFUSED, *kind.IGNORED}


@pytest.mark.parametrize(
    ("path", "kind", "needed"),
    [
        ("/v1/chat/completions", ChatBody, {"messages": HI}),
        ("/v1/completions", CompletionBody, {"prompt": "a"}),
        ("/v1/responses", ResponsesBody, {"input": "a"}),
    ],
)
def test_null_is_accepted_for_every_optional_field(parrot, path, kind, needed):
    nulls = dict.fromkeys([*kind.__struct_fields__, *kind.REFUSED, *kind.IGNORED])
    assert parrot.http.post(path, json=nulls | needed).status_code == 200
    inner = {"stream_options": {"include_usage": None}, "structured_outputs": {"json": None}}
    assert parrot.http.post(path, json=inner | needed).status_code == 200


def test_bodies_as_people_save_them_work_like_clean_ones(parrot):
    text = json.dumps({"prompt": "café", "user": "x" * 2_000_000}, indent=1, ensure_ascii=False)
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    sent = [
        (text.encode(), form),
        (text.replace("\n", "\r\n").encode("utf-8-sig"), form),
        (text.encode("utf-16"), {}),
        (text.encode("cp1252"), {"Content-Type": "application/json; charset=ISO-8859-1"}),
        (gzip.compress(text.encode()), {"Content-Encoding": "gzip"}),
    ]
    parrot.will_say("Hello")
    for content, headers in sent:
        assert parrot.http.post("/v1/completions", content=content, headers=headers).status_code == 200
    assert len({tuple(parrot.worker.expect(Generate).tokens) for _ in sent}) == 1


def test_an_unknown_field_is_ignored_with_one_warning_and_prompts_stay_out_of_the_log(parrot, caplog):
    caplog.set_level(logging.DEBUG, "baton_gateway")
    for _ in range(2):
        assert parrot.complete(prompt="a private matter", **{"temprature\n": 0}).status_code == 200
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert warnings == [r"Ignoring the unknown request field 'temprature\n'. Did you mean 'temperature'?"]
    assert "private" not in caplog.text


def test_a_body_beyond_the_limit_is_refused_however_it_is_sent(model):
    big = json.dumps({"prompt": "a", "user": "x" * 5000}).encode()
    with gateway_for(model, [ScriptedWorker()], max_body_size=1000) as gateway:
        for content, headers in (
            (big, {}),
            (iter([big]), {}),
            (gzip.compress(big), {"Content-Encoding": "gzip"}),
        ):
            response = gateway.http.post("/v1/completions", content=content, headers=headers)
            assert refusal(response, 413)["code"] == "body_too_large"


def test_the_api_key_guards_everything_but_health(model):
    with gateway_for(model, [ScriptedWorker()], api_key="sesame") as gateway:
        assert gateway.openai.models.list().data[0].id == "m"
        for key in (b"", b"Bearer sesam", b"sesame", b"Bearer s\xe9same"):
            for path in ("/status", "/v1/models", "/openapi.json", "/tokenize", "/nowhere"):
                refusal(gateway.http.get(path, headers={b"Authorization": key}), 401)
            assert gateway.http.get("/health", headers={b"Authorization": key}).status_code == 200


@pytest.mark.parametrize("path", SEEDS)
def test_fuzzed_bodies_never_crash_the_gateway(thinking_parrot, path):
    assert thinking_parrot.http.post(path, json=SEEDS[path]).status_code == 200
    draw = random.Random(path)
    for _ in range(400):
        body = mutate(SEEDS[path], draw)
        assert thinking_parrot.http.post(path, content=body).status_code in (200, 400, 404), body
