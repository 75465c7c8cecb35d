"""Awkward shapes for every op, which every back end is tested on."""

import math
from dataclasses import dataclass

import numpy as np

from baton_kernels import ggml, int4, ops
from baton_kernels.groups import E2M1, Grouping
from baton_kernels.ops import Activation, Embed, Glu, Linear, Norm, Projection
from tests.kernels import toys

ROWS = 211  # more than one block of rows, and no multiple of a tile
SILU, GELU, CLAMPED = Activation(), Activation("gelu_tanh"), Activation("clamped", 1.702, 0.9)


def projection(outputs, inputs, seed=0, *, bias=False):
    return Projection(
        toys.random(outputs, inputs, seed=seed), toys.random(outputs, seed=seed) if bias else None
    )


def plain(width):
    x = Embed(toys.inputs(ROWS, width))
    return x + Linear(Norm(x, toys.norm(width)), projection(width, width, bias=True))


def gated(inputs, outputs, activation=SILU, *, bias=False):
    x = Norm(Embed(toys.inputs(ROWS, inputs)), toys.norm(inputs))
    return Glu(*(Linear(x, projection(outputs, inputs, seed, bias=bias)) for seed in (1, 2)), activation)


def experts(scoring, *, tied=False, activation=SILU, bias=False, onto=True, down_in="float32", **routing):
    """`down` stays float32: back ends differ in the last bit of its input, and would round it differently."""
    width, hidden, count = 45, 21, 19
    x = Embed(toys.inputs(ROWS, width))
    router = toys.given(np.zeros((count, width))) if tied else toys.random(count, width)
    route = ops.Route(Linear(x, Projection(router.encoded("float32"))), 3, scoring, **routing)

    def expert(seed):
        gate, up = (projection(hidden, width, seed + n, bias=bias) for n in (0, 1))
        down = projection(width, hidden, seed, bias=bias)
        return ops.Expert(gate, up, Projection(down.weight.encoded(down_in), down.bias))

    return ops.Experts(x, route, tuple(map(expert, range(0, 2 * count, 2))), activation, x if onto else None)


def elementwise():
    x = Embed(toys.inputs(ROWS, 74))
    low, high = ops.Slice(x, 0, 37), ops.Slice(x, 37, 74)
    return ops.Softcap(ops.MulByPosition(Glu(low * 1.3, high, GELU), 0.4, 50) + high * toys.given([0.7]), 2.5)


MODELS = {
    "one by one": plain(1),
    "odd": plain(37),
    "long sums": plain(2075),
    "a panel exactly": gated(64, 16),
    "wide": gated(40, 4100),
    "gelu with biases": gated(1031, 83, GELU, bias=True),
    "clamped": gated(37, 83, CLAMPED),
    "experts": experts("sigmoid", selection_bias=toys.random(19, scale=0.1)),
    "tied experts": experts("sigmoid", tied=True),
    "softmax experts": experts("softmax", normalize=False, onto=False),
    "scaled experts": experts("softmax", activation=CLAMPED, bias=True, scales=toys.random(19)),
    "elementwise": elementwise(),
}

GROUPINGS = {name: grouping for name, (grouping, *_) in ggml.TYPES.items()} | {
    "int4": int4.FOUR_BITS,
    "int5": int4.FIVE_BITS,
    "int6": int4.SIX_BITS,
    "NVFP4": Grouping(E2M1, 16, "float32"),
    "AWQ": Grouping(tuple(range(16)), 32, "float16", "zero_point"),
    "8 bits with zero points": Grouping(tuple(range(-128, 128)), 16, "bfloat16", "zero_point"),
}


def grouped(grouping):
    """Its last block is short and may end inside a strip. Two rows of inputs are all 1 or -1."""
    inputs = 512 + 3 * grouping.size
    table = toys.inputs(ROWS, inputs).read().copy()
    table[:2] = [[1], [-1]]
    gate, up = (Projection(toys.grouped(83, inputs, grouping, seed)) for seed in (1, 2))
    x = Embed(toys.given(table))
    return Glu(Linear(x, gate), Linear(x, up), SILU) + Linear(x, up)


LENGTH = 555  # three segments of keys, the last of them ending inside a slab


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int
    pairs: int
    block_size: int = 16
    window: int | None = None
    normed: bool = False
    sinks: bool = False

    def model(self, table=None):
        queries, keys = self.queries * self.size, self.keys * self.size
        x = Embed(table or toys.inputs(LENGTH, queries + 2 * keys))
        q, k = ops.Slice(x, 0, queries), ops.Slice(x, queries, queries + keys)
        if self.normed:
            q, k = Norm(q, toys.norm(self.size, 1)), Norm(k, toys.norm(self.size, 2))
        q, k = (ops.Rope(each, toys.rope(self.pairs), self.size) for each in (q, k))
        kv = ops.CacheWrite(k, ops.Slice(x, queries + keys, x.width), self.size)
        sinks = toys.random(self.queries, scale=3) if self.sinks else None
        return ops.Attention(q, kv, 1 / math.sqrt(self.size), self.window, sinks)

    def runner(self, isa, dtype, kv, table=None, threads=2):
        return toys.runner(self.model(table), isa, dtype, kv=kv, block_size=self.block_size, threads=threads)


GROUPED = Heads(6, 2, 64, pairs=32)
SHAPES = {
    "grouped": GROUPED,
    "96 wide, partly turned, windowed": Heads(2, 2, 96, pairs=36, block_size=48, window=37),
    "padded, normed": Heads(7, 1, 22, pairs=11, window=300, normed=True),
    "512 wide, with sinks": Heads(2, 1, 512, pairs=256, sinks=True),
}


def faint(rows, width, seed=0):
    """Each row has one size, from ordinary down through 2**-63 and the denormals."""
    exponents = np.array([0, -20, -60, -63, -64, -66, -100, -125, -127, -140])[np.arange(rows) % 10]
    return toys.given(np.ldexp(toys.random(rows, width, scale=1, seed=seed).read(), exponents[:, None]))


def _edges():
    """A model, its rows and its settings."""
    for matrices in ("float32", "bfloat16", "int8"):
        for name in ("odd", "gelu with biases", "clamped", "experts", "scaled experts", "elementwise"):
            yield f"{name}, {matrices}", (MODELS[name], 20, {"matrices": matrices})
        product = Linear(Embed(faint(20, 37)), Projection(faint(30, 37, seed=1)))
        yield f"denormals, {matrices}", (product * 2.0**60, 20, {"matrices": matrices})
    for name, grouping in GROUPINGS.items():
        yield name, (grouped(grouping), 20, {})
    odd = Heads(3, 1, 22, pairs=11, normed=True, sinks=True)
    for dtype, kv in toys.CACHES:
        yield f"attention, {dtype}, {kv}", (odd.model(), 270, {"dtype": dtype, "kv": kv})
        yield (
            f"denormal KV, {dtype}, {kv}",
            (Heads(1, 1, 22, 11, window=3).model(faint(40, 66)), 40, {"dtype": dtype, "kv": kv}),
        )


EDGES = dict(_edges())
