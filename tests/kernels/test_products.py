"""Matrix products, with all that is fused into them, and experts."""

import numpy as np
import pytest

from tests.kernels import toys
from tests.kernels.isas import every_isa
from tests.kernels.models import MODELS, ROWS
from tests.kernels.toys import every_dtype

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


@every_isa
@every_model
def test_int8_products_match_the_reference(model, isa):
    expected = toys.outputs(toys.runner(model, "reference", quantized=True), ROWS)
    actual = toys.outputs(toys.runner(model, isa, quantized=True), ROWS)
    toys.assert_close_after_rounding(actual, expected, isa, "float32")


@every_isa
@every_model
def test_int8_bits_depend_on_neither_rows_threads_nor_the_dot_product_instruction(model, isa, monkeypatch):
    together = toys.outputs(toys.runner(model, isa, threads=1, quantized=True), ROWS)
    for threads in (2, 5):
        runner = toys.runner(model, isa, threads=threads, quantized=True)
        toys.assert_same_bits(toys.outputs(runner, ROWS, steps=(*range(1, 15), 100)), together)
        monkeypatch.setattr("baton_kernels.cpu._native.has_dot_product", lambda isa: False)


@every_isa
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_int8_hides_no_value_that_is_not_finite(isa, value):
    def logits(x, matrix):
        table, head = toys.given(x), toys.given(matrix)
        return toys.outputs(
            toys.runner(lambda ops: ops.logits(ops.embed(table), head), isa, quantized=True), 3
        )

    sound, spoilt = np.ones((3, 70)), np.ones((3, 70))
    spoilt[1, 69] = value
    assert np.isfinite(logits(spoilt, sound)).tolist() == [[True] * 3, [False] * 3, [True] * 3]
    assert np.isfinite(logits(sound, spoilt)).tolist() == [[True, False, True]] * 3
