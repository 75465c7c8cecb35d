"""Translates a GGUF file's metadata into a config.json."""

import math
from collections import Counter
from collections.abc import Callable
from types import MappingProxyType

from baton_config.settings import StartupError
from baton_engine.checkpoint.gguf import hybrids, other_keys
from baton_engine.checkpoint.gguf import rope as gguf_rope
from baton_engine.checkpoint.gguf.header import Header
from baton_engine.checkpoint.gguf.keys import Keys, Values
from baton_kernels import ggml

_SLIDING, _FULL = "sliding_attention", "full_attention"


def _layer_types(keys: Keys, period: int) -> list[str]:
    """Read the sliding-window pattern: a flag for each layer, or the period of the full-attention layers."""
    pattern = keys.get("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        pattern = [(index + 1) % pattern for index in range(keys["block_count"])]
    return [_SLIDING if slides else _FULL for slides in pattern]


def _dense_or_moe(keys: Keys, dense: str, moe: str) -> Values:
    if keys.get("expert_count"):
        return {"model_type": moe, **keys.experts()}
    return {"model_type": dense}


def _mistral3(keys: Keys, common: Values) -> Values:
    rope = common["rope_parameters"] | keys.renamed(llama_4_scaling_beta="attention.temperature_scale")
    if log_multiplier := keys.get("rope.scaling.yarn_log_multiplier"):
        rope |= {"mscale": 1.0, "mscale_all_dim": log_multiplier}
    return {"model_type": "ministral3", "rope_parameters": rope}


def _smollm3(keys: Keys, _: Values) -> Values:
    usual = [(index + 1) % 4 != 0 for index in range(keys["block_count"])]
    has_rope = keys.get("attention.rope_pattern", usual)
    return {"model_type": "smollm3", "no_rope_layers": list(map(int, has_rope))}


def _granite(keys: Keys, common: Values) -> Values:
    """A Granite 4 model without Mamba layers is converted to Granite 3's architectures."""
    has_rope = keys.get("rope.scaling.finetuned", True)  # llama.cpp's way to say so
    if keys.get("ssm.inner_size") or keys.has_tensor("_shexp.weight") or not has_rope:
        return hybrids.granite(keys, common)
    return keys.granite_multipliers(common["head_dim"]) | _dense_or_moe(keys, "granite", "granitemoe")


def _phi3(keys: Keys, common: Values) -> Values:
    return {
        "model_type": "phi3",
        "sliding_window": keys.get("attention.sliding_window") or None,
        "original_max_position_embeddings": keys.get(
            "rope.scaling.original_context_length", common["max_position_embeddings"]
        ),
    }


def _qwen3_moe(keys: Keys, _: Values) -> Values:
    return {
        "model_type": "qwen3_moe",
        **keys.experts("num_experts"),
        "moe_intermediate_size": keys["expert_feed_forward_length"],
        "norm_topk_prob": True,
    }


def _gemma(keys: Keys, full_rope: Values) -> Values:
    window = keys.get("attention.sliding_window")
    return {
        "sliding_window": window,
        "layer_types": _layer_types(keys, 6 if window else 1),
        "rope_parameters": gguf_rope.by_layer_type(keys, full_rope),
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
    }


def _gemma3(keys: Keys, common: Values) -> Values:
    """GGUF omits query_pre_attn_scalar. It is the head size, except in the 27B model, which has 62 layers."""
    scalar_27b = common["hidden_size"] // common["num_attention_heads"]
    scalar = scalar_27b if keys["block_count"] == 62 else common["head_dim"]
    values = {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar}
    return values | _gemma(keys, common["rope_parameters"])


def _gemma4(keys: Keys, common: Values) -> Values:
    head_size = keys["attention.key_length_swa"]
    keys.expect("rope.dimension_count_swa", head_size)
    values = _gemma(keys, gguf_rope.proportional(common["rope_parameters"]))

    def by_layer(value: int | list[int]) -> list[int]:
        return value if isinstance(value, list) else [value] * len(values["layer_types"])

    widths, kv_heads = by_layer(common["intermediate_size"]), by_layer(common["num_key_value_heads"])
    full = values["layer_types"].index(_FULL)
    if keys.get("expert_count"):
        values |= keys.experts("num_experts", "top_k_experts") | {"enable_moe_block": True}
    keys.get("expert_used_count")  # marks it as read in a dense model too
    return values | {
        "model_type": "gemma4_text",
        "head_dim": head_size,
        "global_head_dim": common["head_dim"],
        "num_key_value_heads": kv_heads[0],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in keys.tensors,
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "moe_intermediate_size": keys.get("expert_feed_forward_length"),
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": common["vocab_size"],
    }


def _gpt_oss(keys: Keys, common: Values) -> Values:
    keys.expect("rope.freq_base_swa", common["rope_parameters"]["rope_theta"])
    return {
        "model_type": "gpt_oss",
        **keys.experts(),
        "intermediate_size": keys["expert_feed_forward_length"],
        "sliding_window": keys["attention.sliding_window"],
        "layer_types": _layer_types(keys, 2),
        "rope_parameters": {"truncate": False} | common["rope_parameters"],
    }


def _glm4_moe(keys: Keys, common: Values) -> Values:
    return keys.deepseek_experts() | {
        "model_type": "glm4_moe",
        "use_qk_norm": keys.has_tensor("attn_q_norm.weight"),
        "rope_parameters": {"partial_rotary_factor": 1.0} | common["rope_parameters"],
    }


def _deepseek(keys: Keys, common: Values) -> Values:
    """In older files key_length and value_length are a head's sizes. In newer ones they are the latent's."""
    rotary_dim, rope = keys["rope.dimension_count"], dict(common["rope_parameters"])
    rope.pop("partial_rotary_factor", None)
    if log_multiplier := keys.get("rope.scaling.yarn_log_multiplier"):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * log_multiplier, 6))
    return keys.deepseek_experts() | {
        "model_type": "deepseek_v3",
        "num_key_value_heads": common["num_attention_heads"],
        "head_dim": rotary_dim,
        "q_lora_rank": keys.get("attention.q_lora_rank") or None,
        "kv_lora_rank": keys["attention.kv_lora_rank"],
        "qk_rope_head_dim": rotary_dim,
        "qk_nope_head_dim": keys.get("attention.key_length_mla", common["head_dim"]) - rotary_dim,
        "v_head_dim": keys.get("attention.value_length_mla") or keys["attention.value_length"],
        "rope_parameters": rope,
    }


