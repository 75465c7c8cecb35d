"""Whatever transformers loads, Baton loads with the same logits or refuses by name."""

import contextlib
import json
import logging
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model

from baton_config.settings import StartupError
from baton_engine import models
from baton_engine.checkpoint import tensor_files
from baton_engine.checkpoint.weights import Checkpoint
from baton_engine.loading.model_spec import ModelSpec
from baton_engine.settings import EngineSettings
from baton_kernels.graph import find_fields
from baton_kernels.weights import Weight
from benchmarks.testbed import checkpoints
from benchmarks.testbed.prompts import random_prompt
from tests.engine import driving
from tests.engine.families import CASES, EXPERTS, FULL, SLIDING, WINDOW

PROMPT = random_prompt(80)


def edit(folder, tensors=None, **fields):
    """Passing None for a tensor removes it."""
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    weights = load_file(folder / "model.safetensors") | (tensors or {})
    kept = {name: tensor.clone() for name, tensor in weights.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


def written(folder, case, **fields):
    family, usual = CASES[case]
    return checkpoints.write(folder, family, **usual | fields)


def answer(folder, **settings):
    return driving.generate(driving.load(folder, dtype="float32", **settings), [PROMPT])[0]


def weights_of(folder):
    settings = EngineSettings(cache_dir=folder.parent / "cache")
    config = ModelSpec.read(folder, settings).config
    with contextlib.ExitStack() as files:
        tensors = tensor_files.open_all(folder, settings.cache_folder, files)
        graph = models.trace(config, Checkpoint(folder, tensors, config))
        return [weight.read().tolist() for node in graph.nodes for weight in find_fields(Weight, node)]


def assert_matches_transformers(folder, original=None):
    assert driving.Oracle(original or folder).error(PROMPT, answer(folder)) < 0.001


def test_a_stored_head_wins_over_the_tie(tmp_path):
    assert_matches_transformers(edit(checkpoints.write(tmp_path, "llama"), tie_word_embeddings=True))


def test_a_stored_copy_of_the_embedding_is_the_same_model_as_a_tie(tmp_path):
    tied = driving.load(checkpoints.write(tmp_path, "llama", tie_word_embeddings=True)).fingerprint
    embedding = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]
    assert driving.load(edit(tmp_path, {"lm_head.weight": embedding})).fingerprint == tied


@pytest.mark.parametrize("saved", ["by save_model", "without its head"])
def test_a_tied_model_may_store_its_table_under_another_name(tmp_path, saved):
    tied = driving.load(checkpoints.write(tmp_path, "llama", tie_word_embeddings=True)).fingerprint
    model = driving.Oracle(tmp_path).model.bfloat16()
    save_model(model if saved == "by save_model" else model.model, tmp_path / "saved")
    (tmp_path / "saved").replace(tmp_path / "model.safetensors")
    assert "model.embed_tokens.weight" not in load_file(tmp_path / "model.safetensors")
    assert driving.load(tmp_path).fingerprint == tied
    with pytest.raises(StartupError, match="lack"):
        driving.load(tmp_path, hf_overrides={"tie_word_embeddings": False})


def test_mistral_follows_its_layer_types(tmp_path):
    checkpoints.write(tmp_path, "mistral", sliding_window=WINDOW, head_dim=16)
    assert_matches_transformers(edit(tmp_path, layer_types=[FULL, SLIDING]))


@pytest.mark.parametrize("family", ["qwen2", "mistral", "phi3"])
def test_a_key_that_the_family_does_not_read_changes_nothing(tmp_path, family):
    assert_matches_transformers(edit(checkpoints.write(tmp_path, family), attention_bias=True, mlp_bias=True))


