"""Awkward shapes for every op, which every back end is tested on."""

from dataclasses import dataclass

import numpy as np

from baton_kernels.cache import CacheShape
from baton_kernels.ops import Attention, FeedForward, Mixture, Norm
from tests.kernels import toys

ROWS = 211  # more than one block of rows, and no multiple of a tile


def dense(inputs, outputs):
    table, head = toys.random(ROWS, inputs, scale=1), toys.random(37, inputs, seed=1)
    gate, up, down = (
        toys.random(outputs, inputs),
        toys.random(outputs, inputs, seed=2),
        toys.random(inputs, outputs),
    )
    # With the usual eps, the norm of a single value is its sign, which a rounding near zero would flip.
    norm, bias = Norm(toys.norm(inputs).weight, 1e-5 if inputs > 1 else 1), toys.random(inputs)

    def model(ops):
        x = ops.embed(table)
        x = ops.linear(ops.gated_linear(x, gate, up, norm=norm), down, bias=bias, residual=x)
        return ops.logits(x, head, norm=norm)

    return model


def experts(router=None, selection_bias=None):
    width, hidden, count = 45, 21, 19
    table, norm, head = toys.random(ROWS, width, scale=1), toys.norm(width), toys.given(np.eye(width))
    shapes = ((hidden, width), (hidden, width), (width, hidden))
    each = tuple(
        FeedForward(*(toys.random(*shape, seed=3 * expert + n) for n, shape in enumerate(shapes)))
        for expert in range(count)
    )
    mixture = Mixture(
        router or toys.random(count, width), selection_bias or toys.random(count, scale=0.1), each, 3
    )
    return lambda ops: ops.logits(ops.experts(ops.embed(table), mixture, norm=norm), head)


MODELS = {
    "one by one": dense(1, 1),
    "odd": dense(37, 83),
    "a panel exactly": dense(64, 16),
    "long sums": dense(1031, 2075),
    "wide": dense(40, 4100),
    "experts": experts(),
    "tied experts": experts(toys.given(np.zeros((19, 45))), toys.given(np.zeros(19))),
}


LENGTH = 555  # three segments of keys, the last of them ending inside a slab


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int
    pairs: int
    block_size: int = 16
    window: int | None = None
    norm_width: int | None = None

    def runner(self, isa, dtype, kv, table=None, threads=2):
        table = table or toys.random(LENGTH, (self.queries + 2 * self.keys) * self.size, scale=1)
        norms = [toys.norm(self.norm_width, seed) for seed in (1, 2)] if self.norm_width else []
        attention = Attention(1, self.window, *norms)
        identity = toys.given(np.eye(self.queries * self.size))
        return toys.runner(
            lambda ops: ops.logits(ops.attention(ops.embed(table), attention), identity),
            isa,
            dtype,
            cache=CacheShape(kv, self.block_size, 2, self.keys, self.size),
            pairs=self.pairs,
            threads=threads,
            group=self.queries // self.keys,
        )


GROUPED = Heads(6, 2, 64, pairs=32)
SHAPES = {
    "grouped": GROUPED,
    "96 wide, partly turned, windowed": Heads(2, 2, 96, pairs=36, block_size=48, window=37),
    "padded, normed": Heads(7, 1, 22, pairs=11, window=300, norm_width=22),
}
