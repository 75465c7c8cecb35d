"""Config keys and tensor layouts that a family's case in families.py does not have."""

import pytest
import torch
from safetensors.torch import load_file

from baton_config.settings import StartupError
from tests.engine import driving
from tests.engine.checkpoint.test_checkpoints import answer, assert_matches_transformers, edit, written
from tests.engine.families import FULL, SLIDING


@pytest.mark.parametrize("for_conv", [{}, {"conv": None}], ids=str)
def test_lfm3s_published_rope_is_what_transformers_calls_proportional(tmp_path, for_conv):
    expected = driving.load(written(tmp_path, "lfm3")).fingerprint
    published = {
        FULL: {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
        SLIDING: {"rope_type": "default", "rope_theta": 10_000},
    }
    assert driving.load(edit(tmp_path, rope_parameters=published | for_conv)).fingerprint == expected


@pytest.mark.bits
@pytest.mark.parametrize(
    ("case", "fields"),
    [
        ("gemma 4 unified", {"wrapper": None, "attention_k_eq_v": False, "attention_bias": True}),
        ("glm-4.7-flash", {"mlp_layer_types": ["sparse", "dense"], "rope_interleave": False}),
        ("qwen3-next", {"mlp_only_layers": [1], "norm_topk_prob": False}),
        ("qwen3-next", {"decoder_sparse_step": 2, "linear_num_value_heads": 6}),
        ("lfm2 with experts", {"num_dense_layers": 0, "use_expert_bias": False, "norm_topk_prob": False}),
        ("lfm3", {"use_attention_gate": False, "use_sandwich_norm": False}),
        ("lfm3", {"attention_bias": True, "conv_bias": True, "tie_word_embeddings": False}),
    ],
    ids=str,
)
def test_other_values_of_a_key_are_read_as_transformers_reads_them(tmp_path, case, fields):
    assert_matches_transformers(written(tmp_path, case, **fields))


@pytest.mark.bits
@pytest.mark.parametrize(
    "case", ["gemma 4 unified", "glm-4.7-flash", "qwen3-next", "lfm2 with experts", "lfm3"]
)
def test_the_names_that_transformers_uses_in_memory_give_the_same_answer(tmp_path, case):
    published, saved = written(tmp_path / "published", case), tmp_path / "saved"
    driving.Oracle(published).model.save_pretrained(saved, save_original_format=False)
    assert load_file(saved / "model.safetensors").keys() != load_file(published / "model.safetensors").keys()
    assert answer(saved) == answer(published)


def test_a_list_of_mlp_types_that_is_too_short_is_refused(tmp_path):
    with pytest.raises(StartupError, match="2 layers, but mlp_layer_types lists 1"):
        driving.load(edit(written(tmp_path, "glm-4.7-flash"), mlp_layer_types=["dense"]))


@pytest.mark.bits
def test_qwen3_next_may_store_qkv_and_z_apart(tmp_path):
    expected, prefix = answer(written(tmp_path, "qwen3-next")), "model.layers.0.linear_attn.in_proj_"
    by_key_head = load_file(tmp_path / "model.safetensors")[f"{prefix}qkvz.weight"].unflatten(0, (2, -1))
    *qkv, z = (part.flatten(0, 1) for part in by_key_head.split([32, 32, 80, 80], dim=1))
    apart = {f"{prefix}qkvz.weight": None, f"{prefix}qkv.weight": torch.cat(qkv), f"{prefix}z.weight": z}
    assert answer(edit(tmp_path, apart)) == expected
