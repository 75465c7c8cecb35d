"""Matmuls with all that is fused into them, experts, and the elementwise ops."""

import numpy as np
import pytest

from baton_kernels import fusion
from baton_kernels.ops import Embed, Linear, Projection
from tests.kernels import toys
from tests.kernels.isas import every_isa
from tests.kernels.models import MODELS, ROWS

every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
every_encoding = pytest.mark.parametrize("matrices", ["float32", "bfloat16", "int8"])


@every_isa
@every_encoding
@every_model
def test_it_matches_the_reference(model, isa, matrices):
    expected = toys.outputs(toys.runner(model, "reference", matrices=matrices), ROWS)
    toys.assert_close(toys.outputs(toys.runner(model, isa, matrices=matrices), ROWS), expected)


@every_isa
@every_encoding
@every_model
def test_bits_depend_on_neither_rows_threads_fusion_nor_the_dot_product(model, isa, matrices, monkeypatch):
    together = toys.outputs(toys.runner(model, isa, matrices=matrices, threads=1), ROWS)
    for threads in (2, 5):
        runner = toys.runner(model, isa, matrices=matrices, threads=threads)
        toys.assert_same_bits(toys.outputs(runner, ROWS, steps=(*range(1, 15), 100)), together)
        monkeypatch.setattr("baton_kernels.cpu._native.has_dot_product", lambda isa: False)
        monkeypatch.setattr(fusion, "fuse", lambda graph: graph)


@every_isa
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_int8_hides_no_value_that_is_not_finite(isa, value):
    def logits(x, matrix):
        model = Linear(Embed(toys.given(x)), Projection(toys.given(matrix)))
        return toys.outputs(toys.runner(model, isa, matrices="int8"), 3)

    sound, spoilt = np.ones((3, 70)), np.ones((3, 70))
    spoilt[1, 69] = value
    assert np.isfinite(logits(spoilt, sound)).tolist() == [[True] * 3, [False] * 3, [True] * 3]
    assert np.isfinite(logits(sound, spoilt)).tolist() == [[True, False, True]] * 3
