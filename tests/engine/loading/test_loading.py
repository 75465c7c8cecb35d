"""What stops a load, and what a fingerprint covers."""

import json
import math
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton_config.settings import StartupError
from baton_wire.metadata import differences
from benchmarks.testbed import checkpoints
from benchmarks.testbed.prompts import random_prompt
from tests.engine import driving


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hf_overrides": {"model_type": "gpt2"}}, "type 'gpt2'.*llama"),
        ({"hf_overrides": {"quantization_config": {"quant_method": "hqq"}}}, "quantized with 'hqq'"),
        ({"hf_overrides": {"hidden_act": "gelu"}}, "hidden_act is 'gelu'"),
        ({"hf_overrides": {"hidden_size": "64"}}, "'hidden_size'.*'64'"),
        ({"hf_overrides": {"num_hidden_layers": 3}}, "lack model.layers.2"),
        ({"hf_overrides": {"intermediate_size": 100}}, r"shape \(112, 64\)"),
        ({"max_model_len": 9000}, "9,000, but this model allows 8,192"),
        ({"max_model_len": 8000, "kv_cache_memory": 2**20}, "Raise --kv-cache-memory to 2MiB"),
        ({"cpu_isa": "abacus"}, "cannot run --cpu-isa abacus"),
    ],
)
def test_what_cannot_run_is_refused_by_name(original, settings, message):
    with pytest.raises(StartupError, match=message):
        driving.load(original, **settings)


@pytest.mark.parametrize(
    ("name", "message"), [("model.safetensors", "Download"), ("config.json", "valid JSON")]
)
def test_a_cut_file_is_named(folder, name, message):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(StartupError, match=f"{name}.*{message}"):
        driving.load(folder)


@pytest.mark.parametrize("shift", [-2, 2, 2**30])
def test_a_tensor_in_the_wrong_place_is_refused_by_name(folder, shift):
    data = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    moved = header["model.layers.0.mlp.up_proj.weight"]
    moved["data_offsets"] = [at + shift for at in moved["data_offsets"]]
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    with pytest.raises(StartupError, match=r"model\.safetensors: .*offset for tensor .model\.layers\.0"):
        driving.load(folder)


def test_a_file_that_transformers_would_apply_is_refused_by_name(folder):
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"fast_tokenizer_files": ["tokenizer.4.0.0.json"]})
    )
    with pytest.raises(StartupError, match="fast_tokenizer_files"):
        driving.load(folder)


def test_the_context_never_exceeds_the_pool(original):
    assert driving.load(original, kv_cache_memory=2**20).spec.context_limit == 4096


def test_the_fingerprint_ignores_how_and_where_a_model_is_saved(original, tmp_path):
    config = checkpoints.write(tmp_path, "llama", shard="100KB") / "config.json"
    text = json.dumps(json.loads(config.read_text()) | {"_name_or_path": "other"}, indent=1)
    config.write_text(text, encoding="utf-8-sig", newline="\r\n")
    other = driving.load(tmp_path, threads=1, max_num_batched_tokens=7, max_model_len=99, speculation=False)
    assert other.fingerprint == driving.load(original).fingerprint


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"hf_overrides": {"rms_norm_eps": 0.1}}, "model"),
        ({"hf_overrides": {"hidden_act": "gelu_new"}}, "model"),
        ({"hf_overrides": {"rope_theta": 9.0}}, "rope.frequencies"),
        ({"kv_cache_dtype": "int8"}, "kv_format.dtype"),
        ({"block_size": 32}, "kv_format.block_size"),
        ({"dtype": "float32"}, "numerics.dtype"),
        ({"quantization": "int8"}, "numerics.quantization"),
        ({"backend": "reference"}, "numerics.backend"),
    ],
)
def test_the_fingerprint_covers_whatever_changes_the_kv(original, settings, field):
    found = differences(driving.load(original, **settings).fingerprint, driving.load(original).fingerprint)
    assert field in [mismatch.field for mismatch in found]


@pytest.mark.parametrize("kv", ["auto", "fp8", "fp8_e5m2", "int8"])
def test_a_sequence_that_turns_nan_fails_alone_and_is_never_cached(folder, kv):
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][7] = torch.nan
    save_file(weights, folder / "model.safetensors")
    engine, sound, poisoned = (
        driving.load(folder, kv_cache_dtype=kv),
        random_prompt(40),
        [7, *random_prompt(50)],
    )
    alone = driving.generate(engine, [sound], salt="alone")
    for attempt in range(2):
        failure, *beside = driving.generate(engine, [poisoned, sound])
        assert (failure.code, beside) == ("not_finite", alone)
        assert engine.counters["cached_tokens"] == 32 * attempt


def test_the_engine_needs_no_sockets_and_on_a_cpu_neither_torch_nor_transformers(original, tmp_path):
    script = f"""
import pathlib, sys
from baton_engine.loading import loader
from baton_engine import settings
chosen = settings.EngineSettings(backend="cpu", cache_dir=pathlib.Path({str(tmp_path)!r}))
print(loader.load(pathlib.Path({str(original)!r}), chosen).fingerprint.digest, *sys.modules)
"""
    fingerprint, *imported = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert not {"zmq", "pydantic", "msgspec", "torch", "transformers"} & set(imported)
    assert fingerprint == driving.load(original).fingerprint.digest


def test_an_idle_engine_readies_memory_and_spoils_no_cached_block(original):
    engine, prompts = driving.load(original, kv_cache_memory=2**24), [random_prompt(70)]
    cold = driving.generate(engine, prompts)
    assert 1 <= len(list(iter(lambda: engine.step().idle_seconds, math.inf))) <= 8
    assert driving.generate(engine, prompts) == cold
    assert engine.counters["cached_tokens"] == 64
