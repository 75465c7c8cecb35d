"""DeepSeek-V3 and R1: latent attention (MLA), and routed experts beside a shared one.

The cache holds each token's latent and its rope key, as one KV head. Queries are taken into the latent's
space, and what they attend to is taken out of it.
"""

from math import sqrt

from baton_config.settings import StartupError
from baton_engine.models.blocks import (
    embed,
    linear,
    logits,
    mlp,
    of_heads,
    project,
    projection,
    rms_norm,
    rope,
)
from baton_engine.models.module import Module
from baton_engine.models.moe import routed_and_shared
from baton_engine.models.rope import sharpening
from baton_kernels.cache import LARGEST_HEAD
from baton_kernels.ops import Attention, CacheWrite, Concat, HeadLinear, Node
from baton_kernels.weights import Weight


def forward(model: Module) -> Node:
    config = model.config
    model["model.layers"][config.layers].ignore()  # the head that predicts a further token
    x = embed(model)
    for layer in model.layers():
        x = x + _attention(rms_norm(x, layer["input_layernorm"]), layer["self_attn"])
        block = mlp if layer.index < config.get("first_k_dense_replace", 0) else routed_and_shared
        x = x + block(rms_norm(x, layer["post_attention_layernorm"]), layer["mlp"])
    return logits(x, model)


def _attention(x: Node, module: Module) -> Node:
    config, heads, bias = module.config, module.config.heads, module.config.flag("attention_bias")
    rank, plain, turned = (
        config.count(key) for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim")
    )
    if rank + turned > LARGEST_HEAD:
        raise StartupError(
            f"The model's latent keys are {rank + turned} wide; Baton runs up to {LARGEST_HEAD}."
        )
    module = module.having(head_dim=turned, rms_norm_eps=1e-6)  # whatever the other norms have

    def halves(first: int) -> list[slice]:
        """The rows that rope turns, in the order in which it turns half against half."""
        return (
            [slice(first, None, 2), slice(first + 1, None, 2)]
            if config.flag("rope_interleave")
            else [slice(first, None)]
        )

    queried, name = x, "q_proj"
    if config.get("q_lora_rank"):
        low = linear(x, module["q_a_proj"], config.count("q_lora_rank"), bias=bias)
        queried, name = rms_norm(low, module["q_a_layernorm"]), "q_b_proj"
    to_q = projection(module[name], heads * (plain + turned), queried.width)
    q, q_turned = project(queried, of_heads(to_q, heads, slice(plain)), of_heads(to_q, heads, *halves(plain)))
    to_kv = projection(module["kv_a_proj_with_mqa"], rank + turned, x.width, bias=bias)
    latent, k_turned = project(x, of_heads(to_kv, 1, slice(rank)), of_heads(to_kv, 1, *halves(rank)))
    latent = rms_norm(latent, module["kv_a_layernorm"])

    into_latent, out_of_latent = _expansions(module, rank, plain)
    q = Concat(HeadLinear(q, into_latent), rope(q_turned, module), heads)
    kv = CacheWrite(Concat(latent, rope(k_turned, module), 1), latent, rank + turned)
    scale = sharpening(config) * sharpening(config) / sqrt(plain + turned)
    return linear(HeadLinear(Attention(q, kv, scale), out_of_latent), module["o_proj"], x.width, bias=bias)


def _expansions(module: Module, rank: int, plain: int) -> tuple[tuple[Weight, ...], tuple[Weight, ...]]:
    heads, values = module.config.heads, module.config.count("v_head_dim")
    if "k_b_proj.weight" in module:  # as in a GGUF file
        into = module["k_b_proj"].stack("weight", heads, rank, plain)
        return tuple(into), tuple(module["v_b_proj"].stack("weight", heads, values, rank))
    both, size = module["kv_b_proj"].weight(heads * (plain + values), rank), plain + values
    own = [both[first : first + size] for first in range(0, len(both), size)]
    into = [each[:plain].transposed() for each in own]
    if both.encoding:  # its groups run the other way, and it is not to be rounded again
        into = [each.encoded("float32") for each in into]
    return tuple(into), tuple(each[plain:] for each in own)
