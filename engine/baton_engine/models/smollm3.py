"""SmolLM3: Llama, with no rope (NoPE) in some layers."""

from baton_config.settings import StartupError
from baton_engine.models.blocks import attention, embed, linear, logits, mlp, project_qkv, rms_norm, rope
from baton_engine.models.module import Module
from baton_kernels.ops import Node


def forward(model: Module) -> Node:
    bias, mlp_bias = model.config.flag("attention_bias"), model.config.flag("mlp_bias")
    has_rope = model.config.get("no_rope_layers")  # despite the key's name, 1 means that a layer has rope
    if len(has_rope) < model.config.layers:
        raise StartupError("The model's config needs an entry for each layer in 'no_rope_layers'.")
    x = embed(model)
    for layer in model.layers():
        q, k, v = project_qkv(rms_norm(x, layer["input_layernorm"]), layer["self_attn"], bias=bias)
        if has_rope[layer.index]:
            q, k = rope(q, layer), rope(k, layer)
        attended = attention(q, k, v, layer, window=layer.config.layer_window)
        x = x + linear(attended, layer["self_attn.o_proj"], x.width, bias=bias)
        x = x + mlp(rms_norm(x, layer["post_attention_layernorm"]), layer["mlp"], bias=mlp_bias)
    return logits(x, model)
