"""Matrix products, with all that is fused into them, and experts."""

import numpy as np
import pytest

from baton_kernels.ops import FeedForward, Mixture
from tests.kernels import toys
from tests.kernels.toys import every_dtype, every_isa

ROWS = 211  # more than one block of rows, and no multiple of a tile


def dense(inputs, outputs):
    table, head = toys.random(ROWS, inputs, scale=1), toys.random(37, inputs, seed=1)
    gate, up, down = (
        toys.random(outputs, inputs),
        toys.random(outputs, inputs, seed=2),
        toys.random(inputs, outputs),
    )
    norm, bias = toys.norm(inputs), toys.random(inputs)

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
    "experts": experts(),
    "tied experts": experts(toys.given(np.zeros((19, 45))), toys.given(np.zeros(19))),
}
every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


@every_isa
@every_dtype
@every_model
def test_products_match_the_reference(model, isa, dtype):
    expected = toys.outputs(toys.runner(model, "reference", dtype), ROWS)
    toys.assert_close(toys.outputs(toys.runner(model, isa, dtype), ROWS), expected, isa, dtype)


@every_isa
@every_dtype
@every_model
def test_a_row_has_the_same_bits_among_any_rows_and_threads(model, isa, dtype):
    together = toys.outputs(toys.runner(model, isa, dtype, threads=1), ROWS)
    for threads in (2, 5):
        runner = toys.runner(model, isa, dtype, threads=threads)
        toys.assert_same_bits(toys.outputs(runner, ROWS, steps=(*range(1, 15), 100)), together)
