"""ModernBERT: a norm before each block, RoPE, GeGLU, and local attention in most layers."""

from math import sqrt

from baton_engine.models.blocks import layer_norm, linear, projection, rope, split
from baton_engine.models.encoders.blocks import TOKENS, activation, head_linear, lookup
from baton_engine.models.module import Module
from baton_kernels.ops import Activate, Glu, Linear, Node, Pool, SelfAttention


def _norm(x: Node, module: Module) -> Node:
    return layer_norm(x, module, module.config.number("norm_eps"), bias=module.config.flag("norm_bias"))


def _attention(x: Node, module: Module) -> Node:
    config, bias = module.config, module.config.flag("attention_bias")
    q, k, v = split(linear(x, module["Wqkv"], 3 * x.width, bias=bias), *[x.width] * 3)
    scale, window = 1 / sqrt(config.head_size), config.layer_window
    attended = SelfAttention(rope(q, module), rope(k, module), v, config.head_size, scale, window=window)
    return linear(attended, module["Wo"], x.width, bias=bias)


def _mlp(x: Node, module: Module) -> Node:
    config, bias = module.config, module.config.flag("mlp_bias")
    width = config.count("intermediate_size")
    both = projection(module["Wi"], 2 * width, x.width, bias=bias)
    hidden = Glu(Linear(x, both[:width]), Linear(x, both[width:]), activation(config, "hidden_activation"))
    return linear(hidden, module["Wo"], x.width, bias=bias)


def encode(model: Module) -> Node:
    # A token sees half of the local window on each side, and itself.
    model = model.with_config(sliding_window=model.config.count("local_attention") // 2 + 1)
    x = _norm(lookup(model["embeddings.tok_embeddings"], "vocab_size", TOKENS), model["embeddings.norm"])
    for layer in model.layers():
        x = x + _attention(_norm(x, layer["attn_norm"]) if layer.index else x, layer["attn"])
        x = x + _mlp(_norm(x, layer["mlp_norm"]), layer["mlp"])
    return _norm(x, model["final_norm"])


def classify(model: Module) -> Node:
    config = model.config
    is_mean = config.choice("classifier_pooling", ["cls", "mean"]) == "mean"
    pooled = Pool(encode(model), "mean" if is_mean else "first")
    x = head_linear(pooled, model["head.dense"], pooled.width, bias=config.flag("classifier_bias"))
    x = _norm(Activate(x, activation(config, "classifier_activation")), model["head.norm"])
    return head_linear(x, model["classifier"], 1)
