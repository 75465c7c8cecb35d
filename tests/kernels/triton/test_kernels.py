"""Each Triton kernel against the reference, and against itself among other rows."""

from dataclasses import replace
from functools import partial
from itertools import pairwise, product

import numpy as np
import pytest

from baton_kernels import ops, weights
from baton_kernels.graph import Graph
from baton_kernels.step import BlocksAt, Chunk
from baton_kernels.triton import matrices, sizes
from baton_kernels.triton.device import DTYPES, Device
from baton_kernels.triton.embedding import embed
from tests.kernels import adapters, models, toys
from tests.kernels.models import GROUPED, GROUPINGS, Heads
from tests.kernels.toys import EIGHT_BIT
from tests.kernels.triton.card import HALF, INTERPRETED, every_dtype, swept

SHAPES = models.SHAPES | {"more heads than a tile": Heads(70, 1, 16, pairs=8, window=20)}
ROWS = 70  # more than a tile
LENGTH = 275  # more than a segment


def latent():
    """Heads with matrices of their own, joined to others, and norms in groups."""
    x = ops.Embed(toys.inputs(ROWS, 72))
    heads = ops.HeadLinear(ops.Slice(x, 0, 60), tuple(toys.random(9, 20, seed=n) for n in range(3)))
    gated = ops.Glu(ops.Slice(x, 3, 4), ops.Concat(heads, ops.Slice(x, 60, 72), 3), ops.Activation("sigmoid"))
    return ops.Norm(gated, ops.RMSNorm(toys.norm(39).weight, 1e-5, groups=3))


def squaring_experts():
    """Experts with no up matrix, which are chosen from the best groups."""
    x = ops.Embed(toys.inputs(ROWS, 12))
    route = ops.Route(x, 3, "sigmoid", True, toys.random(12, scale=0.1), groups=4, top_groups=2)
    each = [ops.Expert(models.projection(21, 12, n), None, models.projection(12, 21, n)) for n in range(12)]
    return ops.Experts(x, route, tuple(each), ops.Activation("relu"))


MODELS = models.MODELS | {"latent": latent(), "squaring experts": squaring_experts()}
CACHES = [(dtype, kv) for dtype in ("float32", HALF) for kv in (dtype, *EIGHT_BIT)]
# The interpreter is slow, so there each cache gets one of the shapes.
ATTENTIONS = [
    (shape, *cache)
    for row, cache in enumerate(CACHES)
    for column, shape in enumerate(SHAPES)
    if not INTERPRETED or (row + 4) % len(SHAPES) == column
]


def check_rows(runner, expected, close):
    together = toys.outputs(runner, ROWS)
    close(together, expected)
    toys.assert_same_bits(toys.outputs(runner, 12, steps=(1, 11)), together[:12])
    runner.run([Chunk([ROWS - 1], ROWS - 1, list(range(64)), 0, 1)], [])
    toys.assert_same_bits(runner.logits(1), together[-1:])


@pytest.mark.parametrize("matrices", swept(["float32", HALF], [HALF]))
@pytest.mark.parametrize(
    "name", swept(MODELS, ["odd", "clamped", "scaled experts", "elementwise", "latent", "squaring experts"])
)
def test_matmuls_match_the_reference_with_the_same_bits_among_any_rows(name, matrices):
    runner, reference = (
        toys.runner(MODELS[name], each, matrices=matrices) for each in ("triton", "reference")
    )
    check_rows(runner, toys.outputs(reference, ROWS), partial(toys.assert_close_in, matrices))


@pytest.mark.parametrize("dtype", swept(["float32", HALF], [HALF]))
def test_adapters_match_the_reference_and_keep_their_bits_in_any_slot_and_company(dtype):
    adapters.check("triton", dtype)


def unpacked(weight, dtype):
    """Return a quantized matrix as the kernels dequantize it."""
    stack = matrices.load(Device.find(), [weight], DTYPES[dtype])
    return embed(Device.find(), None, stack).cpu().numpy()


def with_weights(model, change):
    def rewrite(_, node):
        if not isinstance(node, ops.Linear):
            return node
        return replace(node, projection=ops.Projection(change(node.projection.weight)))

    return Graph({"logits": model}).rewritten(rewrite).logits


@pytest.mark.parametrize("name", GROUPINGS)
def test_every_format_unpacks_to_its_values_rounded_to_the_dtype(name):
    grouping = GROUPINGS[name]
    weight = toys.grouped(37, 256 + 3 * grouping.size, grouping)
    np.testing.assert_array_equal(unpacked(weight, "float32"), weight.read())
    # The scale and the product are rounded, and so is an offset, which may be as large as any weight.
    roundings = 2 if grouping.offsets == "none" else 3
    groups = np.abs(weight.read()).reshape(37, -1, grouping.size)
    bounds = groups if grouping.offsets == "none" else groups.max(2, keepdims=True).repeat(grouping.size, 2)
    error = np.abs(unpacked(weight, HALF) - weight.read())
    assert (error <= roundings * toys.UNITS[HALF] * bounds.reshape(error.shape)).all()


def test_fp8_stays_in_its_codes_through_slices_and_joins_and_shows_a_nan():
    weight = weights.join(toys.fp8(37, 160)[3::2], toys.fp8(20, 160, (1, 160), seed=1)).encoded(HALF)
    assert matrices.load(Device.find(), [weight], DTYPES[HALF]).data.nbytes == 40 * 256 * 8.5 / 8
    np.testing.assert_allclose(unpacked(weight, HALF), weight.read(), rtol=2 * toys.UNITS[HALF], atol=2**-24)
    codes = replace(toys.fp8(1, 64).view.codes, source=weights.Source(lambda *_: bytes(63) + b"\xff", str))
    spoilt = weights.Weight(replace(toys.fp8(1, 64).view, codes=codes), HALF)
    assert np.isnan(unpacked(spoilt, HALF)).tolist() == [[False] * 32 + [True] * 32]


