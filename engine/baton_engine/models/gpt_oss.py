"""gpt-oss: attention sinks, a sliding window on alternate layers, and biased experts with clamped SwiGLU."""

from baton_engine.models.blocks import attention, embed, linear, logits, project_qkv, rms_norm, rope
from baton_engine.models.module import Module
from baton_engine.models.moe import router, separate_experts, top_k
from baton_kernels.ops import Activation, Expert, Experts, Node, Projection, Route
from baton_kernels.weights import Weight


def forward(model: Module) -> Node:
    bias = model.config.flag("attention_bias")
    x = embed(model)
    for layer in model.layers():
        q, k, v = project_qkv(rms_norm(x, layer["input_layernorm"]), layer["self_attn"], bias=bias)
        sinks, window = layer["self_attn"].tensor("sinks", layer.config.heads), layer.config.layer_window
        attended = attention(rope(q, layer), rope(k, layer), v, layer, window=window, sinks=sinks)
        x = x + linear(attended, layer["self_attn.o_proj"], x.width, bias=bias)
        x = _add_experts(rms_norm(x, layer["post_attention_layernorm"]), layer["mlp"], onto=x)
    return logits(x, model)


def _add_experts(x: Node, moe: Module, onto: Node) -> Node:
    config = moe.config
    count, width = config.count("num_local_experts"), config.count("intermediate_size")
    route = Route(router(x, moe["router"], count, bias=True), top_k(moe, count), "softmax")
    clamped = Activation("clamped", config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0))
    return Experts(x, route, _experts(moe["experts"], count, width, x.width), clamped, onto)


def _experts(module: Module, count: int, width: int, hidden: int) -> tuple[Expert, ...]:
    if "0.gate_proj.weight" in module:
        return separate_experts(module, count, width, hidden, bias=True)
    gate_up = _projections(module, "gate_up_proj", count, 2 * width, hidden)
    down = _projections(module, "down_proj", count, hidden, width)
    return tuple(  # the rows of gate and up are interleaved
        Expert(Projection(both[::2], bias[::2]), Projection(both[1::2], bias[1::2]), Projection(*last))
        for (both, bias), last in zip(gate_up, down, strict=True)
    )


def _projections(
    experts: Module, name: str, count: int, outputs: int, inputs: int
) -> list[tuple[Weight, Weight]]:
    """Return each expert's matrix and bias. The matrices are stored transposed, except in MXFP4."""
    if f"{name}_blocks" in experts:
        matrices = experts.stack(name, count, outputs, inputs)
    else:
        matrices = [matrix.transposed() for matrix in experts.stack(name, count, inputs, outputs)]
    return list(zip(matrices, experts.stack(f"{name}_bias", count, outputs), strict=True))
