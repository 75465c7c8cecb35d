"""Small encoders with awkward shapes for every op of theirs, which every back end is tested on."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from baton_kernels import ops
from baton_kernels.build import build_encoder
from baton_kernels.encoder import EncoderBlueprint, EncoderInputs
from baton_kernels.graph import Graph
from tests.kernels import models, toys

VOCABULARY = 97
LENGTHS = (4, 72, 20, 136)  # around the tiles of attention, and all whole runs of four


def attention(queries, keys, size, *, rope=None, **settings):
    x = ops.Embed(toys.inputs(VOCABULARY, (queries + 2 * keys) * size))
    ends = np.cumsum([0, queries, keys, keys]) * size
    q, k, v = (ops.Slice(x, int(ends[at]), int(ends[at + 1])) for at in range(3))
    if rope:
        q, k = (ops.Rope(each, rope, size) for each in (q, k))
    return ops.SelfAttention(q, k, v, size, size**-0.5, **settings)


def feed_forward(activation):
    """The norms come last. Back ends differ in a norm's last bit, and would round it differently."""
    x = ops.Embed(toys.inputs(VOCABULARY, 45)) + ops.Embed(toys.inputs(3, 45), column=1)
    hidden = ops.Activate(ops.Linear(x, models.projection(45, 45, bias=True)), activation)
    normed = ops.LayerNorm(
        hidden + ops.Activate(x, activation), toys.random(45), toys.random(45, seed=1), 1e-12
    )
    return ops.LayerNorm(ops.Clamp(normed, -1.5, 2.0), toys.random(45, seed=2), None, 1e-5)


def pools(size=None):
    x = ops.Slice(ops.HiddenStates(75), 3, 73)
    pooled = ops.Pool(x, "first", size)
    for kind in ("last", "mean", "max", *["concat"] * bool(size)):
        pooled = ops.Concat(pooled, ops.Pool(x, kind, size), 1)
    return pooled


ONE_REGIME = ops.RopeTable(toys.rope(12).rotations[:1])
ENCODERS = {
    "plain attention": attention(3, 3, 32),
    "72 wide, turned by two axes": attention(2, 2, 72, rope=replace(ONE_REGIME, axes=(1, 2) * 6)),
    "grouped, causal, turned": attention(4, 2, 24, rope=ONE_REGIME, causal=True),
    "256 wide, windowed": attention(2, 1, 256, window=9),
    "biased by distance": attention(2, 2, 64, distance_bias=toys.random(2, 21, scale=2).encoded("float32")),
    "gelu": feed_forward(ops.Activation("gelu")),
    "gelu_tanh": feed_forward(models.GELU),
    "pooled sequences": pools(),
    "pooled runs": pools(4),
    "a head on the first row": ops.Linear(ops.Pool(ops.HiddenStates(40), "first"), models.projection(1, 40)),
}


def blueprint(model, dtype="float32", *, matrices=None, isa=None, threads=2):
    graph = Graph({"embeddings": model}).encoded(matrices or dtype, dtype)
    return EncoderBlueprint(graph, dtype, 256, 8, Path(os.environ.get("BATON_CACHE_DIR", "")), threads, isa)


def encoder(model, isa, dtype="float32", **settings):
    """`isa` may also be another back end."""
    backend = isa if isa in ("reference", "triton") else "cpu"
    return build_encoder(backend, blueprint(model, dtype, isa=isa, **settings))


def inputs(model, lengths=LENGTHS):
    """A step of sequences that each depend on their length alone."""
    given = [node.width for node in Graph({"": model}).nodes if isinstance(node, ops.HiddenStates)]
    ids = [
        np.random.default_rng(length).integers([[VOCABULARY], [3], [40]], size=(3, length))
        for length in lengths
    ]
    rows = np.concatenate([toys.inputs(length, *given).read() for length in lengths]) if given else None
    return EncoderInputs(np.array(lengths), np.concatenate(ids, 1), rows)


def check(model, isa, dtype):
    """A step matches the reference, and each sequence has the same bits alone as among the others."""
    own = encoder(model, isa, dtype)
    together = own.encode(inputs(model))
    toys.assert_close_in(dtype, together, encoder(model, "reference", dtype).encode(inputs(model)))
    toys.assert_same_bits(np.concatenate([own.encode(inputs(model, [each])) for each in LENGTHS]), together)
