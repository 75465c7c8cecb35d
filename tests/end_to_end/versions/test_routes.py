"""Adapters and weight updates on one running fleet, as an operator or a trainer uses them."""

import json
import math
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from baton import LLM, SamplingParams
from baton.lora.request import LoRARequest
from benchmarks.testbed.answers import body
from benchmarks.testbed.checkpoints import write_adapter
from benchmarks.testbed.fleet import wait_until
from tests.end_to_end.versions.training import (
    PROMPT,
    WEIGHTS,
    load_adapter,
    refused,
    save_checkpoint,
    signed_answer,
    started,
    succeeded,
    update_weights,
)

CHAT = [{"role": "user", "content": "Hi"}]


def test_an_adapter_answers_through_a_transfer_as_it_does_in_process(fleet, base, tmp_path):
    succeeded(update_weights(fleet, base))
    adapter = write_adapter(tmp_path / "adapter", base, 1)
    llm = LLM(base, enable_lora=True, logprobs_mode="processed_logprobs", kv_cache_memory="32MiB")
    params = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)
    (own,) = llm.generate(
        {"prompt_token_ids": PROMPT}, params, lora_request=LoRARequest("a", 1, str(adapter))
    )
    loaded = succeeded(load_adapter(fleet, "sql", adapter))
    shutil.rmtree(adapter)
    accepted = fleet.status()["transfers"]["accepted"]
    fingerprint, answer = signed_answer(fleet, model="sql")
    assert (fingerprint, answer.tokens) == (own.system_fingerprint, list(own.outputs[0].token_ids))
    assert fingerprint == loaded["system_fingerprint"] == fleet.status()["adapters"]["sql"]
    assert fleet.status()["transfers"] == {"accepted": accepted + 1, "recomputed": {}, "rejected": {}}
    assert signed_answer(fleet)[1] != answer


def test_every_generating_route_takes_an_adapter_by_its_name(fleet, base, tmp_path):
    fingerprint = succeeded(load_adapter(fleet, "chat", write_adapter(tmp_path, base, 2)))[
        "system_fingerprint"
    ]
    card = succeeded(fleet.http.get("/v1/models/chat"))
    assert (card["parent"], card["system_fingerprint"]) == (fleet.model, fingerprint)
    assert card in fleet.http.get("/v1/models").json()["data"]
    for path, fields in {
        "/v1/chat/completions": {"messages": CHAT, "max_tokens": 2},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
        "/v1/messages": {"messages": CHAT, "max_tokens": 2},
        "/inference/v1/generate": {"token_ids": [5], "sampling_params": {"max_tokens": 2}},
    }.items():
        reply = succeeded(fleet.post(path, fields | {"model": "chat", "system_fingerprint": fingerprint}))
        assert (reply["model"], reply["system_fingerprint"]) == ("chat", fingerprint)
    succeeded(fleet.post("/tokenize", {"model": "chat", "prompt": "Hi"}))
    succeeded(fleet.post("/v1/unload_lora_adapter", {"lora_name": "chat"}))
    assert "'chat' is not served" in refused(
        fleet.post("/v1/completions", body(fleet, [5], model="chat")), 404
    )
    assert "No adapter" in refused(fleet.post("/v1/unload_lora_adapter", {"lora_name": "chat"}), 404)


def test_an_adapter_that_is_replaced_in_place_uses_no_kv_of_the_old_one(fleet, base, tmp_path):
    succeeded(load_adapter(fleet, "policy", write_adapter(tmp_path, base, 3)))
    old = signed_answer(fleet, model="policy", cache_salt="warm")
    assert "load_inplace" in refused(load_adapter(fleet, "policy", write_adapter(tmp_path, base, 4)))
    assert signed_answer(fleet, model="policy", cache_salt="warm") == old
    succeeded(load_adapter(fleet, "policy", tmp_path, load_inplace=True))
    new = signed_answer(fleet, model="policy", cache_salt="warm")
    assert new == signed_answer(fleet, model="policy")
    assert new[0] != old[0]
    assert new[1] != old[1]
    refused(fleet.post("/v1/completions", body(fleet, [5], model="policy", system_fingerprint=old[0])), 409)


