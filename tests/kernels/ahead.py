"""Compiles every Triton kernel for a card that need not be there, and checks its shared memory.

    python -m tests.kernels.ahead sm_90 [HEAD_SIZE ...]

The launches are those of a real step, so a new kernel or argument cannot be left out.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from baton_kernels.backend import Blueprint, Rotation
from baton_kernels.cache import CacheShape
from baton_kernels.ops import Attention, FeedForward, Mixture, Norm, Weight
from baton_kernels.triton.device import Device
from baton_kernels.triton.runner import TritonRunner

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
    return Weight("zeros", shape, lambda start, stop: np.zeros((stop - start, *shape[1:]), np.float32))


def model(head_size):
    """Every op, with each width of tile."""
    norm, table = Norm(zeros(HIDDEN), 1e-5), zeros(20_000, HIDDEN)
    mixture = Mixture(zeros(8, HIDDEN), zeros(8), (FeedForward(*[zeros(HIDDEN, HIDDEN)] * 3),) * 8, 2)
    qkv, bias, out = zeros(8 * head_size, HIDDEN), zeros(8 * head_size), zeros(HIDDEN, 4 * head_size)
    head_norm, wide, down = Norm(zeros(head_size), 1e-5), zeros(8192, HIDDEN), zeros(HIDDEN, 8192)

    def run(ops):
        x = ops.embed(table)
        attended = ops.attention(
            ops.linear(x, qkv, norm=norm, bias=bias), Attention(0, 100, head_norm, head_norm)
        )
        x = ops.experts(ops.linear(attended, out, residual=x), mixture, norm=norm)
        x = ops.linear(ops.gated_linear(x, wide, wide, norm=norm), down, residual=x)
        return ops.logits(x, table, norm=norm)

    return run


def main(card, *head_sizes):
    target, shared = CARDS[card]
    recorder = Recorder(target.backend)
    for head_size in map(int, head_sizes or [128]):
        for dtype in ("bfloat16", "float32"):
            for kv in (dtype, "int8", "fp8_e4m3", "fp8_e5m2"):
                cache, rotations = CacheShape(kv, 16, 1, 2, head_size), (Rotation((1.0,) * (head_size // 2)),)
                TritonRunner(
                    Blueprint(model(head_size), "", dtype, cache, 1, rotations, 8, 8, Path(), group=2),
                    recorder,
                )
    for source, options in recorder.launches.values():
        used = triton.compile(source, target, options).metadata.shared
        print(source.name, used, flush=True)
        if used > shared:
            sys.exit(f"{source.name} takes {used:,} of {shared:,} bytes of shared memory: {source.constants}")


if __name__ == "__main__":
    main(*sys.argv[1:])
