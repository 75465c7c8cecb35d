"""DeepSeek-V3, R1 and GLM-4.7-Flash: multi-head latent attention (MLA), and routed and shared experts.

This is MLA with absorbed weights. The cache holds each token's latent and its rope key as one KV head.
Queries are projected into the latent space, and attention's output is projected back out of it.
"""

from math import sqrt

from baton_config.settings import StartupError
from baton_engine.models.blocks import (
    embed,
    head_rows,
    linear,
    logits,
    mlp,
    project,
    projection,
    rms_norm,
    rope,
)
from baton_engine.models.module import Module
from baton_engine.models.moe import routed_and_shared
from baton_engine.models.rope import mscale
from baton_kernels.cache import LARGEST_HEAD
from baton_kernels.ops import Attention, CacheWrite, Concat, HeadLinear, Node
from baton_kernels.weights import Weight


def forward(model: Module) -> Node:
    config = model.config
    model["model.layers"][config.layers].ignore()  # the multi-token prediction head
    x = embed(model)
    for layer in model.layers():
        x = x + _attention(rms_norm(x, layer["input_layernorm"]), layer["self_attn"])
        block = routed_and_shared if _is_sparse(layer) else mlp
        x = x + block(rms_norm(x, layer["post_attention_layernorm"]), layer["mlp"])
    return logits(x, model)


def _is_sparse(layer: Module) -> bool:
    if (kinds := layer.config.get("mlp_layer_types")) is None:  # only GLM lists them
        return bool(layer.index >= layer.config.get("first_k_dense_replace", 0))
    if layer.index >= len(kinds):
        raise StartupError(
            f"The model has {layer.config.layers} layers, but mlp_layer_types lists {len(kinds)}."
        )
    return bool(kinds[layer.index] == "sparse")


def _attention(x: Node, module: Module) -> Node:
    config, heads, bias = module.config, module.config.heads, module.config.flag("attention_bias")
    rank, nope_dim, rope_dim = (
        config.count(key) for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim")
    )
    if rank + rope_dim > LARGEST_HEAD:
        raise StartupError(
            f"The model's latent keys are {rank + rope_dim} wide; Baton runs up to {LARGEST_HEAD}."
        )
    module = module.with_config(head_dim=rope_dim, rms_norm_eps=1e-6)  # the latent norms' eps is fixed

    def rope_rows(first: int) -> list[slice]:
        """Select a head's rotary rows, from `first` on, in rotate-half order."""
        if config.flag("rope_interleave"):
            return [slice(first, None, 2), slice(first + 1, None, 2)]
        return [slice(first, None)]

    q_input, name = x, "q_proj"
    if config.get("q_lora_rank"):
        low = linear(x, module["q_a_proj"], config.count("q_lora_rank"), bias=bias)
        q_input, name = rms_norm(low, module["q_a_layernorm"]), "q_b_proj"
    to_q = projection(module[name], heads * (nope_dim + rope_dim), q_input.width)
    q, q_pe = project(
        q_input, head_rows(to_q, heads, slice(nope_dim)), head_rows(to_q, heads, *rope_rows(nope_dim))
    )
    to_kv = projection(module["kv_a_proj_with_mqa"], rank + rope_dim, x.width, bias=bias)
    latent, k_pe = project(x, head_rows(to_kv, 1, slice(rank)), head_rows(to_kv, 1, *rope_rows(rank)))
    latent = rms_norm(latent, module["kv_a_layernorm"])

    into_latent, out_of_latent = _absorbed(module, rank, nope_dim)
    q = Concat(HeadLinear(q, into_latent), rope(q_pe, module), heads)
    kv = CacheWrite(Concat(latent, rope(k_pe, module), 1), latent, rank + rope_dim)
    scale = mscale(config) * mscale(config) / sqrt(nope_dim + rope_dim)
    return linear(HeadLinear(Attention(q, kv, scale), out_of_latent), module["o_proj"], x.width, bias=bias)


def _absorbed(module: Module, rank: int, nope_dim: int) -> tuple[tuple[Weight, ...], ...]:
    """Return each head's W_UK, which takes queries into the latent space, and its W_UV."""
    heads, v_dim = module.config.heads, module.config.count("v_head_dim")
    if "k_b_proj.weight" in module:  # as in a GGUF file
        into = module["k_b_proj"].stack("weight", heads, rank, nope_dim)
        return tuple(into), tuple(module["v_b_proj"].stack("weight", heads, v_dim, rank))
    both, size = module["kv_b_proj"].weight(heads * (nope_dim + v_dim), rank), nope_dim + v_dim
    per_head = [both[first : first + size] for first in range(0, len(both), size)]
    into = [head[:nope_dim].transposed() for head in per_head]
    if both.encoding:  # transposing breaks the quantization groups, and requantizing would round twice
        into = [head.encoded("float32") for head in into]
    return tuple(into), tuple(head[nope_dim:] for head in per_head)
