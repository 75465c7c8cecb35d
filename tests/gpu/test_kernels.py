"""Each Triton kernel against the reference, and against itself among other rows."""

import numpy as np
import pytest

from baton_kernels.step import Chunk
from tests.gpu.card import HALF, INTERPRETED, every_dtype
from tests.kernels import models, toys
from tests.kernels.models import GROUPED, Heads
from tests.kernels.toys import EIGHT_BIT

SHAPES = {name: heads for name, heads in models.SHAPES.items() if not heads.sinks}
ROWS = 70  # more than a tile
LENGTH = 275  # more than a segment

MODELS = {name: models.MODELS[name] for name in ("one by one", "odd", "wide")} | {
    "experts": models.experts("sigmoid", selection_bias=toys.random(19, scale=0.1), down_in=None),
    "tied experts": models.experts("sigmoid", tied=True, down_in=None),
    "softmax experts": models.experts("softmax", normalize=False, onto=False, down_in=None),
}
every_model = pytest.mark.parametrize("name", MODELS)
CACHES = [(dtype, kv) for dtype in ("float32", HALF) for kv in (dtype, *EIGHT_BIT)]
# The interpreter is slow, so there each cache gets one of the shapes.
every_attention = pytest.mark.parametrize(
    ("shape", "dtype", "kv"),
    [
        (shape, *cache)
        for row, cache in enumerate(CACHES)
        for column, shape in enumerate(SHAPES)
        if not INTERPRETED or row % len(SHAPES) == column
    ],
)


@every_dtype
@every_model
def test_matmuls_match_the_reference_with_the_same_bits_among_any_rows(name, dtype):
    runner = toys.runner(MODELS[name], "triton", dtype)
    together = toys.outputs(runner, ROWS)
    toys.assert_close_in(dtype, together, toys.outputs(toys.runner(MODELS[name], "reference", dtype), ROWS))
    toys.assert_same_bits(toys.outputs(runner, 12, steps=(1, 1, 3, 7)), together[:12])
    runner.run([Chunk([ROWS - 1], 0, [0], 0, 1)], [])
    toys.assert_same_bits(runner.logits(1), together[-1:])


@every_attention
def test_attention_matches_the_reference_with_the_same_bits_in_any_chunk_and_block(
    shape, dtype, kv, monkeypatch
):
    runner = SHAPES[shape].runner("triton", dtype, kv)
    with (
        monkeypatch.context() as patch
    ):  # as in a large step, where one program folds all of a query's segments
        patch.setattr("baton_kernels.triton.batch._MOST_PARTIALS", 0)
        whole = toys.outputs(runner, LENGTH, rotation=1)
    expected = toys.outputs(SHAPES[shape].runner("reference", dtype, kv), LENGTH, rotation=1)
    toys.assert_close_in(dtype, whole, expected)

    # Decode from its blocks, moved elsewhere in a pool that is otherwise NaN in every type.
    blocks, scattered = runner.read_blocks(range(64)), np.random.default_rng(0).permutation(128).tolist()
    runner.write_blocks(range(128), np.full((128, blocks.shape[1]), 0xFF, np.uint8))
    kept = 240 // SHAPES[shape].block_size
    runner.write_blocks(scattered[:kept], blocks[:kept])
    for start, end in ((240, 255), (255, 256), (256, 257), (257, 274), (274, 275)):
        runner.run([Chunk(list(range(start, end)), start, scattered, 1, end - start)], [])
        toys.assert_same_bits(runner.logits(end - start), whole[start:end])


@every_dtype
def test_sequences_of_either_rotation_keep_their_bits_in_one_step_beside_a_nan(dtype):
    qkv = toys.random(LENGTH, 640, scale=1).read().copy()
    qkv[200, 400], qkv[210, 600] = np.nan, np.inf
    runner, lengths = GROUPED.runner("triton", dtype, "int8", toys.given(qkv)), (23, 1, 12)
    alone = [toys.outputs(runner, length, rotation=n % 2) for n, length in enumerate(lengths)]
    chunks = [
        Chunk(list(range(length)), 0, [2 * n, 2 * n + 1], n % 2, length) for n, length in enumerate(lengths)
    ]
    result = runner.run([Chunk([199, 200], 0, [70]), *chunks, Chunk([210], 0, [71])], [])
    assert result.broken == [True, False, False, False, True]
    toys.assert_same_bits(runner.logits(sum(lengths)), np.concatenate(alone))


@pytest.mark.parametrize("kv", EIGHT_BIT)
def test_values_round_to_the_codes_that_torch_gives(kv):
    import torch

    from baton_kernels.reference.cache import DTYPES, quantize

    generator = np.random.default_rng(1)
    table = toys.given(
        generator.standard_normal((ROWS, 192)) * np.exp(3 * generator.standard_normal((ROWS, 192)))
    )
    codes, scales = quantize(torch.tensor(table.read()[:, 128:]), DTYPES[kv])
    seen = toys.outputs(Heads(1, 1, 64, pairs=1, window=1).runner("triton", "float32", kv, table), ROWS)
    np.testing.assert_array_equal(seen, (codes.float() * scales[:, None]).numpy())