def test_an_adapter_is_loaded_by_its_hub_id(fleet, hub, base, tmp_path):
    local = succeeded(load_adapter(fleet, "local", write_adapter(tmp_path, base, 11)))
    hub.refusal = {"X-Error-Code": "RepoNotFound"}
    assert "owner/name is neither a folder nor" in refused(load_adapter(fleet, "hub", "owner/name"))
    hub.refusal = None
    own = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    hub.branches["main"] = own | {"optimizer.pt": b"not wanted"}
    loaded = succeeded(load_adapter(fleet, "hub", "owner/name"))
    assert loaded["system_fingerprint"] == local["system_fingerprint"]
    assert signed_answer(fleet, model="hub") == signed_answer(fleet, model="local")
    assert sorted(hub.downloaded) == sorted(own)


def cut_short(folder):
    (file,) = folder.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-100])


def without_weights(folder):
    next(folder.glob("*.safetensors")).unlink()


def with_nan(folder):
    tensors = load_file(file := next(folder.glob("*.safetensors")))
    save_file(tensors | {min(tensors): tensors[min(tensors)] * np.float32("nan")}, file)


def without_a_tensor(folder):
    tensors = load_file(file := next(folder.glob("*.safetensors")))
    save_file({name: tensors[name] for name in sorted(tensors)[:-1]}, file)


def configured(name, **values):
    def edit(folder):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | values))

    return edit


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (cut_short, "written whole"),
        (without_weights, "has no adapter_model.safetensors"),
        (with_nan, "NaN"),
        (without_a_tensor, "lacks"),
        (configured("adapter_config.json", use_dora=True), "DoRA"),
        (shutil.rmtree, "There is no folder"),
    ],
)
def test_a_bad_adapter_is_refused_and_the_old_one_goes_on(fleet, base, tmp_path, damage, cause):
    succeeded(load_adapter(fleet, "kept", write_adapter(tmp_path / "good", base, 5), load_inplace=True))
    before = signed_answer(fleet, model="kept")
    damage(bad := write_adapter(tmp_path / "bad", base, 6))
    message = refused(load_adapter(fleet, "kept", bad, load_inplace=True))
    assert cause in message
    assert str(bad) in message
    assert signed_answer(fleet, model="kept") == before


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (cut_short, "Cannot read the weights"),
        (without_weights, f"has no {WEIGHTS}"),
        (with_nan, "holds NaN"),
        (without_a_tensor, "model.norm.weight"),
        (configured("config.json", num_hidden_layers=3), "num_hidden_layers is 3"),
        (shutil.rmtree, "There is no folder"),
        pytest.param(
            configured("config.json", rms_norm_eps=0.1), "rms_norm_eps is 0.1", marks=pytest.mark.bits
        ),
        pytest.param(configured("config.json", dtype="bfloat16"), "--dtype float32", marks=pytest.mark.bits),
    ],
)
def test_a_bad_checkpoint_is_refused_and_the_old_one_goes_on(fleet, base, tmp_path, damage, cause):
    before = signed_answer(fleet)
    damage(bad := save_checkpoint(tmp_path / "bad", base, 7))
    message = refused(update_weights(fleet, bad))
    assert cause in message
    assert str(bad) in message
    assert signed_answer(fleet) == before


def test_an_update_can_be_taken_back_and_says_what_it_leaves_out(fleet, base, tmp_path):
    succeeded(update_weights(fleet, base))
    first = signed_answer(fleet, cache_salt="warm")
    (save_checkpoint(tmp_path, base, 8) / "chat_template.jinja").write_text("{{ messages[0].content }}")
    updated = succeeded(update_weights(fleet, tmp_path))
    assert "chat template differs" in updated["message"]
    second = signed_answer(fleet, cache_salt="warm")
    assert second == signed_answer(fleet)
    assert first[0] != second[0] == updated["system_fingerprint"]
    assert first[1] != second[1]
    succeeded(update_weights(fleet, base))
    assert signed_answer(fleet, cache_salt="warm") == first


@pytest.mark.parametrize(
    "path",
    ["/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/update_weights_from_disk", "/pause", "/resume"],
)
def test_an_update_needs_the_flag_and_the_operators_key(fleet, tiny_server, path):
    assert "--allow-runtime-updates" in refused(tiny_server.post(path, {}), 403)
    assert "first --api-key" in refused(
        fleet.http.post(path, headers={"Authorization": "Bearer tenant"}), 403
    )


