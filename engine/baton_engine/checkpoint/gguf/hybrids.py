"""Translates hybrid models' metadata. Layer types come from the tensors, on which all converters agree."""

from baton_engine.checkpoint.gguf import rope
from baton_engine.checkpoint.gguf.keys import Keys, Values


def _layers(keys: Keys, common: Values, default: str = "full_attention", **tensor_prefixes: str) -> Values:
    """Give each layer the first type in `tensor_prefixes` for which it has a tensor."""

    def kind(layer: int) -> str:
        for layer_type, prefix in tensor_prefixes.items():
            if any(name.startswith(f"blk.{layer}.{prefix}") for name in keys.tensors):
                return layer_type
        return default

    return {
        "layer_types": [kind(layer) for layer in range(common["num_hidden_layers"])],
        "num_key_value_heads": _largest(common["num_key_value_heads"]),
        "intermediate_size": _largest(common["intermediate_size"]),
    }


def _largest(value: int | list[int]) -> int:
    """Reduce a per-layer list, in which layers without the part have 0, to one value."""
    return max(value) if isinstance(value, list) else value


def qwen(keys: Keys, common: Values) -> Values:
    heads = keys["ssm.time_step_rank"]
    dense = _layers(keys, common, linear_attention="ssm_") | {
        "model_type": "qwen3_5_text",
        "linear_conv_kernel_dim": keys["ssm.conv_kernel"],
        "linear_num_key_heads": keys["ssm.group_count"],
        "linear_key_head_dim": keys["ssm.state_size"],
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys["ssm.inner_size"] // heads,
        "tiled_value_heads": True,
        "rope_parameters": {"partial_rotary_factor": 1.0} | common["rope_parameters"],
    }
    if not keys.get("expert_count"):
        return dense
    return dense | keys.experts("num_experts") | {
        "model_type": "qwen3_5_moe_text",
        "moe_intermediate_size": keys["expert_feed_forward_length"],
        "shared_expert_intermediate_size": keys["expert_shared_feed_forward_length"],
    }  # fmt: skip


def qwen3_next(keys: Keys, common: Values) -> Values:
    """Unlike Qwen3.5's, its value heads keep transformers' order."""
    own = {"model_type": "qwen3_next", "tiled_value_heads": False, "norm_topk_prob": True}
    return qwen(keys, common) | own


def lfm2(keys: Keys, common: Values) -> Values:
    keys.expect("attention.sliding_window", 0)  # llama.cpp would apply one, and transformers has none
    return _layers(keys, common, conv="shortconv.") | {
        "model_type": "lfm2",
        "norm_eps": common["rms_norm_eps"],
        "conv_L_cache": keys["shortconv.l_cache"],
        "block_auto_adjust_ff_dim": False,
    }


def lfm2_moe(keys: Keys, common: Values) -> Values:
    keys.expect_sigmoid_routing()
    return lfm2(keys, common) | keys.experts("num_experts") | {
        "model_type": "lfm2_moe",
        "moe_intermediate_size": keys["expert_feed_forward_length"],
        "num_dense_layers": keys.get("leading_dense_block_count", 0),
        "use_expert_bias": keys.has_tensor("exp_probs_b.bias"),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": True,
    }  # fmt: skip


def lfm3(keys: Keys, common: Values) -> Values:
    values = _layers(keys, common, conv="shortconv.")
    kinds = zip(values["layer_types"], keys.get("attention.sliding_window_pattern"), strict=True)
    return values | {
        "model_type": "lfm3",
        "layer_types": ["sliding_attention" if slides else kind for kind, slides in kinds],
        "sliding_window": keys["attention.sliding_window"],
        "rope_parameters": rope.by_layer_type(keys, rope.proportional(common["rope_parameters"])),
        "norm_eps": common["rms_norm_eps"],
        "conv_L_cache": keys["shortconv.l_cache"],
        "use_sandwich_norm": keys.has_tensor("post_ffw_norm.weight"),
        "use_attention_gate": keys.has_tensor("attn_gate.weight"),
    }


def granite(keys: Keys, common: Values) -> Values:
    base = _layers(keys, common, linear_attention="ssm_")
    shared_width = keys.get("expert_shared_feed_forward_length") or base["intermediate_size"]
    values = base | keys.granite_multipliers(common["head_dim"]) | {
        "model_type": "granitemoehybrid",
        "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned", True) else "nope",
        "num_local_experts": keys.get("expert_count", 0),
        "num_experts_per_tok": keys.get("expert_used_count", 0),
        "shared_intermediate_size": shared_width,
        "mamba_n_heads": 1,  # transformers checks this key even in a model without Mamba layers
    }  # fmt: skip
    if keys.get("ssm.inner_size") is None:
        return values
    heads = keys["ssm.time_step_rank"]
    return values | {
        "mamba_n_heads": heads,
        "mamba_d_head": keys["ssm.inner_size"] // heads,
        "mamba_expand": keys["ssm.inner_size"] // common["hidden_size"],
        "mamba_n_groups": keys["ssm.group_count"],
        "mamba_d_state": keys["ssm.state_size"],
        "mamba_d_conv": keys["ssm.conv_kernel"],
        "mamba_conv_bias": keys.has_tensor("ssm_conv1d.bias"),
    }


def nemotron(keys: Keys, common: Values) -> Values:
    prefixes = {"linear_attention": "ssm_", "full_attention": "attn_q.", "moe": "ffn_gate_inp."}
    values = _layers(keys, common, "mlp", **prefixes)
    kinds, heads = values.pop("layer_types"), keys["ssm.time_step_rank"]
    if "mlp" in kinds:
        values["intermediate_size"] = keys.tensors[f"blk.{kinds.index('mlp')}.ffn_up.weight"].shape[0]
    if keys.get("expert_count"):
        values |= keys.deepseek_experts() | keys.renamed(
            moe_shared_expert_intermediate_size="expert_shared_feed_forward_length",
            moe_latent_size="moe_latent_size",
        )
    return values | {
        "model_type": "nemotron_h",
        "layers_block_type": kinds,
        "layer_norm_epsilon": common["rms_norm_eps"],
        "mamba_num_heads": heads,
        "mamba_head_dim": keys["ssm.inner_size"] // heads,
        "n_groups": keys["ssm.group_count"],
        "ssm_state_size": keys["ssm.state_size"],
        "conv_kernel": keys["ssm.conv_kernel"],
        "use_conv_bias": keys.has_tensor("ssm_conv1d.bias"),
    }
