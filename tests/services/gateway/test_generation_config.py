import json
import re
import shutil

import pytest
import transformers

from baton_config.settings import StartupError
from baton_engine.checkpoint.gguf import tokenizer as gguf_tokenizer
from baton_gateway.generation_config import GenerationConfig, read_generation_config
from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from baton_wire.sockets import Address
from tests.services.gateway.scripted import ScriptedWorker, gateway_for


def read(folder, values):
    (folder / "generation_config.json").write_text(json.dumps(values))
    return read_generation_config(folder)


def model_with(source, folder, values):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    read(folder, values)
    return load_model(folder, "m", GatewaySettings())


@pytest.mark.parametrize(
    "values",
    [
        {"num_beams": 4},
        {"no_repeat_ngram_size": 3},
        {"begin_suppress_tokens": [5]},
        {"bad_words_ids": [[5, 6]]},
        {"sequence_bias": [[[5], 2.0]]},
        {"forced_bos_token_id": 0},
        {"min_new_tokens": 5},
        {"assistant_ensemble_weight": 0.5},
        {"sampler_of_next_year": 1},
    ],
    ids=str,
)
def test_a_key_that_cannot_be_honoured_stops_the_start_by_name(tmp_path, values):
    with pytest.raises(StartupError, match=next(iter(values))):
        read(tmp_path, values)


def test_keys_that_change_nothing_are_taken(tmp_path):
    written = transformers.GenerationConfig._get_default_generation_params()
    notes = {"_from_model_config": True, "transformers_version": "5.0", "cache_implementation": "hybrid"}
    values = written | notes | {"bos_token_id": 1, "max_new_tokens": 2048, "do_sample": True}
    assert read(tmp_path, values) == GenerationConfig(top_k=50)


def test_a_model_that_does_not_sample_is_greedy_by_default(tmp_path):
    assert read(tmp_path, {"do_sample": False, "temperature": 0.6}).temperature == 0


def test_the_models_stop_strings_end_an_answer(tiny_llama, tmp_path):
    model, worker = model_with(tiny_llama, tmp_path, {"stop_strings": [" two"]}), ScriptedWorker()
    worker.says = model.tokenizer.encode("one two three", add_special_tokens=False)
    with gateway_for(model, [worker]) as gateway:
        assert gateway.complete().json()["choices"][0]["text"] == "one"
        assert gateway.complete(ignore_eos=True).json()["choices"][0]["text"] == "one two three"


def test_suppressed_tokens_are_never_drawn_and_raw_logprobs_stay_raw(tiny_server, tiny_llama, tmp_path):
    asked = {"prompt": [5, 6, 7], "temperature": 0, "max_tokens": 1, "logprobs": 3}
    asked |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    plain = tiny_server.post("/v1/completions", asked).json()
    (top,) = plain["choices"][0]["logprobs"]["top_logprobs"]
    first, second, third = (int(name.removeprefix("token_id:")) for name in top)
    usual = json.loads((tiny_llama / "generation_config.json").read_text())
    masks = {"suppress_tokens": [first, 10**7], "bad_words_ids": [[second]]}
    model = model_with(tiny_llama, tmp_path, usual | masks)
    with gateway_for(
        model, [], names=[Address.parse(tiny_server.decodes[0].address)], ready=False
    ) as gateway:
        masked = gateway.complete(**asked, logit_bias={first: 100}).json()
    assert masked["choices"][0]["token_ids"] == [third]
    assert masked["choices"][0]["logprobs"]["top_logprobs"] == [top]
    assert masked["system_fingerprint"] != plain["system_fingerprint"]


def test_a_gguf_files_sampling_keys_are_honoured_or_refused(tmp_path):
    def read_gguf(more):
        metadata = {
            "general.architecture": "llama",
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "gpt-2",
            "tokenizer.ggml.tokens": ["a", "b"],
            "tokenizer.ggml.merges": [],
        }
        return read(tmp_path, gguf_tokenizer.files(metadata | more)["generation_config.json"])

    idle = {"general.sampling.mirostat": 0, "general.sampling.penalty_last_n": 64}
    assert read_gguf(idle | {"tokenizer.ggml.suppress_tokens": [1]}).masked_tokens == [1]
    assert 0 in read_gguf(idle | {"tokenizer.ggml.eos_token_ids": [0]}).eos_tokens
    with pytest.raises(StartupError, match=re.escape("general.sampling.xtc_probability")):
        read_gguf({"general.sampling.xtc_probability": 0.5})
