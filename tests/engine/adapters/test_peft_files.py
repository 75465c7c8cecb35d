"""An adapter's files are read as PEFT reads them, and what cannot be applied is refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton_engine.adapters.adapter import AdapterError
from baton_engine.adapters.peft_files import WEIGHTS
from benchmarks.testbed import checkpoints
from benchmarks.testbed.prompts import random_prompt
from tests.engine import lora
from tests.engine.checkpoint.test_checkpoints import written

PROMPT = random_prompt(20)
QUERIES = "base_model.model.model.layers.1.self_attn.q_proj"
HEAD_COPY = "base_model.model.lm_head.base_layer.weight"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("base"), "llama", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def engine(base):
    return lora.load(base, dtype="float32")


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    return lora.write(tmp_path_factory.mktemp("saved"), base, target_modules=["q_proj", "v_proj", "lm_head"])


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


def edit(folder, change=lambda tensors: tensors, **fields):
    """A tensor that `change` sets to None is removed."""
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    tensors = change(load_file(folder / WEIGHTS))
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, folder / WEIGHTS)
    return folder


@pytest.mark.parametrize(
    "config",
    [
        {
            "use_rslora": True,
            "rank_pattern": {"k_proj": 7, r"1\.mlp\..*": 2, "^model.layers.1.mlp.up_proj": 3},
        },
        {"alpha_pattern": {"layers.0.self_attn.v_proj": 20, "v_proj": 1, "proj": 99}},
        {
            "target_modules": "all-linear",
            "exclude_modules": ["0.mlp.up_proj"],
            "init_lora_weights": "gaussian",
        },
        {"target_modules": r".*\.0\..*[kv]_proj|lm_head"},
        {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": 1, "lora_dropout": 0.5},
        {"target_modules": ["v_proj"], "layers_to_transform": [0], "layers_pattern": "layers"},
        {"target_modules": ["o_proj"], "save_embedding_layers": True},
    ],
    ids=lambda config: " ".join(config),
)
def test_its_options_mean_what_they_do_in_peft(base, engine, tmp_path, config):
    lora.write(tmp_path, base, **config)
    (picks,) = lora.generate(engine, [(PROMPT, lora.read(tmp_path, engine))], max_tokens=2)
    assert lora.oracle(tmp_path, base).error(PROMPT, picks) < 0.001


def test_its_digest_follows_its_numbers_and_not_how_they_were_saved(engine, saved, folder):
    def digest(*change, **fields):
        return lora.read(edit(folder, *change, **fields), engine).digest

    def renamed(old, new):
        return lambda tensors: {name.replace(old, new): each for name, each in tensors.items()}

    first = lora.read(saved, engine).digest
    assert digest(base_model_name_or_path="elsewhere", a_later_option=None) == first
    assert digest(renamed("model.layers.", "model.language_model.layers.")) == first
    assert digest(renamed("base_model.model.model.language_model.", "language_model.model.")) == first
    with_tower = digest(lambda tensors: tensors | {"vision_tower.q_proj.lora_A.weight": torch.ones(4, 9)})
    assert lora.read(folder, engine).adapts_tower and not lora.read(saved, engine).adapts_tower
    rescaled = digest(lora_alpha=7)
    rounded = digest(lambda tensors: {name: each.bfloat16() for name, each in tensors.items()})
    assert len({first, with_tower, rescaled, rounded}) == 4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"use_dora": True}, "use_dora to True, and Baton does not apply DoRA"),
        ({"bias": "all"}, "trained biases"),
        ({"lora_bias": True}, "trained biases"),
        ({"modules_to_save": ["norm"]}, "no weights for .*norm, which its config replaces"),
        ({"trainable_token_indices": [0]}, "no weights for model.embed_tokens"),
        ({"trainable_token_indices": [-1]}, "damaged: trainable_token_indices"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the base model"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"a_later_option": 1}, "a_later_option"),
        ({"peft_type": "IA3", "feedforward_modules": ["w"]}, "other kinds of adapter"),
        ({"peft_type": None}, "no peft_type"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"lora_alpha": "16"}, "damaged: lora_alpha is '16'"),
        ({"lora_alpha": float("nan")}, "damaged: lora_alpha"),
        ({"rank_pattern": {"(": 4}}, "damaged pattern"),
        ({"r": 0}, "rank 0, and its matrices have 4"),
        ({"target_modules": ["q_proj", "lm_head"]}, "does not target model.layers.0.self_attn.v_proj"),
        ({"layers_to_transform": [0]}, "does not target model.layers.1"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(engine, folder, fields, message):
    with pytest.raises(AdapterError, match=message):
        lora.read(edit(folder, **fields), engine)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{QUERIES}.lora_B.weight": None}, r"lacks .*q_proj\.lora_B"),
        (
            {f"{QUERIES}.lora_{half}.weight": None for half in "AB"},
            "no matrices for model.layers.1.self_attn.q",
        ),
        ({f"{QUERIES}.lora_A.weight": torch.ones(4, 65)}, "has 64 inputs and 64 outputs"),
        ({f"{QUERIES}.lora_A.weight": torch.ones(4)}, "have the shapes"),
        ({f"{QUERIES}.lora_A.weight": torch.full((4, 64), torch.nan)}, "NaN"),
        ({f"{QUERIES}.lora_A.weight": torch.ones(4, 64, dtype=torch.int32)}, "is I32"),
        ({f"{QUERIES}.lora_magnitude_vector": torch.ones(64)}, "lora_magnitude_vector, which is no LoRA"),
        (
            {f"model.layers.2.mlp.up_proj.lora_{half}.weight": torch.ones(4, 4) for half in "AB"},
            "does not have",
        ),
        (
            {f"model.layers.0.mlp.experts.1.w1.lora_{half}.weight": torch.ones(4, 4) for half in "AB"},
            "experts.1.gate_proj, which this model does not have",
        ),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(4, 1000)}, "lacks .*lora_B"),
        ({HEAD_COPY: torch.ones(1000, 64)}, "lm_head.base_layer.weight, which differs"),
        ({HEAD_COPY: torch.ones(1001, 64)}, "lm_head.base_layer.weight, which differs"),
    ],
)
def test_tensors_that_cannot_be_applied_are_refused_by_name(engine, folder, changes, message):
    with pytest.raises(AdapterError, match=message):
        lora.read(edit(folder, lambda tensors: tensors | changes), engine)


def test_a_copy_of_the_head_that_differs_by_less_than_its_type_shows_is_refused(engine, folder):
    with pytest.raises(AdapterError, match="differs from the model's own"):
        lora.read(edit(folder, lambda all: all | {HEAD_COPY: all[HEAD_COPY] * (1 + 2**-20)}), engine)


def test_files_that_are_cut_missing_or_pickled_are_refused(engine, saved, folder):
    for name in ("adapter_config.json", WEIGHTS):
        whole = (saved / name).read_bytes()
        for size in (0, 5, 100, len(whole) - 1):
            (folder / name).write_bytes(whole[:size])
            with pytest.raises(AdapterError, match=f"{folder} cannot be used.*{name}"):
                lora.read(folder, engine)
        (folder / name).unlink()
        with pytest.raises(AdapterError, match=f"has no {name}"):
            lora.read(folder, engine)
        (folder / name).write_bytes(whole)
    with pytest.raises(AdapterError, match=f"such as {folder}"):
        lora.read(folder.parent, engine)
    with pytest.raises(AdapterError, match="no LoRA matrices"):
        lora.read(edit(folder, lambda _: {}), engine)
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with pytest.raises(AdapterError, match="pickled"):
        lora.read(folder, engine)


@pytest.mark.bits
@pytest.mark.parametrize(
    ("case", "config", "message"),
    [
        ("deepseek-v3", {"target_modules": ["kv_b_proj"]}, "kv_b_proj, .* latent attention absorbs"),
        ("qwen3 with experts", {"target_modules": "all-linear"}, "--enable-lora-experts"),
    ],
)
def test_what_peft_puts_on_absorbed_matrices_or_on_experts_without_room_is_refused(
    tmp_path, case, config, message
):
    base = written(tmp_path / "base", case)
    with pytest.raises(AdapterError, match=message):
        lora.read(lora.write(tmp_path / "adapter", base, **config), lora.load(base))
