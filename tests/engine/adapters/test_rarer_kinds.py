"""Adapters on routed experts and embeddings, replaced modules and trained tokens, which need room."""

import math
import threading

import msgpack
import numpy as np
import pytest
import torch

from baton_engine.adapters.adapter import AdapterError, flatten, unflatten
from baton_engine.settings import EngineSettings, LoraSettings
from baton_kernels import sharding
from benchmarks.testbed import checkpoints
from benchmarks.testbed.answers import at_once
from tests import gguf_files
from tests.engine import driving, lora
from tests.engine.adapters.test_lora_families import PROMPT, assert_as_peft, deferring
from tests.engine.adapters.test_peft_files import edit
from tests.engine.checkpoint.test_checkpoints import written
from tests.engine.checkpoint.test_quantized import quantize
from tests.engine.families import CASES, EXPERTS
from tests.engine.quantized import FORMATS
from tests.engine.ranks.test_sharding import Threads, load, two_steps

TOKENS = [PROMPT[7], PROMPT[2], 999]
OPTIONS = {
    "embeddings": {"target_modules": ["embed_tokens"]},
    "tied embeddings": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "own embeddings": {"modules_to_save": ["embed_tokens"]},
    "own tied embeddings": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "own embeddings and head": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "own norms": {"modules_to_save": ["norm", "input_layernorm"]},
    "tokens": {"trainable_token_indices": TOKENS},
    "tokens by module": {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": TOKENS[:2]}},
}


@pytest.fixture(
    scope="module", params=[True, pytest.param(False, marks=pytest.mark.bits)], ids=["tied", "untied"]
)
def base(request, tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("base"), "llama", tie_word_embeddings=request.param)


@pytest.fixture(scope="module")
def engine(base):
    return lora.load(base, dtype="float32", room=lora.EVERY_KIND)


def saved(folder, base, option):
    return lora.write(folder, base, **{"target_modules": ["q_proj"]} | OPTIONS[option])


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_means_what_it_does_in_peft(base, engine, tmp_path, option):
    assert_as_peft(engine, saved(tmp_path, base, option), base)


@pytest.mark.parametrize("case", deferring(CASES, ["gpt-oss"]))
def test_every_family_is_within_a_thousandth_of_peft(case, tmp_path):
    base = written(tmp_path / "base", case)
    engine = lora.load(base, dtype="float32", room=lora.EVERY_KIND)
    assert_as_peft(engine, lora.write_every_kind(tmp_path / "adapter", base), base)


@pytest.mark.bits
@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]},
        {"target_modules": [], "target_parameters": ["gate_up_proj"], "alpha_pattern": {"gate_up_proj": 11}},
    ],
    ids=str,
)
def test_the_options_for_experts_mean_what_they_do_in_peft(config, tmp_path):
    base = written(tmp_path / "base", "qwen3 with experts")
    engine = lora.load(base, dtype="float32", room=lora.EVERY_KIND)
    assert_as_peft(engine, lora.write(tmp_path / "adapter", base, **config), base)


@pytest.mark.bits
def test_an_adapter_with_a_module_for_each_expert_is_read_as_peft_converts_it(tmp_path):
    base = written(tmp_path / "base", "mixtral")
    engine = lora.load(base, dtype="float32", room=lora.EVERY_KIND)
    per_expert = {}
    for name, (outputs, inputs) in engine.adapter_layout.shapes.items():
        for own, old in {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}.items():
            module = name.replace(own, old).replace(".mlp.", ".block_sparse_moe.")
            for half, shape in {"A": (4, inputs), "B": (outputs, 4)}.items() if own in name else ():
                values = checkpoints.noise(name + half, shape) * 0.5 / math.sqrt(shape[1])
                per_expert[f"base_model.model.{module}.lora_{half}.weight"] = torch.tensor(values)
    folder = lora.write(tmp_path / "adapter", base, target_modules=["q_proj"])
    edit(folder, lambda _: per_expert, target_modules=["w1", "w2", "w3"])
    assert_as_peft(engine, folder, base)


@pytest.mark.bits
def test_a_gguf_file_takes_every_kind(tmp_path):
    file = gguf_files.save(tmp_path / "model.gguf", *gguf_files.contents(base := tmp_path / "base"))
    engine = lora.load(gguf_files.folder(file), dtype="float32", room=lora.EVERY_KIND)
    folder = lora.write_every_kind(tmp_path / "adapter", base)
    edit(folder, lambda tensors: {name: own for name, own in tensors.items() if "base_layer" not in name})
    assert_as_peft(engine, folder, base)


