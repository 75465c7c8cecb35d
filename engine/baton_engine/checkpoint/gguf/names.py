"""Maps llama.cpp's tensor names to transformers'."""

from types import MappingProxyType

MODEL_NAMES = MappingProxyType({
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "token_embd_norm": "model.embedding_norm",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
})  # fmt: skip
# A key without a suffix stands for both the weight and the bias. {} is replaced by an expert's index.
LAYER_NAMES = MappingProxyType({
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks.weight": "self_attn.sinks",
    "attn_output": "self_attn.o_proj",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "attn_k_b": "self_attn.k_b_proj",
    "attn_v_b": "self_attn.v_b_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
})  # fmt: skip


def _mlp(
    prefix: str, suffix: str = "", gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> dict[str, str]:
    return {
        f"ffn_{part}{suffix}": prefix + name for part, name in (("gate", gate), ("up", up), ("down", down))
    }


def _experts(prefix: str, *names: str) -> dict[str, str]:
    return _mlp(f"{prefix}experts.{{}}.", "_exps", *names)


def _recurrent(prefix: str) -> dict[str, str]:
    names = {"a": "A", "d": "D", "dt.bias": "dt_bias", "conv1d": "conv1d", "norm": "norm", "in": "in_proj"}
    return {f"ssm_{stem}": prefix + name for stem, name in (names | {"out": "out_proj"}).items()}


_QWEN3_5 = MappingProxyType(_recurrent("linear_attn.") | _mlp("mlp.shared_expert.", "_shexp") | {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
})  # fmt: skip
_LFM = MappingProxyType(_mlp("feed_forward.", "", "w1", "w3", "w2") | {
    "output_norm": "model.embedding_norm",
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
})  # fmt: skip
_LFM2 = MappingProxyType(_LFM | {
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
})  # fmt: skip
_GEMMA = MappingProxyType(
    {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
)
FAMILY_NAMES = MappingProxyType({
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "mixtral": _experts("mlp.", "w1", "w3", "w2"),
    "minimax_m2": _experts("mlp.", "w1", "w3", "w2") | {"exp_probs_b.bias": "mlp.e_score_correction_bias"},
    "granitemoe": _experts("block_sparse_moe.") | {"ffn_gate_inp": "block_sparse_moe.router"},
    "qwen3_5_text": dict(_QWEN3_5),
    "qwen3_5_moe_text": dict(_QWEN3_5),
    "qwen3_next": _QWEN3_5 | {"ssm_ba": "linear_attn.in_proj_ba", "ssm_in": "linear_attn.in_proj_qkvz"},
    "lfm2": dict(_LFM2),
    "lfm2_moe": _LFM2 | _experts("feed_forward.", "w1", "w3", "w2") | {
        "ffn_gate_inp": "feed_forward.gate",
        "exp_probs_b.bias": "feed_forward.expert_bias",
    },
    "lfm3": _LFM | {
        "attn_gate": "self_attn.g_proj",
        "post_attention_norm": "post_operator_norm",
        "post_ffw_norm": "post_ffn_norm",
    },
    "granitemoehybrid": {
        **_recurrent("mamba."),
        **_experts("block_sparse_moe."),
        **_mlp("shared_mlp.", down="output_linear"),
        **_mlp("shared_mlp.", "_shexp", down="output_linear"),
        "ffn_gate_inp": "block_sparse_moe.router",
    },
    "nemotron_h": {
        **_recurrent("mixer."),
        **_experts("mixer."),
        **_mlp("mixer."),
        **_mlp("mixer.shared_experts.", "_shexp"),
        **{f"attn_{name}": f"mixer.{name[0]}_proj" for name in ("q", "k", "v", "output")},
        "attn_norm": "norm",
        "ffn_gate_inp": "mixer.gate",
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
        "ffn_latent_down": "mixer.fc1_latent_proj",
        "ffn_latent_up": "mixer.fc2_latent_proj",
        "token_embd": "model.embeddings",
        "output_norm": "model.norm_f",
    },
    "gpt_oss": {"ffn_gate_inp": "mlp.router"},
    "gemma3_text": dict(_GEMMA),
    "gemma4_text": _GEMMA | _experts("") | {
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
    },
})  # fmt: skip
