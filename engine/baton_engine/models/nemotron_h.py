"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention without rope, an MLP or experts."""

from baton_engine.models.blocks import attention, embed, linear, logits, project_qkv, projection, rms_norm
from baton_engine.models.module import Module
from baton_engine.models.moe import deepseek_route
from baton_engine.models.recurrent import mamba2
from baton_kernels.ops import Activation, Expert, Experts, Glu, Node, Projection

_RELU = Activation("relu")  # relu(x) * x is squared ReLU, so a value serves as its own gate


def forward(model: Module) -> Node:
    model = model.with_config(rms_norm_eps=model.config.number("layer_norm_epsilon"))
    model.config.choice("mlp_hidden_act", ["relu2"])
    model["model.layers"][model.config.layers].ignore()  # the multi-token prediction head
    mixers = {"full_attention": _attention, "linear_attention": _mamba, "mlp": _mlp, "moe": _experts}
    x = embed(model, "embeddings")
    for layer in model.layers():
        x = x + mixers[layer.config.choice("layer_type", mixers)](rms_norm(x, layer["norm"]), layer["mixer"])
    return logits(x, model, norm="norm_f", table="embeddings")


def _attention(x: Node, mixer: Module) -> Node:
    q, k, v = project_qkv(x, mixer)
    return linear(attention(q, k, v, mixer), mixer["o_proj"], x.width)


def _mamba(x: Node, mixer: Module) -> Node:
    config = mixer.config
    mixer = mixer.with_config(
        hidden_act=config.choice("mamba_hidden_act", ["silu"]),
        mamba_n_heads=config.count("mamba_num_heads"),
        mamba_d_head=config.count("mamba_head_dim"),
        mamba_n_groups=config.count("n_groups"),
        mamba_d_state=config.count("ssm_state_size"),
        mamba_d_conv=config.count("conv_kernel"),
        mamba_conv_bias=config.flag("use_conv_bias"),
        mamba_proj_bias=config.flag("use_bias"),
    )
    return mamba2(x, mixer)


def _mlp(x: Node, mixer: Module, key: str = "intermediate_size") -> Node:
    bias = mixer.config.flag("mlp_bias")
    up = linear(x, mixer["up_proj"], mixer.config.count(key), bias=bias)
    return linear(Glu(up, up, _RELU), mixer["down_proj"], x.width, bias=bias)


def _experts(x: Node, moe: Module) -> Node:
    config, route, bias = moe.config, deepseek_route(x, moe), moe.config.flag("mlp_bias")
    latent = config.get("moe_latent_size") and config.count("moe_latent_size")
    inputs = linear(x, moe["fc1_latent_proj"], latent, bias=bias) if latent else x
    count, width, stored = route.x.width, config.count("moe_intermediate_size"), moe["experts"]
    shapes = {"up_proj": (width, inputs.width), "down_proj": (inputs.width, width)}
    if "up_proj" in stored:
        ups, downs = ([*map(Projection, stored.stack(name, count, *shape))] for name, shape in shapes.items())
    else:
        ups, downs = (
            [projection(stored[at][name], *shape) for at in range(count)] for name, shape in shapes.items()
        )
    experts = tuple(Expert(up, None, down) for up, down in zip(ups, downs, strict=True))
    routed = Experts(inputs, route, experts, _RELU) * config.number("routed_scaling_factor")
    routed = linear(routed, moe["fc2_latent_proj"], x.width, bias=bias) if latent else routed
    return routed + _mlp(x, moe["shared_experts"], "moe_shared_expert_intermediate_size")
