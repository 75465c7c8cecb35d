"""Compiles every Triton kernel for a card that need not be there, and checks its shared memory and spills.

    python -m tests.kernels.ahead sm_90 [usual | all]

The launches are those of real runners as they warm up, specialized by Triton as they would be on the card.
"""

import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from baton_kernels import int4, ops
from baton_kernels.triton import matmul, matrices
from baton_kernels.triton.device import Device
from baton_kernels.triton.runner import TritonRunner
from tests.kernels import models, toys

CARDS = {  # and the bytes of shared memory that one program may have
    "sm_80": (GPUTarget("cuda", 80, 32), 166_912),
    "sm_89": (GPUTarget("cuda", 89, 32), 101_376),
    "sm_90": (GPUTarget("cuda", 90, 32), 232_448),
    "sm_100": (GPUTarget("cuda", 100, 32), 232_448),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 65_536),
}
HIDDEN = 512  # enough tiles of a sum to fill every stage of its pipeline


class Compiler(Device):
    """Computes nothing. It also stands in for Triton's driver."""

    place, is_card = torch.device("cpu"), False

    def __init__(self, target):
        super().__init__(target.backend, "compiler", target.arch if target.backend == "cuda" else 0)
        vars(self).update(kernels={}, get_current_target=lambda: target)
        vars(self).update(get_current_device=lambda: 0, get_current_stream=lambda _: 0)

    def launch(self, kernel, grid, *arguments, warps=4, stages=1, **constants):
        compiled = kernel.warmup(*arguments, grid=grid, **constants, **self.options(warps, stages))
        self.kernels[compiled.hash] = compiled, constants


def zeros(*shape):
    return toys.given(np.zeros(shape))


def linear(x, outputs, bias=None):
    return ops.Linear(x, ops.Projection(zeros(outputs, x.width), bias))


def norm(x, width=HIDDEN):
    return ops.Norm(x, ops.RMSNorm(zeros(width), 1e-5))


def attention(head_size, value_size, gqa, sinks=False):
    x = ops.Embed(zeros(HIDDEN, (gqa + 2) * 2 * head_size))
    q, k = ops.Slice(x, 0, 2 * gqa * head_size), ops.Slice(x, 0, 2 * head_size)
    q, k = (ops.Rope(norm(each, head_size), toys.rope(32), head_size) for each in (q, k))
    kv = ops.CacheWrite(k, ops.Slice(x, 0, 2 * value_size), head_size)
    return linear(ops.Attention(q, kv, 1.0, 100, zeros(2 * gqa) if sinks else None), HIDDEN)


def others():
    """Every op but attention."""
    x = ops.Conv(
        ops.Embed(zeros(HIDDEN, HIDDEN)) * 2.0, zeros(HIDDEN, 4).encoded("float32"), zeros(HIDDEN), True
    )
    keys, dt = ops.Slice(x, 0, 256), ops.Slice(x, 0, 4)
    x = ops.Scan(x, keys, keys, 128, dt, zeros(4), zeros(4), beta=dt, skip=zeros(4))
    x = ops.HeadLinear(ops.Concat(x, ops.MulByPosition(x, 0.1, 64), 2), (zeros(256, HIDDEN),) * 2)
    expert = ops.Expert(*[ops.Projection(zeros(HIDDEN, HIDDEN), zeros(HIDDEN))] * 3)
    route = ops.Route(linear(x, 16), 2, "sigmoid", True, zeros(16), zeros(16), groups=4, top_groups=2)
    x = ops.Experts(x, route, (expert,) * 16, models.CLAMPED, x)
    return ops.Softcap(linear(norm(x + ops.Glu(x, x, models.GELU)), 5000), 30.0)


def runners(everything):
    """A model, and the settings of its blueprint."""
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
        for shape in (64, 64, 8, True), (96, 96, 1), (256, 256, 2), (576, 512, 128):
            yield attention(*shape), {"dtype": "bfloat16"}


