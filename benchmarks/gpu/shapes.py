"""The configs of the models that the report runs, with seeded weights."""

from types import MappingProxyType
from typing import Any

_LLAMA = {
    "model_type": "llama", "vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
    "max_position_embeddings": 131_072,
}  # fmt: skip
_EXPERTS = _LLAMA | {
    "model_type": "qwen3_moe", "vocab_size": 151_936, "hidden_size": 2048, "num_hidden_layers": 48,
    "num_key_value_heads": 4, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}  # fmt: skip
_HYBRID = _LLAMA | {
    "model_type": "qwen3_5_text", "vocab_size": 248_320, "intermediate_size": 12_288,
    "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "linear_num_value_heads": 32,
    "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
}  # fmt: skip
_EMBEDDER = {
    "model_type": "bert", "vocab_size": 30_522, "hidden_size": 768, "intermediate_size": 3072,
    "num_hidden_layers": 12, "num_attention_heads": 12, "max_position_embeddings": 512,
}  # fmt: skip

LLAMA, EXPERTS, HYBRID, EMBEDDER = "Llama-3.1-8B", "Qwen3-30B-A3B", "Qwen3.5-9B", "BERT-base"
CONFIGS = MappingProxyType[str, dict[str, Any]](
    {LLAMA: _LLAMA, EXPERTS: _EXPERTS, HYBRID: _HYBRID, EMBEDDER: _EMBEDDER}
)


def _tower(**vision: int) -> MappingProxyType[str, Any]:
    text = {"hidden_size": vision["out_hidden_size"]}
    return MappingProxyType({"model_type": "qwen3_5", "text_config": text, "vision_config": vision})


TOWER = _tower(depth=27, hidden_size=1152, intermediate_size=4304, num_heads=16, out_hidden_size=4096)
SMALL_TOWER = _tower(depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=32)

# What replaces their sizes under the interpreter.
SMALL = MappingProxyType({
    "vocab_size": 320, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 512,
    "moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2, "linear_num_value_heads": 1,
    "linear_num_key_heads": 1, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
})  # fmt: skip
