"""Every architecture and kind of rope, as arguments for `checkpoints.write`."""

import pytest

from benchmarks.testbed import checkpoints

WINDOW = 37  # no multiple of a block


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **fields}}


SCALED = {"factor": 4.0, "original_max_position_embeddings": 2048}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 32, "intermediate_size": 48}
PARTIAL = checkpoints.longrope(12, checkpoints.BOUNDARY)
PARTIAL["rope_parameters"]["partial_rotary_factor"] = 0.75
SLIDING, FULL = "sliding_attention", "full_attention"
MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
GEMMA3 = {
    "head_dim": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "query_pre_attn_scalar": 900,
    "sliding_window": WINDOW,
    "layer_types": [SLIDING, FULL],
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = {  # its heads are 256 wide, and 512 in full layers
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 5.0,
}
MINISTRAL3 = {
    "head_dim": 128,
    **rope("yarn", factor=128.0, original_max_position_embeddings=64, mscale=1.0, mscale_all_dim=1.0),
}
MINISTRAL3["rope_parameters"]["llama_4_scaling_beta"] = 0.1

LINEAR = "linear_attention"
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
BIASED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 24,
    "routed_scaling_factor": 2.5,
}
NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 24, "n_groups": 2, "ssm_state_size": 18, "head_dim": 128}

