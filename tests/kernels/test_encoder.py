"""Encoders on the CPU. tests/engine/test_any_cpu.py holds every instruction set to the same bits."""

import math
from dataclasses import replace

import numpy as np
import pytest

from baton_kernels import fusion, ops
from baton_kernels.backend import BackendError
from baton_kernels.build import build_encoder
from baton_kernels.cpu import _native, self_test
from baton_kernels.encoder import EncoderInputs
from tests.kernels import encoders, models, toys
from tests.kernels.encoders import ENCODERS
from tests.kernels.isas import every_isa

BEST = _native.instruction_sets()[0]
every_encoder = pytest.mark.parametrize("model", ENCODERS.values(), ids=ENCODERS)


def encode(model, isa=BEST, dtype="float32", **settings):
    return encoders.encoder(model, isa, dtype, **settings).encode(encoders.inputs(model))


def of_rows(build, rows):
    """Encode one sequence of these rows."""
    inputs = EncoderInputs(np.array([len(rows)]), np.zeros((0, len(rows)), np.int64), np.float32(rows))
    return encoders.encoder(build(ops.HiddenStates(len(rows[0]))), BEST).encode(inputs)


@toys.every_dtype
@every_encoder
def test_it_matches_the_reference_with_the_same_bits_among_any_sequences(model, dtype):
    encoders.check(model, BEST, dtype)


@every_encoder
def test_bits_depend_on_neither_threads_nor_fusion(model, monkeypatch):
    alone = encode(model, threads=1)
    monkeypatch.setattr(fusion, "fuse", lambda graph: graph)
    toys.assert_same_bits(encode(model, threads=5), alone)


def test_int8_weights_match_the_reference():
    toys.assert_close(*(encode(ENCODERS["gelu"], isa, matrices="int8") for isa in (BEST, "reference")))


@toys.every_dtype
@pytest.mark.parametrize(
    "settings",
    [{}, {"window": 70}, {"distance_bias": toys.random(4, 601, scale=2).encoded("float32")}],
    ids=list,
)
def test_attention_reaches_across_segments_of_keys(dtype, settings):
    model = encoders.attention(4, 2, 24, **settings)

    def outputs(backend, lengths, threads=2):
        blueprint = replace(encoders.blueprint(model, dtype, threads=threads), max_rows=1024)
        return build_encoder(backend, blueprint).encode(encoders.inputs(model, lengths))

    together = outputs("cpu", (555, 1, 257))
    toys.assert_close_in(dtype, together, outputs("reference", (555, 1, 257)))
    toys.assert_same_bits(outputs("cpu", (555,), threads=7), together[:555])


@pytest.mark.parametrize("name", ["72 wide, turned by two axes", "pooled sequences", "pooled runs"])
def test_a_step_that_runs_in_parts_keeps_its_bits(name, monkeypatch):
    whole = encode(ENCODERS[name])
    monkeypatch.setattr("baton_kernels.cpu.encoder._ROWS_PER_THREAD", 20)
    toys.assert_same_bits(encode(ENCODERS[name]), whole)


def test_ops_on_every_row_may_follow_a_pool():
    x = ops.HiddenStates(40)
    model = ops.Pool(x, "mean") + ops.Pool(ops.Linear(x, models.projection(40, 40)), "max")
    encoders.check(model, BEST, "float32")


@pytest.mark.parametrize("kind", ["silu", "gelu", "relu", "sigmoid", "identity"])
def test_a_missing_up_counts_as_one_but_in_an_expert_as_the_gate(kind):
    x, activation = ops.HiddenStates(40), ops.Activation(kind)
    expert = ops.Expert(models.projection(21, 40), None, models.projection(40, 21))
    experts = ops.Experts(x, ops.Route(ops.Slice(x, 0, 2), 2, "softmax"), (expert, expert), activation)
    model = ops.Concat(ops.Activate(ops.Linear(x, expert.gate), activation), experts, 1)
    toys.assert_close(encode(model), encode(model, "reference"))


def test_gelu_is_within_two_units_in_the_last_place_of_its_input():
    x = np.float32([*np.linspace(-20, 20, 4001), 1e-20, -1e-20, 1e30, -1e30])
    (found,) = of_rows(lambda given: ops.Activate(given, ops.Activation("gelu")), [x])
    exact = np.array([value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()])
    assert (np.abs(found - exact) <= 2 * 2.0**-23 * np.abs(x)).all()
    assert found[-1] == 0


@pytest.mark.parametrize(
    "build",
    [
        lambda x: ops.Pool(x, "max"),
        lambda x: ops.Clamp(x, 0, 1),
        lambda x: ops.Activate(x, ops.Activation("gelu")),
    ],
    ids=["max", "clamp", "gelu"],
)
def test_a_nan_is_not_hidden(build):
    found = of_rows(build, [[np.nan, 1, 1], [2, np.nan, 2], [3, 3, 3]])
    assert np.isnan(found).any(axis=0).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gelu", {"ids": np.array([[0] * 4, [3] * 4])}, "an id is outside its table"),
        ("gelu", {"ids": np.array([[-1] * 4, [0] * 4])}, "an id is outside its table"),
        ("gelu", {"ids": np.array([[1 << 32] * 4, [0] * 4])}, "an id is outside its table"),
        ("gelu", {"ids": np.zeros((1, 4), np.int64)}, "an id in each column"),
        ("gelu", {"lengths": np.array([4, 0])}, "a sequence is empty"),
        ("gelu", {"lengths": np.array([1] * 9)}, "too many sequences"),
        ("pooled runs", {"lengths": np.array([200, 60])}, "too large"),
        ("pooled runs", {"lengths": np.array([1, 3])}, "whole number of pooled runs"),
        ("pooled runs", {"hidden_states": None}, r"hidden states of shape \(4, 75\)"),
    ],
)
def test_a_step_that_does_not_fit_is_refused(name, change, message):
    with pytest.raises(ValueError, match=message):
        encoders.encoder(ENCODERS[name], BEST).encode(encoders.inputs(ENCODERS[name], [4])._replace(**change))


def test_heads_that_are_too_wide_are_refused():
    with pytest.raises(BackendError, match="heads are 592 wide"):
        encoders.encoder(encoders.attention(1, 1, 592), BEST)


@every_isa
@toys.every_dtype
def test_every_instruction_set_passes_the_self_test(isa, dtype):
    assert self_test.choose(isa, dtype, None) == (isa, self_test.ARITHMETIC)


def test_an_encoder_that_fails_the_self_test_has_an_arithmetic_of_its_own(monkeypatch):
    monkeypatch.setattr(self_test, "_encoder_results", lambda isa, dtype: b"wrong")
    assert encoders.encoder(ENCODERS["gelu"], BEST).arithmetic != self_test.ARITHMETIC