@pytest.mark.parametrize("name", ["int5", "Q2_K", "IQ2_S", "Q4_K", "Q6_K", "Q8_0"])
def test_a_matrix_takes_the_bytes_that_the_plan_counts(name):
    weight = toys.grouped(37, 288, GROUPINGS[name])
    planned = sizes.weight_bytes(Graph({"logits": ops.Embed(weight)}), HALF)
    assert matrices.load(Device.find(), [weight], DTYPES[HALF]).data.nbytes == planned


@every_dtype
def test_int8_rounds_each_weight_to_the_nearest_of_its_groups_levels(dtype):
    weight = toys.random(37, 160, scale=1).encoded("int8")
    steps = np.abs(weight.read()).reshape(37, -1, 32).max(2).repeat(32, 1) / 127
    unit = toys.UNITS[dtype]
    assert (np.abs(unpacked(weight, dtype) - weight.read()) <= steps * (0.5 + 128 * unit)).all()


@pytest.mark.parametrize(
    ("name", "dtype"),
    swept([*product([*GROUPINGS, "int8"], ("float32", HALF))], [("Q6_K", "float32"), ("int4", HALF)]),
)
def test_a_quantized_product_has_the_bits_of_its_unpacked_weights_among_any_rows(name, dtype):
    model = models.grouped(GROUPINGS.get(name, GROUPINGS["Q8_0"]))
    if name == "int8":
        model = with_weights(model, lambda weight: toys.given(weight.read()).encoded("int8"))
    plain = with_weights(model, lambda weight: toys.given(unpacked(weight, dtype)))
    expected = toys.outputs(toys.runner(plain, "triton", dtype), ROWS)
    check_rows(toys.runner(model, "triton", dtype), expected, toys.assert_same_bits)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_int8_hides_no_value_that_is_not_finite(value):
    def finite(x, matrix):
        model = ops.Linear(ops.Embed(toys.given(x)), ops.Projection(toys.given(matrix)))
        return np.isfinite(toys.outputs(toys.runner(model, "triton", matrices="int8"), 3)).tolist()

    sound, spoilt = np.ones((3, 70)), np.ones((3, 70))
    spoilt[1, 69] = value
    assert finite(spoilt, sound) == [[True] * 3, [False] * 3, [True] * 3]
    assert finite(sound, spoilt) == [[True, False, True]] * 3


@pytest.mark.parametrize("delta", [False, True], ids=["mamba", "gated delta"])
def test_a_state_matches_the_reference_and_goes_on_from_any_save(delta):
    x = ops.Conv(
        ops.Embed(toys.inputs(ROWS, 52)), toys.random(52, 4).encoded("float32"), toys.random(52), True
    )
    values, q, k, dt, beta = (ops.Slice(x, *ends) for ends in pairwise((0, 36, 42, 48, 50, 52)))
    own = {"beta": beta, "tiled": True} if delta else {"skip": toys.random(2)}
    model = ops.Scan(values, q, k, 6, dt, toys.random(2), toys.given([-0.5, -2]), **own)
    columns = toys.blueprint(model).cache.state_blocks
    first, second, third = (list(range(at * columns, (at + 1) * columns)) for at in (1, 2, 3))

    def run(runner, start, end, state, *saves):
        runner.run([Chunk(list(range(start, end)), start, [0, 0], 0, end - start, (), state, saves)], [])
        return runner.logits(end - start)

    runner = toys.runner(model, "triton")
    whole = run(runner, 0, 19, (), BlocksAt(11, second), BlocksAt(2, first))
    toys.assert_close(whole, run(toys.runner(model, "reference"), 0, 19, ()))
    toys.assert_same_bits(run(runner, 11, 19, second), whole[11:])
    toys.assert_same_bits(run(runner, 2, 4, first, BlocksAt(1, first), BlocksAt(2, third)), whole[2:4])
    toys.assert_same_bits(run(runner, 3, 6, first), whole[3:6])
    toys.assert_same_bits(run(runner, 4, 6, third), whole[4:6])


@pytest.mark.parametrize(("shape", "dtype", "kv"), swept(ATTENTIONS, [ATTENTIONS[-1]]))
def test_attention_matches_the_reference_with_the_same_bits_in_any_chunk_and_block(
    shape, dtype, kv, monkeypatch
):
    runner = SHAPES[shape].runner("triton", dtype, kv)
    with (
        monkeypatch.context() as patch
    ):  # as in a large step, where one program folds all of a tile's segments
        patch.setattr("baton_kernels.triton.batch._ENOUGH_ITEMS", 1)
        whole = toys.outputs(runner, LENGTH, rotation=1)
    unrounded = "float32" if kv == "int8" else dtype  # only a CPU rounds its queries to int8
    expected = toys.outputs(SHAPES[shape].runner("reference", unrounded, kv), LENGTH, rotation=1)
    toys.assert_close_in(dtype, whole, expected)

    # Decode from its blocks, moved elsewhere in a pool that is otherwise NaN in every type.
    blocks, scattered = runner.read_blocks(range(64)), np.random.default_rng(0).permutation(128).tolist()
    runner.stage_blocks(np.full((128, blocks.shape[1]), 0xFF, np.uint8))(range(128))
    kept = 240 // SHAPES[shape].block_size
    runner.stage_blocks(blocks[:kept])(scattered[:kept])
    for start, end in ((240, 255), (255, 256), (256, 257), (257, 272), (272, 275)):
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
