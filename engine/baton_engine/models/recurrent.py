"""The blocks of hybrid models, which carry a state from token to token."""

from dataclasses import dataclass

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


def rates(mixer: Module, heads: int) -> Weight:
    """A GGUF file has them ready."""
    return mixer.tensor("A", heads) if "A" in mixer else Weight(NegatedExp(mixer.tensor("A_log", heads).view))


def shared_heads(heads: int, key_heads: int) -> int:
    if heads % key_heads:
        raise StartupError(f"The model's {heads} recurrent heads cannot share {key_heads} key heads evenly.")
    return key_heads


@dataclass(frozen=True)
class Mamba2:
    heads: int
    head_size: int
    groups: int  # of heads, which share B and C
    state_size: int
    taps: int
    conv_bias: bool
    bias: bool

    def __call__(self, x: Node, mixer: Module) -> Node:
        mixer.config.choice("time_step_limit", _NO_LIMIT)
        inner, keys = self.heads * self.head_size, shared_heads(self.heads, self.groups) * self.state_size
        widths = inner, inner + 2 * keys, self.heads
        z, mixed, dt = split(linear(x, mixer["in_proj"], sum(widths), bias=self.bias), *widths)
        mixed = conv(mixed, mixer["conv1d"], self.taps, bias=self.conv_bias, silu=True)
        values, b, c = split(mixed, inner, keys, keys)
        dt_bias, skip = (mixer.tensor(name, self.heads) for name in ("dt_bias", "D"))
        y = ops.Scan(values, c, b, self.state_size, dt, dt_bias, rates(mixer, self.heads), skip=skip)
        norm = ops.RMSNorm(mixer["norm"].weight(inner), mixer.config.number("rms_norm_eps"), self.groups)
        gated = ops.Norm(ops.Glu(z, y, Activation("silu")), norm)
        return linear(gated, mixer["out_proj"], x.width, bias=self.bias)
