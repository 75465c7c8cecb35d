"""Compiles every Triton kernel for a card that need not be there, and checks its shared memory.

    python -m tests.kernels.ahead sm_90 [HEAD_SIZE ...]

The launches are those of a real step, so a new kernel or argument cannot be left out.
"""

import sys
from dataclasses import replace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from baton_kernels import ops
from baton_kernels.triton.device import Device
from baton_kernels.triton.runner import TritonRunner
from tests.kernels import toys

CARDS = {  # and the bytes of shared memory that one program may have
    "sm_80": (GPUTarget("cuda", 80, 32), 166_912),
    "sm_90": (GPUTarget("cuda", 90, 32), 232_448),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 65_536),
}
HIDDEN = 512  # enough tiles of a sum to fill every stage of its pipeline


class Recorder(Device):
    """Computes nothing."""

    place, is_card = torch.device("cpu"), False

    def __init__(self, vendor):
        super().__init__(vendor, "recorder")
        self.__dict__["launches"] = {}

    def check(self, dtype):
        pass

    def launch(self, kernel, grid, *arguments, stages=1, **constants):
        given = dict(zip(kernel.arg_names, arguments, strict=False))
        constants |= {name: None for name, value in given.items() if value is None}
        signature = {
            name: "constexpr" if name in constants else mangle_type(given[name]) for name in kernel.arg_names
        }
        aligned = {
            (at,): [["tt.divisibility", 16]] for at, value in enumerate(arguments) if torch.is_tensor(value)
        }
        source = ASTSource(kernel, signature, constants, aligned)
        self.launches[source.hash()] = source, self.options(stages)


def zeros(*shape):
    return toys.given(np.zeros(shape))


def model(head_size):
    """Every op, with each width of tile."""

    def linear(x, outputs, bias=None):
        return ops.Linear(x, ops.Projection(zeros(outputs, x.width), bias))

    def norm(x, width=HIDDEN):
        return ops.Norm(x, ops.RMSNorm(zeros(width), 1e-5))

    x = ops.Embed(zeros(16, HIDDEN)) * 2.0
    qkv = linear(norm(x), 8 * head_size, zeros(8 * head_size))
    q, k, v = (
        ops.Slice(qkv, start * head_size, stop * head_size) for start, stop in ((0, 4), (4, 6), (6, 8))
    )
    q, k = (ops.Rope(norm(each, head_size), toys.rope(head_size // 2), head_size) for each in (q, k))
    x = x + linear(ops.Attention(q, ops.CacheWrite(k, v, head_size), 1.0, 100), HIDDEN)
    expert = ops.Expert(*[ops.Projection(zeros(HIDDEN, HIDDEN))] * 3)
    x = ops.Experts(
        x, ops.Route(linear(x, 8), 2, "sigmoid", True, zeros(8)), (expert,) * 8, ops.Activation(), x
    )
    x = x + linear(ops.Glu(linear(x, 8192), linear(x, 8192), ops.Activation()), HIDDEN)
    return linear(norm(x), 20_000)


def main(card, *head_sizes):
    target, shared = CARDS[card]
    recorder = Recorder(target.backend)
    for head_size in map(int, head_sizes or [128]):
        every_op = model(head_size)
        for dtype in ("bfloat16", "float32"):
            for kv in (dtype, "int8", "fp8_e4m3", "fp8_e5m2"):
                TritonRunner(replace(toys.blueprint(every_op, dtype, kv=kv), blocks=1), recorder)
    for source, options in recorder.launches.values():
        used = triton.compile(source, target, options).metadata.shared
        print(source.name, used, flush=True)
        if used > shared:
            sys.exit(f"{source.name} takes {used:,} of {shared:,} bytes of shared memory: {source.constants}")


if __name__ == "__main__":
    main(*sys.argv[1:])
