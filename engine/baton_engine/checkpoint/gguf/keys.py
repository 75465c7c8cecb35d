"""Reads the GGUF metadata under the architecture's prefix, and refuses any key that nothing has read."""

import math
from types import MappingProxyType
from typing import Any

from baton_config.settings import StartupError
from baton_engine.checkpoint.gguf.header import Header

Values = dict[str, Any]

# These repeat what the tensors' shapes say, or concern only training or images.
_IGNORED = (
    "vocab_size", "attention.value_length", "attention.value_length_swa", "expert_shared_feed_forward_length",
    "rope.scaling.finetuned", "deepstack_mapping", "rope.dimension_sections", "attention.recurrent_layers",
    "full_attention_interval", "pooling_type",
)  # fmt: skip
# Converters copy these from any config that has them. Where Baton has not read one, the architecture or its
# kind of rope has no use for it, and llama.cpp ignores it too.
_LEFT_OVER = (
    "attention.sliding_window", "rope.freq_base_swa", "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow", "rope.scaling.yarn_log_multiplier", "expert_feed_forward_length",
)  # fmt: skip
# Values that turn a feature off.
_NEUTRAL = MappingProxyType({
    "attention.max_alibi_bias": (0,), "attention.clamp_kqv": (0,), "attention.causal": (True,),
    "attn_logit_softcapping": (0,), "final_logit_softcapping": (0,), "expert_count": (0,),
    "expert_used_count": (0,), "expert_shared_count": (0,), "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1), "expert_weights_scale": (0, 1), "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_attn_factor": (1,),
})  # fmt: skip


class Keys:
    def __init__(self, header: Header, architecture: str) -> None:
        self.tensors, self.rope_factors, self._prefix = (
            header.tensors,
            header.rope_factors,
            f"{architecture}.",
        )
        self._values = header.metadata
        self._unread = {key for key in self._values if key.startswith(self._prefix)}

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.discard(self._prefix + key)
        return self._values.get(self._prefix + key, default)

    def uniform(self, key: str, default: Any = None) -> Any:
        """Read a size that may be given once or for each layer. A list of equal sizes becomes one size."""
        value = self.get(key, default)
        return value[0] if isinstance(value, list) and len(set(value)) == 1 else value

    def __getitem__(self, key: str) -> Any:
        if (value := self.uniform(key)) is None:
            raise KeyError(self._prefix + key)
        return value

    def renamed(self, **keys: str) -> Values:
        """Read the GGUF keys that are present, each under the config name that its keyword gives."""
        return {name: value for name, key in keys.items() if (value := self.get(key)) is not None}

    def expect(self, key: str, *supported: Any) -> None:
        if (value := self.get(key, supported[0])) not in supported:
            raise StartupError(f"Baton cannot run a GGUF file whose {self._prefix}{key} is {value!r}.")

    def has_tensor(self, suffix: str) -> bool:
        return any(name.endswith(suffix) for name in self.tensors)

    def experts(self, count: str = "num_local_experts", chosen: str = "num_experts_per_tok") -> Values:
        return {count: self["expert_count"], chosen: self["expert_used_count"]}

    def expect_sigmoid_routing(self) -> None:
        self.expect("expert_gating_func", 2, 0)  # 0 leaves it to the architecture

    def deepseek_experts(self) -> Values:
        """Translate the keys of DeepSeek-style MoE, which GLM and Nemotron use too."""
        self.expect_sigmoid_routing()
        return self.experts("n_routed_experts") | {
            "moe_intermediate_size": self["expert_feed_forward_length"],
            "n_shared_experts": self.get("expert_shared_count", 1),
            "n_group": self.get("expert_group_count") or 1,
            "topk_group": self.get("expert_group_used_count") or 1,
            "first_k_dense_replace": self.get("leading_dense_block_count", 0),
            "routed_scaling_factor": self.get("expert_weights_scale") or 1.0,
            "norm_topk_prob": self.get("expert_weights_norm", False),
        }

    def granite_multipliers(self, head_size: int) -> Values:
        return {
            "attention_multiplier": self.get("attention.scale") or 1 / math.sqrt(head_size),
            "embedding_multiplier": self.get("embedding_scale") or 1.0,
            "residual_multiplier": self.get("residual_scale") or 1.0,
            "logits_scaling": self.get("logit_scale") or 1.0,
        }

    def check_all_read(self) -> None:
        for key, values in _NEUTRAL.items():
            if self._prefix + key in self._unread:
                self.expect(key, *values)
        if unread := sorted(self._unread - {self._prefix + key for key in (*_IGNORED, *_LEFT_OVER)}):
            raise StartupError(
                f"The GGUF file sets {', '.join(unread)}, which Baton does not know. "
                "Without it the answers could be wrong."
            )
