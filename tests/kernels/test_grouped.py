"""Weights that are quantized in groups: their matmul, their embedding, and the search for their scales."""

import numpy as np
import pytest

from baton_kernels import int4
from baton_kernels.cpu import _native
from baton_kernels.ops import Embed, Linear, Projection
from baton_kernels.weights import quantized
from tests.kernels import models, toys
from tests.kernels.isas import every_isa
from tests.kernels.models import GROUPINGS, ROWS

every_grouping = pytest.mark.parametrize("grouping", GROUPINGS.values(), ids=GROUPINGS)


@every_isa
@every_grouping
def test_a_matmul_matches_the_reference_with_the_same_bits_among_any_rows_and_threads(
    isa, grouping, monkeypatch
):
    model = models.grouped(grouping)
    together, expected = (
        toys.outputs(toys.runner(model, name, threads=1), ROWS) for name in (isa, "reference")
    )
    for rows in (slice(2), slice(2, None)):  # the first two are far larger
        toys.assert_close(together[rows], expected[rows])
    monkeypatch.setattr("baton_kernels.cpu._native.has_dot_product", lambda isa: False)
    toys.assert_same_bits(
        toys.outputs(toys.runner(model, isa, threads=5), ROWS, steps=(*range(1, 9), 100)), together
    )


@every_isa
@every_grouping
def test_an_embedding_has_the_values_that_came_in_the_file(isa, grouping):
    table = toys.grouped(37, 256 + 3 * grouping.size, grouping)
    np.testing.assert_array_equal(toys.outputs(toys.runner(Embed(table), isa), 37), table.read())


def searched(values, grouping=int4.FOUR_BITS, norm=None):
    return quantized(int4.Searched(toys.given(values).view, grouping, norm and norm.view))


@every_isa
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_int4_hides_no_value_that_is_not_finite(isa, value):
    def finite(x, matrix):
        model = Linear(Embed(toys.given(x)), Projection(searched(matrix)))
        return np.isfinite(toys.outputs(toys.runner(model, isa), 3)).tolist()

    sound, spoilt = np.ones((3, 96)), np.ones((3, 96))
    spoilt[1, 69] = value
    assert finite(spoilt, sound) == [[True] * 3, [False] * 3, [True] * 3]
    assert finite(sound, spoilt) == [[True, False, True]] * 3


@pytest.mark.parametrize("grouping", [int4.FOUR_BITS, int4.FIVE_BITS, int4.SIX_BITS], ids=["4", "5", "6"])
def test_the_search_beats_plain_rounding_with_the_same_codes_on_every_isa(grouping, monkeypatch):
    values = np.float32(np.random.default_rng(0).standard_normal((21, 288)) * np.logspace(-9, 3, 21)[:, None])
    values[3, :32] = values[4] = 0
    found = []
    for isa in _native.instruction_sets():
        monkeypatch.setattr(_native, "instruction_sets", lambda isa=isa: [isa])
        found.append(searched(values, grouping).groups())
    assert all(np.array_equal(a, b) for other in found for a, b in zip(found[0], other, strict=True))

    groups = values.reshape(21, -1, 32)
    step = np.abs(groups).max(2, keepdims=True) / (len(grouping.levels) // 2 - 1) + 1e-30
    plain = np.square(np.round(groups / step) * step - groups).sum((1, 2))
    assert (np.square(found[0].values(grouping) - values).sum(1) <= plain).all()


def test_inputs_that_the_norm_makes_large_are_kept_closer():
    values, norm = toys.random(64, 256).read(), toys.given([8, 1, 1, 1, 1, 1, 1, 1] * 32)
    plain, weighted = (
        np.square(searched(values, norm=each).read() - values)[:, ::8].mean() for each in (None, norm)
    )
    assert weighted < 0.8 * plain
