"""The recurrent blocks of hybrid models: the causal convolution and Mamba-2."""

from baton_config.settings import StartupError
from baton_engine.models.blocks import linear, split
from baton_engine.models.module import Module
from baton_kernels import ops
from baton_kernels.ops import Activation, Node
from baton_kernels.weights import NegatedExp, Weight

_NO_LIMIT = ([0.0, {"__float__": "Infinity"}], [0.0, float("inf")])  # as transformers writes it


def conv(x: Node, module: Module, taps: int, *, bias: bool = False, silu: bool = False) -> Node:
    if taps < 2:
        raise StartupError("Baton cannot run a convolution of one token.")
    weight = module.weight(x.width, 1, taps).encoded("float32")
    return ops.Conv(x, weight, module.tensor("bias", x.width) if bias else None, silu)


def decay_rates(mixer: Module, heads: int) -> Weight:
    """Return A = -exp(A_log) for each head. A GGUF file stores A itself."""
    return mixer.tensor("A", heads) if "A" in mixer else Weight(NegatedExp(mixer.tensor("A_log", heads).view))


def checked_key_heads(heads: int, key_heads: int) -> int:
    if heads % key_heads:
        raise StartupError(f"The model's {heads} recurrent heads cannot share {key_heads} key heads evenly.")
    return key_heads


def mamba2(x: Node, mixer: Module) -> Node:
    config, bias = mixer.config, mixer.config.flag("mamba_proj_bias")
    config.choice("hidden_act", ["silu"])
    config.choice("time_step_limit", _NO_LIMIT)
    heads, state_size = config.count("mamba_n_heads"), config.count("mamba_d_state")
    groups = checked_key_heads(heads, config.count("mamba_n_groups"))  # a group's heads share B and C
    inner, keys = heads * config.count("mamba_d_head"), groups * state_size
    widths = inner, inner + 2 * keys, heads
    z, xbc, dt = split(linear(x, mixer["in_proj"], sum(widths), bias=bias), *widths)
    taps, conv_bias = config.count("mamba_d_conv"), config.flag("mamba_conv_bias")
    values, b, c = split(conv(xbc, mixer["conv1d"], taps, bias=conv_bias, silu=True), inner, keys, keys)
    dt_bias, skip = (mixer.tensor(name, heads) for name in ("dt_bias", "D"))
    y = ops.Scan(values, c, b, state_size, dt, dt_bias, decay_rates(mixer, heads), skip=skip)
    norm = ops.RMSNorm(mixer["norm"].weight(inner), config.number("rms_norm_eps"), groups)
    gated = ops.Norm(ops.Glu(z, y, Activation("silu")), norm)
    return linear(gated, mixer["out_proj"], x.width, bias=bias)
