"""Norms on q and k, rope, the cache write and attention, for every type of cache."""

import numpy as np
import pytest

from baton_kernels.reference.cache import DTYPES, quantize
from baton_kernels.step import Chunk
from tests.kernels import toys
from tests.kernels.isas import every_isa
from tests.kernels.models import GROUPED, LENGTH, SHAPES, Heads
from tests.kernels.toys import EIGHT_BIT, every_cache

every_shape = pytest.mark.parametrize("heads", SHAPES.values(), ids=SHAPES)


@every_isa
@every_cache
@every_shape
def test_attention_matches_the_reference(heads, isa, dtype, kv):
    expected = toys.outputs(heads.runner("reference", dtype, kv), LENGTH, rotation=1)
    actual = toys.outputs(heads.runner(isa, dtype, kv), LENGTH, rotation=1)
    toys.assert_close_in(dtype, actual, expected)


@every_isa
@every_cache
@every_shape
def test_a_query_has_the_same_bits_in_any_chunk_block_and_thread(heads, isa, dtype, kv):
    whole = toys.outputs(heads.runner(isa, dtype, kv, threads=1), LENGTH)
    runner = heads.runner(isa, dtype, kv, threads=3)
    block_bytes = runner.read_blocks([0]).size
    runner.stage_blocks(np.full((128, block_bytes), 0xFF, np.uint8))(range(128))  # NaN in every type
    scattered = np.random.default_rng(0).permutation(128).tolist()
    toys.assert_same_bits(
        toys.outputs(runner, LENGTH, steps=(1, 1, 2, 61, 1, 5, 16), blocks=scattered), whole
    )


@every_isa
@every_cache
def test_sequences_of_either_rotation_keep_their_bits_in_one_step(isa, dtype, kv):
    runner = GROUPED.runner(isa, dtype, kv)
    lengths = (300, 1, 47)
    alone = [toys.outputs(runner, length, rotation=n % 2) for n, length in enumerate(lengths)]
    chunks = [
        Chunk(list(range(length)), 0, list(range(40 * n, 40 * n + 40)), n % 2, length)
        for n, length in enumerate(lengths)
    ]
    runner.run(chunks, [])
    toys.assert_same_bits(runner.logits(sum(lengths)), np.concatenate(alone))


@every_isa
@pytest.mark.parametrize("kv", EIGHT_BIT)
def test_values_round_to_the_codes_that_torch_gives(isa, kv):
    import torch

    heads, generator = Heads(1, 1, 64, pairs=1, window=1), np.random.default_rng(1)
    qkv = generator.standard_normal((LENGTH, 192)) * np.exp(3 * generator.standard_normal((LENGTH, 192)))
    table = toys.given(qkv)
    codes, scales = quantize(torch.tensor(table.read()[:, 128:]), DTYPES[kv])
    seen = toys.outputs(heads.runner(isa, "float32", kv, table), LENGTH)  # each query sees its own value only
    np.testing.assert_array_equal(seen, (codes.float() * scales[:, None]).numpy())


@every_isa
@every_cache
@pytest.mark.parametrize("size", [0, 10_000])
def test_keys_of_extreme_size_give_finite_results_whatever_came_before(isa, dtype, kv, size):
    qkv = toys.random(LENGTH, 640, scale=1).read().copy()
    qkv[:40, 384:] *= size
    fresh, used = (GROUPED.runner(isa, dtype, kv, toys.given(qkv)) for _ in range(2))
    used.run([Chunk(list(range(100, 200)), 0, list(range(64)))], [])
    toys.assert_same_bits(toys.outputs(used, 80), toys.outputs(fresh, 80))


@every_isa
@every_cache
@pytest.mark.parametrize("column", [400, 600], ids=["key", "value"])
def test_nan_in_one_sequence_is_reported_and_reaches_no_other(isa, dtype, kv, column):
    qkv = toys.random(LENGTH, 640, scale=1).read().copy()
    qkv[500, column] = np.nan
    runner = GROUPED.runner(isa, dtype, kv, toys.given(qkv))
    alone = toys.outputs(runner, 20)
    result = runner.run([Chunk([499, 500, 501], 0, [70]), Chunk(list(range(20)), 0, [71, 72], 0, 20)], [])
    assert result.broken == [True, False]
    toys.assert_same_bits(runner.logits(20), alone)


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        (Chunk([LENGTH], 0, [0]), "outside the vocabulary"),
        (Chunk([1], 0, [128]), "outside the pool"),
        (Chunk([1], 16, [0]), "lacks blocks"),
        (Chunk([1], 0, [0], rotation=2), "no such rotation"),
    ],
)
def test_a_step_that_would_leave_its_memory_is_refused(chunk, message):
    with pytest.raises(ValueError, match=message):
        GROUPED.runner("portable", "float32", "float32").run([chunk], [])
