"""Every architecture and kind of rope, as arguments for `checkpoints.write`."""

from tests import checkpoints

WINDOW = 37  # no multiple of a block


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **fields}}


SCALED = {"factor": 4.0, "original_max_position_embeddings": 2048}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 32, "intermediate_size": 48}
PARTIAL = checkpoints.longrope(12, checkpoints.BOUNDARY)
PARTIAL["rope_parameters"]["partial_rotary_factor"] = 0.75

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
}
