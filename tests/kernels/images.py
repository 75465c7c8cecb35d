"""A small language model that takes images, and the checks that every back end is put through on it."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from baton_kernels import ops
from baton_kernels.build import build
from baton_kernels.step import Chunk, ImageRows
from tests.kernels import toys

HEAD, WIDTH, LENGTH = 24, 96, 300
# Two images touch, and one crosses the end of attention's first segment of keys.
IMAGES = {3: 5, 8: 2, 235: 50}


def model(window=None, *, images=True, sees_whole_images=True):
    x = ops.Embed(toys.inputs(LENGTH, WIDTH))
    x = ops.Splice(x) if images else x
    table = replace(toys.rope(9), axes=(0, 1, 2) * 3 if images else ())
    q, k = (ops.Rope(ops.Slice(x, *ends), table, HEAD) for ends in ((0, 2 * HEAD), (2 * HEAD, 3 * HEAD)))
    kv = ops.CacheWrite(k, ops.Slice(x, 3 * HEAD, WIDTH), HEAD)
    return ops.Attention(q, kv, HEAD**-0.5, window, None, images and sees_whole_images)


def runner(model, isa, dtype="float32", **settings):
    """`isa` may also be another back end."""
    blueprint = replace(toys.blueprint(model, dtype, isa=isa, **settings), max_rows=320, max_outputs=320)
    return build(isa if isa in ("reference", "triton") else "cpu", blueprint)


def _prompt():
    """Return each token's image row, and its positions. After the images, those lag the index by 40."""
    positions = np.tile(np.arange(LENGTH), (3, 1))
    for at, count in IMAGES.items():
        positions[:, at : at + count] = at + np.arange(count) // np.array([[count], [4], [1]]) % 7
    positions[:, 285:] -= 40
    return toys.random(LENGTH, WIDTH, scale=1, seed="image").read(), positions


def chunk(start, stop):
    rows, positions = _prompt()
    plain = Chunk(list(range(start, stop)), start, list(range(20)), 1, stop - start)
    if start >= 285:
        return plain._replace(rope_shift=-40)
    ends = [(max(at, start), min(at + count, stop)) for at, count in IMAGES.items()]
    images = [ImageRows(first - start, rows[first:end]) for first, end in ends if first < end]
    return plain._replace(images=images, rope_positions=positions[:, start:stop])


def outputs(runner, cuts=(), beside=()):
    """Run the prompt in chunks that end at `cuts`. Each step begins with the chunks `beside`."""
    rows = []
    for start, stop in pairwise([0, *cuts, LENGTH]):
        runner.run([*beside, chunk(start, stop)], [])
        rows.append(runner.logits(stop - start))
    return np.concatenate(rows)


def check(isa, dtype, window, sees_whole_images, kv=None):
    graph = model(window, sees_whole_images=sees_whole_images)
    own = runner(graph, isa, dtype, kv=kv)
    own.stage_blocks(np.full((20, own.read_blocks([0]).size), 0xFF, np.uint8))(range(20))  # NaN in every type
    whole = outputs(own)
    toys.assert_close_in(dtype, whole, outputs(runner(graph, "reference", dtype, kv=kv)))
    cuts = (8, 235, 285, 299) if sees_whole_images else (5, 250, 285, 299)
    toys.assert_same_bits(outputs(own, cuts, [Chunk([1, 2, 3], 0, [30], rope_shift=9)]), whole)
    if sees_whole_images:  # as after a cache hit that ends inside an image
        own.run([chunk(240, LENGTH)], [])
        toys.assert_same_bits(own.logits(LENGTH - 240), whole[240:])
    text_only = runner(model(window, images=False), isa, dtype, kv=kv)
    toys.assert_same_bits(toys.outputs(own, 20), toys.outputs(text_only, 20))