def test_a_request_that_arrives_in_a_pause_gets_the_version_at_its_end(fleet, base, tmp_path):
    succeeded(load_adapter(fleet, "paused", write_adapter(tmp_path, base, 9)))
    succeeded(fleet.http.post("/pause", params={"mode": "keep", "clear_cache": "false"}))
    with ThreadPoolExecutor() as threads:
        held = threads.submit(signed_answer, fleet, model="paused")
        wait_until(held.running, "the request")
        loaded = succeeded(
            load_adapter(fleet, "paused", write_adapter(tmp_path, base, 10), load_inplace=True)
        )
        assert fleet.http.get("/is_paused").json() == {"is_paused": True}
        assert not held.done()
        succeeded(fleet.http.post("/resume"))
        assert held.result()[0] == loaded["system_fingerprint"]


@pytest.fixture
def resumed_afterwards(fleet):
    yield
    succeeded(fleet.http.post("/resume"))


def test_a_pause_that_waits_returns_once_running_requests_have_finished(fleet, resumed_afterwards):
    finished = fleet.status()["requests"]["finished"]
    stream = started(fleet, max_tokens=1000)
    assert succeeded(fleet.http.post("/pause", params={"mode": "wait"})) == {"status": "paused"}
    assert fleet.status()["requests"]["finished"] == finished + 1
    assert len(stream.answer().tokens) == 1000


def test_a_pause_that_aborts_ends_running_requests_and_holds_new_ones(fleet, resumed_afterwards):
    stream = started(fleet)
    succeeded(fleet.http.post("/pause", params={"mode": "abort"}))
    with pytest.raises(AssertionError, match="The operator has paused the server"):
        stream.answer()
    with ThreadPoolExecutor() as threads:
        held = threads.submit(signed_answer, fleet)
        fleet.wait_idle()
        succeeded(fleet.http.post("/pause", params={"mode": "wait"}))  # which does not wait for a held one
        assert not held.done()
        succeeded(fleet.http.post("/resume"))
        assert held.result() == signed_answer(fleet)


def test_a_pause_that_aborts_ends_a_request_whose_grammar_is_being_compiled(fleet, resumed_afterwards):
    slow = {"guided_choice": [f"{number} of many choices" for number in range(15_000)]}
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(fleet.http.post, "/v1/completions", json={"prompt": "Which?", **slow})
        time.sleep(0.05)
        succeeded(fleet.http.post("/pause", params={"mode": "abort"}))
        finished = fleet.status()["requests"]["finished"]
        succeeded(fleet.http.post("/pause", params={"mode": "wait"}))
        finished_in_the_pause = fleet.status()["requests"]["finished"] - finished
        succeeded(fleet.http.post("/resume"))
    assert not finished_in_the_pause
    assert reply.result().status_code in (503, 200)  # it was aborted, or came too late and was held


def test_a_trainer_reads_the_room_for_adapters(fleet, tiny_server):
    config = succeeded(fleet.http.get("/server_info"))["vllm_config"]
    assert config["lora_config"] == {"max_loras": 2, "max_lora_rank": 16}
    assert config["model_config"]["logprobs_mode"] == "processed_logprobs"
    assert succeeded(tiny_server.http.get("/server_info"))["vllm_config"]["lora_config"] is None


def test_a_candidate_set_holds_all_of_a_tokens_probability(fleet):
    sampling = {
        "n": 2,
        "max_tokens": 12,
        "top_k": 20,
        "top_p": 0.6,
        "seed": 1,
        "temperature": 0.5,
        "logprobs": 20,
    }
    reply = succeeded(
        fleet.post("/inference/v1/generate", {"token_ids": PROMPT, "sampling_params": sampling})
    )
    plain = succeeded(fleet.post("/v1/completions", sampling | {"prompt": PROMPT, "return_token_ids": True}))
    for choice, other in zip(reply["choices"], plain["choices"], strict=True):
        assert choice["token_ids"] == other["token_ids"]
        assert min(map(len, choice["sampling_mask"])) < 20
        for entry, candidates in zip(choice["logprobs"]["content"], choice["sampling_mask"], strict=True):
            assert entry["token_id"] in candidates
            assert [top["token_id"] for top in entry["top_logprobs"]] == candidates
            assert sum(math.exp(top["logprob"]) for top in entry["top_logprobs"]) == pytest.approx(
                1, abs=1e-5
            )
    unbounded = {"token_ids": PROMPT, "sampling_params": {"top_p": 0.5}}
    assert "top_k" in refused(fleet.post("/inference/v1/generate", unbounded))