@pytest.mark.parametrize(
    ("tensors", "fields", "message"),
    [
        (
            {"model.layers.0.self_attn.q_norm.weight": torch.ones(16)},
            {},
            r"layers\.0\.self_attn\.q_norm\.weight",
        ),
        ({"model.layers.1.mlp.up_proj.bias": torch.ones(112)}, {}, r"layers\.1\.mlp\.up_proj\.bias"),
        ({"model.language_model.norm.weight": torch.ones(64)}, {}, "two names for one tensor"),
        ({}, {"transformers_weights": "tuned.safetensors"}, "sets transformers_weights to 'tuned"),
        ({}, {"configuration_files": ["config.4.0.0.json"]}, "sets configuration_files"),
        ({}, {"num_hidden_layers": 1}, r"model\.layers\.1\..* and 6 more"),
        ({}, {"tie_word_embeddings": "false"}, "true or false for 'tie_word_embeddings'"),
        ({}, {"attention_bias": "false"}, "attention_bias"),
        ({}, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model.norm.weight": torch.ones(64).to(torch.int8)}, {}, r"model\.norm\.weight is I8"),
    ],
)
def test_what_would_be_dropped_or_misread_is_refused_by_name(tmp_path, tensors, fields, message):
    with pytest.raises(StartupError, match=message):
        driving.load(edit(checkpoints.write(tmp_path, "llama"), tensors, **fields))


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("llama 3", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("llama 3", "v_head.summary.weight"),
        ("glm-4.5", "model.layers.2.eh_proj.weight"),
        ("gemma 4 with shared KV", "model.layers.3.self_attn.k_proj.weight"),
    ],
)
def test_a_tensor_that_no_answer_depends_on_is_no_part_of_the_model(tmp_path, case, name):
    without = driving.load(written(tmp_path, case)).fingerprint
    assert driving.load(edit(tmp_path, {name: torch.ones(8)})).fingerprint == without


def test_an_override_may_keep_only_the_first_layers(tmp_path):
    checkpoints.write(tmp_path / "two", "llama")
    expected = answer(checkpoints.write(tmp_path / "one", "llama", num_hidden_layers=1))
    assert answer(tmp_path / "two", hf_overrides={"num_hidden_layers": 1}) == expected


@pytest.mark.parametrize(
    "overrides", [{"sliding_window": 5}, {"text_config": {"sliding_window": 5}}], ids=str
)
def test_an_override_reaches_the_text_part_of_a_multimodal_model(tmp_path, overrides):
    expected = answer(written(tmp_path / "narrow", "gemma 3 in gemma3", sliding_window=5))
    assert answer(written(tmp_path / "usual", "gemma 3 in gemma3"), hf_overrides=overrides) == expected


@pytest.mark.parametrize("case", ["mixtral", "qwen3 with experts", "minimax-m2", "ministral 3 in mistral3"])
def test_tensors_may_have_the_names_that_transformers_uses_in_memory(tmp_path, case):
    expected = answer(written(tmp_path / "published", case))
    driving.Oracle(tmp_path / "published").model.save_pretrained(tmp_path / "new", save_original_format=False)
    assert answer(tmp_path / "new") == expected


