"""Encoders on the Triton kernels: each op against the reference, and the checks at start-up."""

import pytest

from baton_kernels.backend import BackendError
from baton_kernels.triton.device import Device
from baton_kernels.triton.encoder import TritonEncoder
from tests.kernels import encoders
from tests.kernels.encoders import ENCODERS
from tests.kernels.triton.card import HALF, swept

CASES = [(name, dtype) for name in ENCODERS for dtype in ("float32", HALF)]


@pytest.mark.parametrize(("name", "dtype"), swept(CASES, [("grouped, causal, turned", HALF), ("gelu", HALF)]))
def test_an_encoder_matches_the_reference_with_the_same_bits_among_any_sequences(name, dtype):
    encoders.check(ENCODERS[name], "triton", dtype)


@pytest.mark.parametrize(
    ("name", "kernel", "op"),
    swept(
        [
            ("pooled runs", "_pool", "Pool"),
            ("biased by distance", "_self_attend", "SelfAttention"),
            ("72 wide, turned by two axes", "_angles", "Rope"),
            ("gelu", "_normalize", "LayerNorm"),
        ],
        [("pooled runs", "_pool", "Pool")],
    ),
)
def test_a_kernel_that_is_compiled_wrongly_stops_the_start(name, kernel, op):
    class Card(Device):
        runs_self_test, spoilt = True, None

        def run(self, launched, grid, *arguments, **named):
            super().run(launched, grid, *arguments, **named)
            if launched.fn.__name__ == self.spoilt:
                arguments[launched.arg_names.index("out")].zero_()

    blueprint, card = encoders.blueprint(ENCODERS[name]), Card(**vars(Device.find()))
    assert "self-test" in TritonEncoder(blueprint, card).arithmetic
    Card.spoilt = kernel
    with pytest.raises(BackendError, match=f"kernel for {op} differs"):
        TritonEncoder(blueprint, card)
