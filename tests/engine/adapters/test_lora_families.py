"""Every family and format of weights runs PEFT's adapters, with no line of its own for them."""

import contextlib
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from baton_engine.loading.model_spec import ModelSpec
from baton_engine.settings import EngineSettings, LoraSettings
from baton_kernels import ops
from baton_kernels.backend import LowRank
from benchmarks.testbed import checkpoints
from benchmarks.testbed.prompts import random_prompt
from tests import gguf_files
from tests.engine import driving, lora
from tests.engine.checkpoint.test_checkpoints import edit, written
from tests.engine.checkpoint.test_quantized import quantize
from tests.engine.families import CASES
from tests.engine.quantized import FORMATS

PROMPT = random_prompt(45)


def deferring(cases, usual):
    return [pytest.param(case, marks=[] if case in usual else [pytest.mark.bits]) for case in cases]


def assert_as_peft(engine, folder, base):
    adapted, plain = lora.generate(engine, [(PROMPT, lora.read(folder, engine)), (PROMPT, None)])
    peft = lora.oracle(folder, base)
    assert peft.error(PROMPT, adapted) < 0.001
    assert peft.error(PROMPT, plain) > 0.1


@pytest.mark.parametrize("case", deferring(CASES, ["phi-4-mini", "qwen3.5 in qwen3_5"]))
def test_it_is_within_a_thousandth_of_peft(case, tmp_path):
    base = written(tmp_path / "base", case)
    assert_as_peft(lora.load(base, dtype="float32"), lora.write(tmp_path / "adapter", base), base)


@pytest.mark.parametrize("case", deferring(CASES, ["llama 3"]))
def test_rows_without_an_adapter_keep_their_bits_and_the_fingerprint(case, tmp_path):
    base = written(tmp_path, case)
    for quantization in ("none", "int8", "int4"):
        engine, without_slots = (load(base, quantization=quantization) for load in (lora.load, driving.load))
        assert engine.fingerprint == without_slots.fingerprint
        adapted = PROMPT, lora.seeded(engine.adapter_layout, 1)
        expected = lora.generate(engine, [adapted]) + lora.generate(without_slots, [(PROMPT, None)])
        engine.reset_prefix_cache()
        assert lora.generate(engine, [adapted, (PROMPT, None)]) == expected
        assert expected[0] != expected[1]


def test_a_gguf_file_takes_the_adapter_of_the_checkpoint_that_it_was_made_from(tmp_path):
    file = gguf_files.save(tmp_path / "model.gguf", *gguf_files.contents(base := tmp_path / "base"))
    engine = lora.load(gguf_files.folder(file), dtype="float32")
    assert_as_peft(engine, lora.write(tmp_path / "adapter", base), base)


def tile_value_heads(name, tensor):
    """Two key heads of 32 have three value heads of 8 each."""

    def tiled(rows):
        return rows.unflatten(0, (2, 3, -1)).transpose(0, 1).flatten(0, 2)

    if "in_proj_qkv" in name or "conv1d" in name:
        return {name: torch.cat([tensor[:128], tiled(tensor[128:])])}
    if "linear_attn.out_proj" in name:
        return {name: tiled(tensor.T).T.contiguous()}
    return {name: tiled(tensor)} if "linear_attn" in name and "norm" not in name else {}


def sort_qkvz(name, tensor):
    if "in_proj_qkvz" not in name:
        return {}
    *qkv, z = (part.flatten(0, 1) for part in tensor.unflatten(0, (2, -1)).split([32, 32, 80, 80], 1))
    return {name: None, name.replace("qkvz", "qkv"): torch.cat(qkv), name.replace("qkvz", "z"): z}


def split_shared_mlp(name, tensor):
    if "shared_mlp.input_linear" not in name:
        return {}
    halves = zip(("gate_proj", "up_proj"), tensor.chunk(2), strict=True)
    return {name: None} | {name.replace("input_linear", own): half for own, half in halves}


@pytest.mark.bits
@pytest.mark.parametrize(
    ("case", "convert", "fields", "converted_fields"),
    [
        (
            "qwen3.5 with experts",
            tile_value_heads,
            {"linear_num_value_heads": 6, "linear_value_head_dim": 8},
            {"tiled_value_heads": True},
        ),
        ("qwen3-next", sort_qkvz, {}, {}),
        ("granite 4", split_shared_mlp, {}, {}),
    ],
)
def test_it_follows_what_llama_cpp_does_to_a_hybrids_matrices(
    case, convert, fields, converted_fields, tmp_path
):
    base, changes = written(tmp_path / "base", case, **fields), {}
    for name, tensor in load_file(base / "model.safetensors").items():
        changes |= convert(name, tensor)
    assert changes
    converted = edit(shutil.copytree(base, tmp_path / "converted"), changes, **converted_fields)
    assert_as_peft(lora.load(converted, dtype="float32"), lora.write(tmp_path / "adapter", base), base)


@pytest.mark.parametrize("kind", deferring(["int4", "gguf", *FORMATS], ["int4", "gguf"]))
def test_an_adapter_lines_up_with_quantized_weights(kind, tmp_path, cache_folder):
    """An adapter whose product is each module's own weight must give each `Lora` op its `Linear`'s weight."""
    plain, folder = tmp_path / "plain", tmp_path / "quantized"
    settings = EngineSettings(cache_dir=cache_folder, quantization="int4" if kind == "int4" else "none")
    if kind == "gguf":
        types = {"blk.0.attn_v.weight": "Q8_0"}  # so that this layer's q, k and v are not one matmul
        file = gguf_files.save(folder, *gguf_files.contents(plain), lambda name: types.get(name, "Q5_1"))
        folder, values = gguf_files.folder(file), {}
    else:
        checkpoints.write(plain, "llama", intermediate_size=128, dtype="float32")
        folder, values = (plain, {}) if kind == "int4" else (folder, quantize(plain, folder, *FORMATS[kind]))
    weights = load_file(plain / "model.safetensors") | values
    with contextlib.ExitStack() as files:
        graph, layout = ModelSpec.read(folder, settings, files).graph_with(LoraSettings(True, 1, 128))
        adapter = layout.fit(
            {
                name: LowRank(np.eye(inputs, dtype=np.float32), weights[f"{name}.weight"].float().numpy())
                for name, (_, inputs) in layout.shapes.items()
            }
        )
        loras = [node for node in graph.nodes if isinstance(node, ops.Lora)]
        assert len(loras) == sum(isinstance(node, ops.Linear) for node in graph.nodes)
        for node in loras:
            (a, b), weight = adapter.matrices[node.target], node.onto.projection.weight.read()
            # Four bits move a row by about a tenth of its length, and another row is 1.4 lengths away.
            assert (np.linalg.norm(b @ a - weight, axis=1) < 0.3 * np.linalg.norm(weight, axis=1)).all()
    engine = lora.load(folder, quantization=settings.quantization)
    adapted, without = lora.generate(
        engine, [(PROMPT, lora.seeded(engine.adapter_layout, 1)), (PROMPT, None)]
    )
    assert (
        adapted
        != without
        == lora.generate(driving.load(folder, quantization=settings.quantization), [(PROMPT, None)])[0]
    )
