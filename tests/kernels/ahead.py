"""Compiles every Triton kernel for a card that need not be there, and checks what the compiler made of it.

    python -m tests.kernels.ahead sm_90 [usual | all]

The launches are those of real runners as they warm up, specialized by Triton as they would be on the card.
"""

import logging
import sys
from dataclasses import replace
from itertools import product

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from baton_kernels import int4, ops
from baton_kernels.triton import matmul, matrices, tiles
from baton_kernels.triton.device import Device
from baton_kernels.triton.encoder import TritonEncoder
from baton_kernels.triton.runner import TritonRunner
from tests.kernels import adapters, compiled, encoders, models, toys

CARDS = {  # and the bytes of shared memory that one program may have
    "sm_80": (GPUTarget("cuda", 80, 32), 166_912),
    "sm_89": (GPUTarget("cuda", 89, 32), 101_376),
    "sm_90": (GPUTarget("cuda", 90, 32), 232_448),
    "sm_100": (GPUTarget("cuda", 100, 32), 232_448),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 65_536),
}
HIDDEN = 512  # enough tiles of a sum to fill every stage of its pipeline


class Compiler(Device):
    """A device that compiles kernels and runs none. It also stands in for Triton's driver."""

    place, is_card = torch.device("cpu"), False

    def __init__(self, target, shared):
        capability = target.arch if target.backend == "cuda" else 0
        super().__init__(target.backend, "compiler", capability, 132, shared)
        vars(self).update(kernels={}, get_current_target=lambda: target)
        vars(self).update(get_current_device=lambda: 0, get_current_stream=lambda _: 0)

    def run(self, kernel, grid, *arguments, **named):
        own = kernel.warmup(*arguments, grid=grid, **named)
        self.kernels[own.hash] = own, named


def zeros(*shape):
    return toys.given(np.zeros(shape))


def linear(x, outputs, bias=None):
    return ops.Linear(x, ops.Projection(zeros(outputs, x.width), bias))


def norm(x, width=HIDDEN):
    return ops.Norm(x, ops.RMSNorm(zeros(width), 1e-5))


def attention(head_size, value_size, gqa, sinks=False, images=False):
    x = ops.Embed(zeros(HIDDEN, (gqa + 2) * 2 * head_size))
    x = ops.Splice(x) if images else x
    q, k = ops.Slice(x, 0, 2 * gqa * head_size), ops.Slice(x, 0, 2 * head_size)
    q, k = (ops.Rope(norm(each, head_size), toys.rope(32), head_size) for each in (q, k))
    kv = ops.CacheWrite(k, ops.Slice(x, 0, 2 * value_size), head_size)
    return linear(ops.Attention(q, kv, 1.0, 100, zeros(2 * gqa) if sinks else None, images), HIDDEN)


def others():
    """Build a model with every op but attention."""
    x = ops.Conv(
        ops.Embed(zeros(HIDDEN, HIDDEN)) * 2.0, zeros(HIDDEN, 4).encoded("float32"), zeros(HIDDEN), True
    )
    keys, dt = ops.Slice(x, 0, 256), ops.Slice(x, 0, 4)
    x = ops.ReplacedEmbeddings(x, 0, 16, HIDDEN)
    x = ops.Scan(x, keys, keys, 128, dt, zeros(4), zeros(4), beta=dt, skip=zeros(4))
    x = ops.HeadLinear(ops.Concat(x, ops.MulByPosition(x, 0.1, 64), 2), (zeros(256, HIDDEN),) * 2)
    expert = ops.Expert(*[ops.Projection(zeros(HIDDEN, HIDDEN), zeros(HIDDEN))] * 3)
    route = ops.Route(linear(x, 16), 2, "sigmoid", True, zeros(16), zeros(16), groups=4, top_groups=2)
    x = ops.Experts(x, route, (expert,) * 16, models.CLAMPED, x)
    return ops.Softcap(linear(norm(x + ops.Glu(x, x, models.GELU)), 5000), 30.0)