def _minimax_m2(keys: Keys, _: Values) -> Values:
    keys.expect_sigmoid_routing()
    width = keys["expert_feed_forward_length"]
    return {"model_type": "minimax_m2", **keys.experts(), "intermediate_size": width}


ARCHITECTURES: MappingProxyType[str, Callable[[Keys, Values], Values]] = MappingProxyType({
    "deepseek2": _deepseek,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "granitehybrid": hybrids.granite,
    "granitemoe": _granite,
    "lfm2": hybrids.lfm2,
    "lfm2moe": hybrids.lfm2_moe,
    "lfm3": hybrids.lfm3,
    "llama": lambda keys, _: _dense_or_moe(keys, "llama", "mixtral"),
    "minimax-m2": _minimax_m2,
    "mistral3": _mistral3,
    "nemotron_h": hybrids.nemotron,
    "nemotron_h_moe": hybrids.nemotron,
    "phi3": _phi3,
    "qwen2": lambda *_: {"model_type": "qwen2"},
    "qwen3": lambda *_: {"model_type": "qwen3"},
    "qwen35": hybrids.qwen,
    "qwen35moe": hybrids.qwen,
    "qwen3moe": _qwen3_moe,
    "qwen3next": hybrids.qwen3_next,
    "smollm3": _smollm3,
})  # fmt: skip


def _storage(header: Header) -> Values:
    weights = Counter[str]()
    for entry in header.tensors.values():
        weights[entry.type] += math.prod(entry.shape)
    if grouped := [kind for kind, _ in weights.most_common() if kind in ggml.TYPES]:
        return {"quantization_config": {"quant_method": "gguf", "commonest_type": grouped[0]}}
    return {"dtype": "float32"} if set(weights) == {"F32"} else {}


def translate(header: Header) -> Values:
    """Return the config.json for a header. Raise KeyError if the file lacks a key or a tensor."""
    if (architecture := header.metadata["general.architecture"]) not in ARCHITECTURES:
        raise StartupError(
            f"Baton cannot run GGUF files of the architecture {architecture!r}. "
            f"Choose one of: {', '.join(ARCHITECTURES)}."
        )
    other_keys.check(header.metadata, architecture)
    keys = Keys(header, architecture)
    heads, hidden = keys["attention.head_count"], keys["embedding_length"]
    head_size = keys.get("attention.key_length", hidden // heads)
    eps = keys.get("attention.layer_norm_rms_epsilon", keys.get("attention.layer_norm_epsilon"))
    mtp_layers = keys.get("nextn_predict_layers", 0)
    common = {
        "vocab_size": keys.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": keys.uniform("feed_forward_length") or keys["expert_feed_forward_length"],
        "num_hidden_layers": keys["block_count"] - mtp_layers,
        "num_nextn_predict_layers": mtp_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.uniform("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": keys["context_length"],
        "rms_norm_eps": eps or keys["attention.layer_norm_rms_epsilon"],
        "rope_parameters": gguf_rope.parameters(keys, head_size),
        "attention_bias": keys.has_tensor("attn_q.bias"),
        "mlp_bias": keys.has_tensor("ffn_up.bias"),
        "tie_word_embeddings": "output.weight" not in keys.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    values = common | ARCHITECTURES[architecture](keys, common) | _storage(header)
    keys.check_all_read()
    return values
