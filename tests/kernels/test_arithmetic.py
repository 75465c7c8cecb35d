"""The arithmetic's rules, against exact numbers. Pinned hashes then hold every CPU to them."""

from fractions import Fraction

import numpy as np
import pytest

from baton_kernels import ops
from baton_kernels.step import Chunk
from tests.kernels import toys
from tests.kernels.isas import every_isa


def to_float32(exact):
    """Rounded once."""
    near = np.float32(float(exact))
    candidates = (near, np.nextafter(near, np.float32("inf")), np.nextafter(near, np.float32("-inf")))
    return min(
        candidates, key=lambda each: (abs(Fraction(float(each)) - exact), int(each.view(np.uint32)) % 2)
    )


def matmul(isa, dtype, x, matrix):
    model = ops.Linear(ops.Embed(toys.given(x)), ops.Projection(toys.given(matrix)))
    return toys.outputs(toys.runner(model, isa, matrices=dtype), len(x))


@every_isa
def test_a_float32_multiply_add_is_rounded_once(isa):
    # 1 + 2**-24 * (1 + a little): in float64 the sum is a tie, which a second rounding breaks wrongly.
    near_tie = [1, 641 * 2.0**-28], [1, 6_700_417 * 2.0**-28]
    x, matrix = (np.vstack([toys.random(40, 2, seed=n).read(), np.float32(near_tie[n])]) for n in (0, 1))
    first = x[:, :1] * matrix[:, 0]
    expected = [
        [
            to_float32(Fraction(float(first[i, j])) + Fraction(float(a)) * Fraction(float(b)))
            for j, b in enumerate(matrix[:, 1])
        ]
        for i, a in enumerate(x[:, 1])
    ]
    assert expected[-1][-1] > 1
    toys.assert_same_bits(matmul(isa, "float32", x, matrix), np.float32(expected))


@every_isa
def test_bfloat16_rounds_both_sides_and_adds_the_second_of_a_pair_first(isa):
    import torch

    x, matrix = (
        toys.random(20, 50, seed=seed).read() * np.float32(2) ** (np.arange(50) % 7) for seed in (0, 1)
    )
    left, right = (torch.tensor(each).bfloat16().float().numpy() for each in (x, matrix))
    expected = np.zeros((20, 20), np.float32)
    for term in np.arange(50) ^ 1:
        expected += left[:, term, None] * right[:, term]
    toys.assert_same_bits(matmul(isa, "bfloat16", x, matrix), expected)


@pytest.mark.parametrize("position", [1, 4097, 131_071, 2**21 + 3])
def test_ropes_cosines_and_sines_are_the_nearest_floats(position):
    table = toys.rope(256)
    model = ops.Rope(ops.Embed(toys.given([[1] * 256 + [0] * 256])), table, 512)
    runner = toys.runner(model, "portable")
    runner.run([Chunk([0], position, [0] * (position // 16 + 1), 0, 1)], [])
    angles = (np.float32(position) * np.float32(table.rotations[0].frequencies)).astype(np.float64)
    toys.assert_same_bits(runner.logits(1)[0], np.float32([*np.cos(angles), *np.sin(angles)]))