@pytest.mark.parametrize("block", [[32, 40], None], ids=["by block", "by tensor"])
def test_fp8_weights_load_as_their_products(tmp_path, block):
    plain = checkpoints.write(tmp_path / "plain", "minimax_m2", dtype="float32", **EXPERTS)
    quantized, stored, products = shutil.copytree(plain, tmp_path / "fp8"), {}, {}
    for name, weight in load_file(plain / "model.safetensors").items():
        if "_proj" in name or ".experts." in name:
            (rows, columns), (height, width) = weight.shape, block or weight.shape
            grid = (-(-rows // height), -(-columns // width))
            scales = torch.linspace(0.003, 0.02, grid[0] * grid[1]).reshape(grid)
            spread = torch.kron(scales, torch.ones(height, width))[:rows, :columns]
            codes = (weight / spread).to(torch.float8_e4m3fn)
            stored |= {name: codes, f"{name}_scale_inv": scales if block else scales.squeeze()}
            stored[name.replace("weight", "activation_scale")] = torch.tensor(0.1)
            products[name] = codes.float() * spread
    edit(quantized, stored, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    assert_matches_transformers(quantized, edit(plain, products))


def test_mxfp4_experts_load_as_transformers_unpacks_them(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain, generator = written(tmp_path / "plain", "gpt-oss"), torch.Generator().manual_seed(0)
    quantized, stored, unpacked = shutil.copytree(plain, tmp_path / "mxfp4"), {}, {}
    for name, weight in load_file(plain / "model.safetensors").items():
        if weight.dim() == 3:
            groups = len(weight), weight.shape[2], weight.shape[1] // 32
            codes = torch.randint(256, (*groups, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(121, 124, groups, dtype=torch.uint8, generator=generator)
            stored |= {name: None, f"{name}_blocks": codes, f"{name}_scales": scales}
            unpacked[name] = convert_moe_packed_tensors(codes, scales).contiguous()
    edit(quantized, stored, quantization_config={"quant_method": "mxfp4"})
    assert weights_of(quantized) == weights_of(edit(plain, unpacked))


@pytest.fixture
def when_packing(caplog):
    class Trigger(logging.Handler):
        def emit(self, record):
            while actions:
                actions.pop()()

    actions, logger, trigger = [], logging.getLogger("baton_kernels.cpu.weight_file"), Trigger()
    caplog.set_level(logging.INFO, logger.name)
    logger.addHandler(trigger)
    yield actions.append
    logger.removeHandler(trigger)
    assert not actions


def test_a_file_that_replaces_the_weights_during_packing_is_not_loaded(tmp_path, when_packing):
    first, second = (checkpoints.write(tmp_path / str(seed), "llama", seed=seed) for seed in (1, 2))
    expected = driving.load(first, cache_dir=tmp_path / "one")
    when_packing(lambda: (second / "model.safetensors").rename(first / "model.safetensors"))
    engine = driving.load(first, cache_dir=tmp_path / "other")
    assert engine.fingerprint == expected.fingerprint
    assert driving.generate(engine, [PROMPT]) == driving.generate(expected, [PROMPT])
    assert driving.load(first, cache_dir=tmp_path / "other").fingerprint != expected.fingerprint


def test_a_file_that_is_overwritten_during_packing_stops_the_start(tmp_path, when_packing):
    first, second = (checkpoints.write(tmp_path / str(seed), "llama", seed=seed) for seed in (1, 2))
    os.utime(first / "model.safetensors", (0, 0))
    when_packing(lambda: shutil.copyfile(second / "model.safetensors", first / "model.safetensors"))
    with pytest.raises(StartupError, match="changed while it was being read"):
        driving.load(first, cache_dir=tmp_path / "cache")
    assert [path.suffix for path in (tmp_path / "cache" / "weights").iterdir()] == [".lock"]


def test_damaged_memos_in_the_cache_folder_are_recomputed(tmp_path):
    folder, cache = checkpoints.write(tmp_path / "model", "llama"), tmp_path / "cache"
    expected = driving.load(folder, cache_dir=cache).fingerprint
    notes = [*(cache / "digests").iterdir(), *(cache / "configs").iterdir()]
    assert len(notes) == 2
    for damage in (lambda text: text.replace("6", "7"), lambda text: text[:-9], lambda text: "ab" * 32):
        for note in notes:
            note.write_text(damage(note.read_text()))
        assert driving.load(folder, cache_dir=cache).fingerprint == expected


@pytest.mark.parametrize("content", [b"", b"\xff" * 100])
def test_a_start_survives_damage_to_every_file_in_the_cache_folder(tmp_path, content):
    folder, cache = checkpoints.write(tmp_path / "model", "llama"), tmp_path / "cache"
    expected = answer(folder, cache_dir=cache)
    damaged = shutil.copytree(cache, tmp_path / "damaged")  # the first engine may still map its own
    assert {path.name for path in damaged.iterdir()} >= {"configs", "digests", "weights"}
    for path in damaged.glob("*/*"):
        path.write_bytes(content)
    assert answer(folder, cache_dir=damaged) == expected
