"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's forerunner, which stores DeltaNet's projections by key head."""

from itertools import accumulate

from baton_engine.models.blocks import head_rows, joined, mlp
from baton_engine.models.module import Module
from baton_engine.models.moe import is_qwen_sparse
from baton_engine.models.qwen3_5 import DeltaNetInputs, decoder, delta_net_widths, in_projection, sparse_mlp
from baton_kernels.ops import Node, Projection


def forward(model: Module) -> Node:
    return decoder(model, _interleaved_inputs, _feed_forward)


def _interleaved_inputs(module: Module) -> DeltaNetInputs:
    keys, values, heads = delta_net_widths(module.config)
    b, a = _by_key_head(module, "ba", heads, heads)
    if "in_proj_qkv.weight" in module:  # llama.cpp's converter sorts these rows, but not those of `ba`
        qkv, z = in_projection(module, "qkv", 2 * keys + values), in_projection(module, "z", values)
        return DeltaNetInputs(qkv, z, b, a)
    q, k, v, z = _by_key_head(module, "qkvz", keys, keys, values, values)
    return DeltaNetInputs(joined([q, k, v]), z, b, a)


def _by_key_head(module: Module, name: str, *widths: int) -> list[Projection]:
    """Split a matrix that holds the first key head's share of every part, then the second's, and so on."""
    whole, key_heads = in_projection(module, name, sum(widths)), module.config.count("linear_num_key_heads")
    shares = [width // key_heads for width in widths]
    return [
        head_rows(whole, key_heads, slice(end - share, end))
        for share, end in zip(shares, accumulate(shares), strict=True)
    ]


def _feed_forward(x: Node, module: Module) -> Node:
    if module.config.get("num_experts") and is_qwen_sparse(module):
        return sparse_mlp(x, module, normalize=module.config.flag("norm_topk_prob"))
    return mlp(x, module)