def runners(everything):
    """Yield each model to compile, with the settings of its blueprint."""
    yield others(), {"dtype": "bfloat16"}
    yield attention(128, 128, 4), {"dtype": "bfloat16"}
    yield ops.Embed(toys.grouped(HIDDEN, HIDDEN, int4.FOUR_BITS)), {}
    if everything:
        yield others(), {}
        yield attention(128, 128, 4), {"kv": "int8"}
        for shape in (128, 128, 4), (576, 512, 128):
            yield attention(*shape), {}
        for kv in toys.EIGHT_BIT:
            yield attention(128, 128, 4), {"dtype": "bfloat16", "kv": kv}
        for shape in (256, 256, 4), (512, 512, 8):  # as in Qwen3.5, and in Gemma 4's full attention
            yield attention(*shape), {"dtype": "bfloat16", "kv": "int8"}
        for size, kv in product((128, 256), ("bfloat16", "fp8_e4m3")):
            yield attention(size, size, 2, images=True), {"dtype": "bfloat16", "kv": kv}
        for shape in (64, 64, 8, True), (96, 96, 1), (256, 256, 2), (576, 512, 128):
            yield attention(*shape), {"dtype": "bfloat16"}


def products(device, everything):
    """Compile each matmul tile gated and with a residual, each format with few rows, and one-tile sums."""

    def stack(weight, rows=512):
        own = matrices.load(device, [weight], torch.bfloat16)
        return own._replace(data=own.data.new_empty(1, rows, own.data.shape[2]), rows=rows)

    dense, four_bits = zeros(16, 4096).encoded("bfloat16"), toys.grouped(16, 4096, int4.FOUR_BITS)
    experts = stack(dense)._replace(data=stack(dense).data.expand(2, -1, -1))
    short = [stack(zeros(16, 64).encoded("bfloat16")), stack(toys.grouped(16, 64, int4.FOUR_BITS))]
    shapes = [(short[0], 1), (stack(four_bits), 1), (stack(dense), 64)]
    if everything:
        names = ["int5", "Q4_0", "Q4_K", "Q6_K", "Q8_0", "IQ4_XS", "NVFP4", "AWQ"]
        names += ["MXFP4", "Q2_K", "Q3_K", "IQ1_S", "IQ2_XXS", "IQ2_S"]
        others = [toys.grouped(16, 4096, models.GROUPINGS[name]) for name in names] + [toys.fp8(16, 4096)]
        shapes += [(stack(each, rows), 1) for each in (dense, four_bits, *others) for rows in (512, 8192)]
        shapes += [
            (short[0], 2048),
            (short[0]._replace(data=short[0].data.expand(2, -1, -1)), 2048),
            (short[1], 512),
        ]
        shapes += [(stack(dense), 2048), (experts, 2048), (stack(four_bits), 512), (stack(four_bits), 2048)]
        shapes += [(stack(each), 512) for each in others if each.encoding == models.GROUPINGS["Q6_K"]]
    for own, rows in shapes:
        x = torch.zeros(16, len(own.data) * own.inputs)
        for tile in tiles.candidates(device, own, rows)[: None if everything else 1]:
            residual = torch.zeros(16, len(own.data) * own.rows)
            matmul.matmul(device, x, matmul.Projections(own), tile, torch.float32, residual=residual)
            if everything and (rows > 1 or not own.packing):
                gate = matmul.Projections(own._replace(gated=True))
                matmul.matmul(device, x, gate, tile, torch.bfloat16, activation=models.SILU)


def main(card, scope="usual"):
    device, faults = Compiler(*CARDS[card]), []
    triton.runtime.driver.set_active(device)
    logging.disable()  # nothing is computed, so no tiles agree
    for model, settings in runners(scope == "all"):
        TritonRunner(replace(toys.blueprint(model, **settings), blocks=4, max_rows=64), device)
    for name, model in encoders.ENCODERS.items():
        if scope == "all" or name in ("biased by distance", "a head on the first row"):
            for dtype in ("bfloat16", "float32")[: 1 + (scope == "all")]:
                TritonEncoder(replace(encoders.blueprint(model, dtype), max_rows=64), device)
    if scope == "all":
        lora = toys.blueprint(adapters.model(rank=16), "bfloat16")
        TritonRunner(replace(lora, blocks=4, max_rows=256, adapter_slots=2), device)
        TritonRunner(
            replace(adapters.rarer_kinds("bfloat16"), blocks=4, max_rows=64, adapter_slots=2), device
        )
    products(device, scope == "all")
    for kernel, named in device.kernels.values():
        print(kernel.name, f"{kernel.metadata.shared:,} bytes shared")
        faults += [f"{kernel.name} {fault}: {named}" for fault in compiled.faults(kernel, named, device)]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main(*sys.argv[1:])