@pytest.mark.bits
@pytest.mark.parametrize("kind", FORMATS)
def test_a_quantized_checkpoint_takes_the_adapter_of_the_plain_one(kind, tmp_path):
    plain = checkpoints.write(tmp_path / "plain", "mixtral", **EXPERTS | {"intermediate_size": 128})
    quantize(plain, folder := tmp_path / "quantized", *FORMATS[kind])
    saved = lora.write_every_kind(tmp_path / "adapter", plain)
    expected, engine = (lora.load(each, room=lora.EVERY_KIND) for each in (plain, folder))
    adapter = lora.read(saved, engine)
    np.testing.assert_equal(adapter.matrices, lora.read(saved, expected).matrices)
    adapted, without = lora.generate(engine, [(PROMPT, adapter), (PROMPT, None)])
    assert adapted != without == lora.generate(driving.load(folder), [(PROMPT, None)])[0]


@pytest.mark.parametrize("case", deferring(CASES, ["qwen3 with experts"]))
def test_room_for_them_changes_no_bit_of_other_rows(case, tmp_path):
    base = written(tmp_path, case)
    for quantization in ("none", "int8", "int4"):
        engine = lora.load(base, 3, room=lora.EVERY_KIND, quantization=quantization)
        plain = lora.load(base, quantization=quantization)
        assert engine.fingerprint == plain.fingerprint
        rare = PROMPT, lora.seeded(engine.adapter_layout, 1)
        usual = [(PROMPT, lora.seeded(own.adapter_layout, 2, only="_attn.o")) for own in (engine, plain)]
        expected = lora.generate(engine, [rare]) + lora.generate(plain, [usual[1], (PROMPT, None)])
        engine.reset_prefix_cache()
        assert lora.generate(engine, [rare, usual[0], (PROMPT, None)]) == expected
        assert expected[0] != expected[2]


@pytest.mark.parametrize("case", deferring(CASES, ["gpt-oss"]))
def test_their_bits_do_not_depend_on_the_ranks(case, tmp_path, cache_folder, monkeypatch):
    monkeypatch.setattr(sharding, "_SMALLEST_DIVIDED", 0)
    folder, room = written(tmp_path, case), LoraSettings(True, **lora.EVERY_KIND)
    for size, quantization in (2, "none"), (3, "int4"):
        sizes = {"kv_cache_memory": 2**24, "threads": 1, "quantization": quantization}
        settings = EngineSettings(cache_dir=cache_folder, backend="cpu", lora=room, **sizes)
        shared = [None] * size, threading.Barrier(size, timeout=20)
        ranks = [load(folder, settings, Threads(rank, *shared)) for rank in range(size)]
        expected, _ = two_steps(load(folder, settings))
        assert [result for result, _ in at_once(two_steps, ranks)] == [expected] * size


def test_every_kind_survives_the_message_to_other_ranks(engine):
    parts = lora.seeded(engine.adapter_layout, 1).matrices
    message = msgpack.packb(flatten(parts), default=lambda array: array.tobytes())
    np.testing.assert_equal(unflatten(msgpack.unpackb(message)), parts)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("embeddings", "--enable-lora-embeddings"),
        ("own norms", "--enable-lora-norms"),
        ("tokens", "--max-lora-trained-tokens is 0. Raise that to 3"),
        ("own embeddings", "--max-lora-trained-tokens is 0. Raise that to 1000"),
    ],
)
def test_a_refusal_names_the_setting_that_makes_room(base, tmp_path, option, message):
    with pytest.raises(AdapterError, match=message):
        lora.read(saved(tmp_path, base, option), lora.load(base))


@pytest.mark.parametrize(
    ("option", "tensors", "fields", "message"),
    [
        ("tokens", {}, {"trainable_token_indices": [1, 2, 1000]}, "cannot resize"),
        ("tokens", {}, {"trainable_token_indices": [1, 2, 2]}, "repeat"),
        ("tokens", {}, {"trainable_token_indices": [1, 2]}, "have the shape"),
        ("tokens", {}, {"trainable_token_indices": None}, "does not name"),
        ("own embeddings", {"model.embed_tokens.weight": torch.ones(1002, 64)}, {}, "cannot resize"),
        ("own norms", {"model.norm.weight": torch.full((64,), torch.inf)}, {}, "NaN or infinity"),
        ("own norms", {"model.norm.weight": None}, {}, "no weights for model.norm"),
        (
            "own norms",
            {"model.layers.0.mlp.up_proj.weight": torch.ones(4, 64)},
            {"modules_to_save": ["norm", "up_proj"]},
            "replaces only embeddings",
        ),
    ],
)
def test_what_does_not_fit_is_refused_by_name(base, engine, tmp_path, option, tensors, fields, message):
    changes = {f"base_model.model.{name}": own for name, own in tensors.items()}
    with pytest.raises(AdapterError, match=message):
        lora.read(edit(saved(tmp_path, base, option), lambda own: own | changes, **fields), engine)
