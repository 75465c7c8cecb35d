"""Models of one or two ops on seeded weights. Their inputs are the rows of an embedding table."""

import itertools
import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from baton_kernels import ops
from baton_kernels.backend import Blueprint
from baton_kernels.build import build
from baton_kernels.graph import Graph
from baton_kernels.groups import Grouping, Groups
from baton_kernels.step import Chunk
from baton_kernels.weights import BlockScaled, Grouped, Source, Stored, Weight, constant, quantized
from benchmarks.testbed import checkpoints

EIGHT_BIT = ("int8", "fp8_e4m3", "fp8_e5m2")
UNITS = {"float32": 2**-24, "bfloat16": 2**-8, "float16": 2**-11}  # the most that a rounding moves a value by
CACHES = [(dtype, kv) for dtype in ("float32", "bfloat16") for kv in (dtype, *EIGHT_BIT)]
every_cache = pytest.mark.parametrize(("dtype", "kv"), CACHES)
every_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def given(values):
    return constant(np.asarray(values, np.float32))


def random(*shape, scale=None, seed=0):
    scale = scale or (1 / math.sqrt(shape[-1]) if len(shape) == 2 else 1)
    return given(checkpoints.noise(f"{seed} {shape}", shape) * np.float32(scale))


@dataclass(frozen=True)
class _Noise(Grouped):
    shape: tuple = ()
    grouping: Grouping = None
    seed: int = 0

    def groups(self, rows):
        (height, inputs), grouping = self.shape, self.grouping

        def whole(name, count, span):
            return np.floor(
                np.abs(random(height, count, scale=span / 1.7321, seed=f"{name} {self.seed}").read())
            )

        count, blocks = inputs // grouping.size, -(-inputs // 256)
        codes = whole("codes", inputs, len(grouping.levels)).astype(np.uint8)
        codes[:2] = np.array([[np.argmin(grouping.levels)], [np.argmax(grouping.levels)]])  # the largest sums
        scales = (
            whole("scales", count, 16) if grouping.scales == "uint4" else whole("scales", count, 200) - 100
        )
        parts = [codes, scales, (1 + whole("blocks", blocks, 50)) / 2**18]
        if grouping.offsets != "none":
            parts.append(whole("offsets", count, 16))
        if grouping.has_block_offsets:
            parts.append(-whole("block offsets", blocks, 50) / 2**12)
        return Groups(*(part[list(rows)] for part in parts))


def grouped(rows, inputs, grouping, seed=0):
    return quantized(_Noise((rows, inputs), grouping, seed))


def fp8(rows, inputs, block=(16, 64), seed=0):
    """Any codes but those for NaN."""
    generator, grid = np.random.default_rng(seed), (-(-rows // block[0]), -(-inputs // block[1]))
    codes = (
        generator.choice(np.setdiff1d(np.arange(256), [0x7F, 0xFF]), (rows, inputs))
        .astype(np.uint8)
        .tobytes()
    )
    stored = Stored("F8_E4M3", (rows, inputs), Source(lambda at, size: codes[at : at + size], str))
    return Weight(BlockScaled(stored, given(generator.uniform(1, 2, grid) / 2**10).view, block), "bfloat16")


def inputs(rows, width):
    """Multiples of 1/16, whose squares sum exactly in any order. So every back end gets the same norm."""
    return given(np.round(16 * random(rows, width, scale=1).read()) / 16)


def norm(width, seed=0):
    return ops.RMSNorm(given(1 + random(width, scale=0.2, seed=seed).read()), 1e-5)


def rope(pairs):
    """Of two regimes."""
    frequencies = 1 / (1 + np.arange(pairs, dtype=np.float32) * np.float32(99 / pairs))
    return ops.RopeTable(
        tuple(ops.Rotation(tuple((frequencies / n).tolist()), 1 + (n - 1) / 8) for n in (1, 4))
    )


def blueprint(model, dtype="float32", *, matrices=None, kv=None, block_size=16, threads=2, isa=None):
    """`model` is a node, whose value becomes the logits."""
    graph = Graph({"logits": ops.Outputs(model)}).encoded(matrices or dtype, dtype)
    cache, folder = graph.cache_shape(kv or dtype, block_size), Path(os.environ.get("BATON_CACHE_DIR", ""))
    return Blueprint(graph, dtype, cache, 128, 1024, 1024, folder, threads, isa)


def runner(model, isa, dtype="float32", **settings):
    """`isa` may also be another back end."""
    backend = isa if isa in ("reference", "triton") else "cpu"
    return build(backend, blueprint(model, dtype, isa=isa, **settings))


def outputs(runner, length, *, steps=(1024,), blocks=range(64), rotation=0):
    """The output rows for tokens 0 to `length`, computed in chunks whose sizes cycle through `steps`."""
    rows, sizes = [], itertools.cycle(steps)
    while (done := sum(map(len, rows))) < length:
        tokens = list(range(done, min(length, done + next(sizes))))
        runner.run([Chunk(tokens, done, list(blocks), rotation, len(tokens))], [])
        rows.append(runner.logits(len(tokens)))
    return np.concatenate(rows)


def assert_close(actual, expected):
    """On every row, to float32's error in a long sum.

    That holds for bfloat16 and 8-bit codes too: the toys round only what all back ends have to the bit.
    """
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


def assert_close_in(dtype, actual, expected):
    """For kernels that round values on their way to `dtype`, such as attention's queries and weights.

    One rounding moves a value by up to a share `unit` of it. The bound is two, of the largest value.
    """
    if dtype == "float32":
        return assert_close(actual, expected)
    unit = UNITS[dtype]
    return np.testing.assert_allclose(actual, expected, rtol=0, atol=2 * unit * np.abs(expected).max())


def assert_same_bits(actual, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))
