"""The config.json that a GGUF file's metadata stands for."""

import math
from collections import Counter
from collections.abc import Callable
from types import MappingProxyType

from baton_config.settings import StartupError
from baton_engine.checkpoint.gguf import hybrids, other_keys
from baton_engine.checkpoint.gguf.header import Header
from baton_engine.checkpoint.gguf.keys import Keys, Values
from baton_kernels import ggml

_SLIDING, _FULL = "sliding_attention", "full_attention"


def _rope(keys: Keys, head_size: int) -> Values:
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10_000.0)}
    if (turned := keys.get("rope.dimension_count", head_size)) != head_size:
        rope["partial_rotary_factor"] = turned / head_size
    kind, factor = keys.get("rope.scaling.type", "linear"), keys.get("rope.scaling.factor") or 1.0
    original = keys.renamed(original_max_position_embeddings="rope.scaling.original_context_length")
    if keys.has("rope_factors_long.weight"):
        factors = {f"{each}_factor": keys.vector(f"rope_factors_{each}.weight") for each in ("short", "long")}
        sharpening = keys.get("rope.scaling.attn_factor", 1.0)
        return rope | original | factors | {"rope_type": "longrope", "attention_factor": sharpening}
    if keys.has("rope_freqs.weight"):
        keys.expect("rope.scaling.factor", 1.0, 0.0)
        return rope | {"rope_type": "divided", "divisors": keys.vector("rope_freqs.weight")}
    if kind == "yarn":
        rope |= original | keys.renamed(
            beta_fast="rope.scaling.yarn_beta_fast",
            beta_slow="rope.scaling.yarn_beta_slow",
            attention_factor="rope.scaling.yarn_attn_factor",
            truncate="rope.scaling.yarn_truncate",
        )
        keys.expect("rope.scaling.yarn_ext_factor", 1.0)
    elif kind == "none" or factor == 1:
        return rope
    return rope | {"rope_type": kind, "factor": factor}


def _layer_types(keys: Keys, period: int) -> list[str]:
    """The pattern is a list that says which layers slide, or the period of those that do not."""
    pattern = keys.get("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        pattern = [(index + 1) % pattern for index in range(keys["block_count"])]
    return [_SLIDING if slides else _FULL for slides in pattern]


def _llama(keys: Keys, _: Values) -> Values:
    if keys.get("expert_count"):
        return {"model_type": "mixtral", **keys.experts()}
    keys.expect("expert_used_count", 0)
    return {"model_type": "llama"}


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
    keys.expect("rope.scaling.finetuned", True)  # llama.cpp's way to say that there is rope
    multipliers = keys.multipliers(common["head_dim"])
    if keys.get("expert_count"):
        return {"model_type": "granitemoe", **multipliers, **keys.experts()}
    keys.expect("expert_used_count", 0)
    return {"model_type": "granite", **multipliers}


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
    sliding_rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 10_000.0)}
    window = keys.get("attention.sliding_window")
    return {
        "sliding_window": window,
        "layer_types": _layer_types(keys, 6 if window else 1),
        "rope_parameters": {_FULL: full_rope, _SLIDING: sliding_rope},
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
    }


def _gemma3(keys: Keys, common: Values) -> Values:
    """The file does not have the scores' scale. Only the 27B model, of 62 layers, has one of its own."""
    of_27b = common["hidden_size"] // common["num_attention_heads"]
    scalar = of_27b if keys["block_count"] == 62 else common["head_dim"]
    own = {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar}
    return own | _gemma(keys, common["rope_parameters"])


def _gemma4(keys: Keys, common: Values) -> Values:
    """A full layer's rope is stopped for its slower pairs, by huge divisors."""
    rope, head_size = dict(common["rope_parameters"]), keys["attention.key_length_swa"]
    divisors = rope.pop("divisors")
    turning = divisors.count(1)
    if min(divisors[turning:], default=math.inf) < 1e20:
        raise StartupError("Baton cannot run a Gemma 4 file whose rope_freqs.weight scales the frequencies.")
    keys.expect("rope.dimension_count_swa", head_size)
    own = _gemma(keys, rope | {"rope_type": "proportional", "partial_rotary_factor": turning / len(divisors)})

    def by_layer(value: int | list[int]) -> list[int]:
        return value if isinstance(value, list) else [value] * len(own["layer_types"])

    widths, kv_heads = by_layer(common["intermediate_size"]), by_layer(common["num_key_value_heads"])
    full = own["layer_types"].index(_FULL)
    if keys.get("expert_count"):
        own |= keys.experts("num_experts", "top_k_experts") | {"enable_moe_block": True}
    keys.get("expert_used_count")
    return own | {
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
    return keys.biased_experts() | {
        "model_type": "glm4_moe",
        "use_qk_norm": keys.has("attn_q_norm.weight"),
        "rope_parameters": {"partial_rotary_factor": 1.0} | common["rope_parameters"],
    }


def _deepseek(keys: Keys, common: Values) -> Values:
    """Older files have the heads' own sizes where newer ones have the latent's."""
    turned, rope = keys["rope.dimension_count"], dict(common["rope_parameters"])
    rope.pop("partial_rotary_factor", None)
    if log_multiplier := keys.get("rope.scaling.yarn_log_multiplier"):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * log_multiplier, 6))
    return keys.biased_experts() | {
        "model_type": "deepseek_v3",
        "num_key_value_heads": common["num_attention_heads"],
        "head_dim": turned,
        "q_lora_rank": keys.get("attention.q_lora_rank") or None,
        "kv_lora_rank": keys["attention.kv_lora_rank"],
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": keys.get("attention.key_length_mla", common["head_dim"]) - turned,
        "v_head_dim": keys.get("attention.value_length_mla") or keys["attention.value_length"],
        "rope_parameters": rope,
    }


def _minimax_m2(keys: Keys, _: Values) -> Values:
    keys.expect("expert_gating_func", 2)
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
    "llama": _llama,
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
    """Raises KeyError for a key or a tensor that the file lacks."""
    if (architecture := header.metadata["general.architecture"]) not in ARCHITECTURES:
        raise StartupError(
            f"Baton cannot run GGUF files of the architecture {architecture!r}. "
            f"Choose one of: {', '.join(ARCHITECTURES)}."
        )
    other_keys.check(header.metadata, architecture)
    keys = Keys(header, architecture)
    heads, hidden = keys["attention.head_count"], keys["embedding_length"]
    head_size = keys.get("attention.key_length", hidden // heads)
    common = {
        "vocab_size": keys.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": keys.get("feed_forward_length") or keys["expert_feed_forward_length"],
        "num_hidden_layers": keys["block_count"] - keys.get("nextn_predict_layers", 0),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.get("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": keys["context_length"],
        "rms_norm_eps": keys.get("attention.layer_norm_epsilon") or keys["attention.layer_norm_rms_epsilon"],
        "rope_parameters": _rope(keys, head_size),
        "attention_bias": keys.has("attn_q.bias"),
        "mlp_bias": keys.has("ffn_up.bias"),
        "tie_word_embeddings": "output.weight" not in keys.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    keys.get("attention.layer_norm_rms_epsilon")  # some files have both
    values = common | ARCHITECTURES[architecture](keys, common) | _storage(header)
    keys.expect("attention.causal", True)
    keys.check_all_read()
    return values