CASES = {
    "llama in float16 shards": ("llama", {"dtype": "float16", "shard": "100KB", "attention_bias": True}),
    "llama 3": ("llama", rope("llama3", low_freq_factor=4.0, high_freq_factor=32.0, **SCALED)),
    "linear": ("llama", {"dtype": "float32", "tie_word_embeddings": True, **rope("linear", factor=3.0)}),
    "mistral": ("mistral", {"sliding_window": WINDOW, "head_dim": 24}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}),
    "qwen2, yarn": ("qwen2", rope("yarn", **SCALED)),
    "qwen3, yarn with a factor": ("qwen3", {"head_dim": 32, **rope("yarn", attention_factor=0.8, **SCALED)}),
    "phi-3.5": (
        "phi3",
        {
            "hidden_size": 192,
            "num_attention_heads": 2,
            "sliding_window": WINDOW,
            **checkpoints.longrope(48, checkpoints.BOUNDARY),
        },
    ),
    "phi-4-mini": ("phi3", {"hidden_size": 128, "tie_word_embeddings": True, **PARTIAL}),
    "minimax-m2": ("minimax_m2", EXPERTS | rope("default", partial_rotary_factor=0.5)),
    "ministral": ("ministral", {"sliding_window": WINDOW, "layer_types": [FULL, SLIDING], "head_dim": 128}),
    "ministral 3 in mistral3": ("ministral3", MINISTRAL3 | {"wrapper": "mistral3"}),
    "mixtral": ("mixtral", EXPERTS | {"head_dim": 128, "sliding_window": WINDOW}),
    "qwen3 with experts": (
        "qwen3_moe",
        {
            "head_dim": 128,
            "num_hidden_layers": 3,
            "mlp_only_layers": [1],
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 24,
            "norm_topk_prob": True,
        },
    ),
    "smollm3": (
        "smollm3",
        {"hidden_size": 256, "num_attention_heads": 2, "no_rope_layers": [1, 0], "mlp_bias": True},
    ),
    "granite": ("granite", MULTIPLIERS | {"hidden_size": 128, "num_attention_heads": 2}),
    "granite with experts": (
        "granitemoe",
        MULTIPLIERS
        | {"hidden_size": 128, "num_attention_heads": 2, "num_local_experts": 6, "intermediate_size": 48},
    ),
    "gemma 3 in gemma3": ("gemma3_text", GEMMA3 | {"wrapper": "gemma3"}),
    "gemma 4 with shared KV": (
        "gemma4_text",
        GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": [SLIDING, FULL] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 24,
        },
    ),
    "gemma 4 with experts in gemma4": (
        "gemma4_text",
        GEMMA4
        | {
            "wrapper": "gemma4",
            "pad_token_id": 0,
            "layer_types": [SLIDING, FULL],
            "hidden_size_per_layer_input": 0,
            "num_key_value_heads": 2,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 24,
        },
    ),
    "gemma 4 unified": (
        "gemma4_unified_text",
        GEMMA4
        | {"wrapper": "gemma4_unified", "pad_token_id": 0, "layer_types": [SLIDING, FULL]}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gpt-oss": (
        "gpt_oss",
        EXPERTS
        | {"head_dim": 64, "intermediate_size": 96, "sliding_window": WINDOW, "swiglu_limit": 1.5}
        | rope("yarn", truncate=False, **SCALED),
    ),
    "glm-4.5": (
        "glm4_moe",
        {
            "head_dim": 128,
            "attention_bias": True,
            "use_qk_norm": True,
            "n_routed_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 24,
            "routed_scaling_factor": 2.5,
        },
    ),
    "glm-4.7-flash": (  # its latent is 512 wide, its keys 192 + 64 and its values 256
        "glm4_moe_lite",
        {"num_attention_heads": 2, "q_lora_rank": 32, "n_routed_experts": 5, "moe_intermediate_size": 24},
    ),
    "qwen3-next": (
        "qwen3_next",
        QWEN3_5
        | {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL]}
        | {"linear_key_head_dim": 32, "linear_value_head_dim": 40, "shared_expert_intermediate_size": 40}
        | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    ),
    "qwen3.5 in qwen3_5": ("qwen3_5_text", QWEN3_5 | {"wrapper": "qwen3_5"}),
    "qwen3.5 with experts": (
        "qwen3_5_moe_text",
        QWEN3_5
        | {"num_key_value_heads": 2, "head_dim": 64, "linear_key_head_dim": 32, "linear_value_head_dim": 40}
        | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
        | {"shared_expert_intermediate_size": 40},
    ),
    "lfm2": (
        "lfm2",
        {
            "num_hidden_layers": 3,
            "layer_types": [FULL, "conv", "conv"],
            "block_multiple_of": 32,
            "hidden_size": 256,
        },
    ),
    "lfm2 with experts": (
        "lfm2_moe",
        {
            "layer_types": [FULL, "conv"],
            "hidden_size": 128,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
        }
        | {
            "num_dense_layers": 1,
            "num_experts": 6,
            "moe_intermediate_size": 32,
            "routed_scaling_factor": 1.5,
        },
    ),
    "lfm3": (  # its heads are 128 wide, and its convolutions have 7 taps
        "lfm3",
        {"num_hidden_layers": 3, "layer_types": ["conv", FULL, SLIDING], "sliding_window": WINDOW}
        | {"num_attention_heads": 2, "num_key_value_heads": 1},
    ),
    "granite 4": (
        "granitemoehybrid",
        MULTIPLIERS
        | {"hidden_size": 128, "num_attention_heads": 2, "layer_types": [LINEAR, FULL]}
        | {"mamba_n_heads": 4, "mamba_d_state": 128, "position_embedding_type": "nope"}
        | {"num_local_experts": 6, "intermediate_size": 48, "shared_intermediate_size": 80},
    ),
    "nemotron-h": ("nemotron_h", NEMOTRON | {"num_hidden_layers": 4, "hybrid_override_pattern": "*M-M"}),
    "nemotron 3": (
        "nemotron_h",
        NEMOTRON
        | BIASED
        | {"num_hidden_layers": 3, "hybrid_override_pattern": "*ME", "moe_latent_size": 32}
        | {"moe_shared_expert_intermediate_size": 40},
    ),
    "deepseek-v3": (  # its latent is 512 wide, and its heads 128 + 64
        "deepseek_v3",
        BIASED
        | {"first_k_dense_replace": 1, "q_lora_rank": 48, "num_attention_heads": 3, "num_key_value_heads": 3}
        | rope("yarn", mscale=1.0, mscale_all_dim=1.0, **SCALED),
    ),
}

# Each of these shares nearly all its code with another case, so `make test` runs only its main checks.
RELATIVES = ("gemma 4 unified", "glm-4.7-flash", "qwen3-next", "lfm2 with experts", "lfm3")


def deferring_relatives(mark, cases=CASES):
    """Return cases as parameters, with the relatives left to the make target that runs `mark`."""
    return [pytest.param(case, marks=[mark] if case in RELATIVES else []) for case in cases]