def products(device, everything):
    """Each tile as a gate and with a residual, and each kind of quantized row."""
    dense = matrices.load(device, [zeros(HIDDEN, 4096).encoded("bfloat16")])
    stacks = [dense._replace(data=dense.data.expand(n, -1, -1)) for n in (1, 8, 16, 32, 64)]
    cases = []
    for gated in (False, True):
        tiles = {matmul.choose_tile(device, each, rows, gated) for each in stacks for rows in (1, 128, 2048)}
        cases += [(dense, tile, gated) for tile in sorted(tiles)[0 if everything else -1 :]]
    names = ["int4", "int5", "Q4_K", "Q6_K", "Q8_0", "NVFP4", "AWQ"] if everything else ["int4"]
    weights = [toys.grouped(16, 4096, models.GROUPINGS[name]) for name in names]
    for weight in [*weights, zeros(16, 4096).encoded("int8")] if everything else weights:
        stack = matrices.load(device, [weight])
        cases += [(stack, matmul.choose_tile(device, stack, 1, gated), gated) for gated in (False, True)]
    for stack, tile, gated in cases:
        x, own = torch.zeros(16, 4096), matmul.Projections(stack)
        if gated:
            matmul.matmul(device, x, own, tile, torch.bfloat16, up=own, activation=models.SILU)
        else:
            matmul.matmul(device, x, own, tile, torch.float32, residual=x)


def inner_loops(compiled):
    """The instructions of each loop that multiplies, without those of such loops inside it."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)}
    # A loop ends in a conditional jump, or in a conditional call that steps over a plain jump.
    back = r"(?:^@.*BRA|BRA.* !?U?P\d,|@.*CALL.*;BRA).* 0x([0-9a-f]+)"
    pairs = {
        at: f"{code[at - 16]};{text}" if "CALL" in code.get(at - 16, "") else text
        for at, text in code.items()
    }
    jumps = ((re.search(back, text), at) for at, text in pairs.items())
    loops = sorted((range(int(jump[1], 16), at + 16, 16) for jump, at in jumps if jump), key=len)
    multiplies = r"MMA" if any("MMA" in text for text in code.values()) else r"FFMA"
    counts = {loop: sum(bool(re.search(multiplies, code[at])) for at in loop) for loop in loops}
    inner = []
    for loop in loops:
        nested = [other for other in inner if other.start in loop]
        # Attention's loop over keys has one inside it only where a head is multiplied in parts.
        if (
            counts[loop] >= (1 if multiplies == "MMA" else 64)
            and not any("EX2" in code[at] for other in nested for at in other)
            and (not nested or compiled.name == "_attend")
        ):
            inner.append(loop)
    return [[code[at] for at in loop] for loop in inner]


def main(card, scope="usual"):
    target, shared = CARDS[card]
    device, faults = Compiler(target), []
    triton.runtime.driver.set_active(device)
    for model, settings in runners(scope == "all"):
        TritonRunner(replace(toys.blueprint(model, **settings), blocks=4, most_rows=64), device)
    products(device, scope == "all")
    for compiled, constants in device.kernels.values():
        used, notes = compiled.metadata.shared, ""
        if used > shared:
            faults.append(f"{compiled.name} takes {used:,} of {shared:,} bytes of shared memory: {constants}")
        if compiled.name in ("_matmul", "_attend") and target.backend == "cuda":
            loops = inner_loops(compiled)
            spills = sum(bool(re.search(r"\b(LDL|STL)\b", text)) for loop in loops for text in loop)
            notes = (
                f"{max(map(len, loops), default=0)} instructions in its loop, {spills} spills: {constants}"
            )
            if spills or (not loops and constants.get("INPUTS", 4096) == 4096):  # shorter sums get unrolled
                faults.append(f"{compiled.name} has {notes}")
        print(compiled.name, f"{used:,} bytes shared", notes)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main(*sys.argv[1:])
