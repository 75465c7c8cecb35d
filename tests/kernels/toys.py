"""Models of one or two ops on seeded weights. Their inputs are the rows of an embedding table."""

import itertools
import os
from pathlib import Path

import numpy as np
import pytest

from baton_kernels import ops
from baton_kernels.backend import Blueprint
from baton_kernels.build import build
from baton_kernels.graph import Graph
from baton_kernels.step import Chunk
from baton_kernels.weights import constant

EIGHT_BIT = ("int8", "fp8_e4m3", "fp8_e5m2")
CACHES = [(dtype, kv) for dtype in ("float32", "bfloat16") for kv in (dtype, *EIGHT_BIT)]
every_cache = pytest.mark.parametrize(("dtype", "kv"), CACHES)
every_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def given(values):
    return constant(np.asarray(values, np.float32))


def random(*shape, scale=None, seed=0):
    scale = scale or (shape[-1] ** -0.5 if len(shape) == 2 else 1)
    return given(np.random.default_rng([seed, *shape]).standard_normal(shape) * scale)


def inputs(rows, width):
    """Multiples of 1/16, whose squares sum exactly in any order. So every back end gets the same norm."""
    return given(np.round(16 * random(rows, width, scale=1).read()) / 16)


def norm(width, seed=0):
    return ops.RMSNorm(given(1 + random(width, scale=0.2, seed=seed).read()), 1e-5)


def rope(pairs):
    """Of two regimes."""
    frequencies = np.float32(100.0) ** -np.linspace(0, 1, pairs, dtype=np.float32)
    return ops.RopeTable(tuple(ops.Rotation(tuple((frequencies / n).tolist()), float(n**-1)) for n in (1, 4)))


def blueprint(model, dtype="float32", *, matrices=None, kv=None, block_size=16, threads=2, isa=None):
    """`model` is a node, whose value becomes the logits."""
    graph = Graph(ops.Outputs(model)).encoded(matrices or dtype, dtype)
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


def assert_close(actual, expected, isa, dtype):
    """On every row, to float32's error in a long sum.

    That holds for 8-bit codes too, because the toys round only values that all back ends compute to the bit.
    Some kernels round the left operand of a product as well: by 2**-9 a term, or in float16 by 2**-12.
    """
    rounded = {"bfloat16": 2e-2, "float16": 2.5e-3} if isa in ("avx512_bf16", "triton") else {}
    share = rounded.get(dtype, 2e-5)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * np.abs(expected).max())


def assert_same_bits(actual, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))
