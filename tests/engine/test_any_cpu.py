"""One arithmetic: on each instruction set of this machine, and in kernels that were built for others."""

import logging
from functools import cache

import pytest

from baton_kernels.cpu import _native, self_test
from benchmarks.testbed import checkpoints
from tests.engine import bits, driving
from tests.engine.families import CASES
from tests.kernels import foreign
from tests.kernels.isas import every_isa

BEST, *LESSER = _native.instruction_sets()
IN_EVERY_BUILD = ["gpt-oss", "phi-4-mini"]


def builds(every):
    """Compiling the kernels again takes minutes, so only `make test-bits` uses these."""
    # With i8mm, the rows that do not fill a tile still take NEON's own kernels.
    yield pytest.param(foreign.ARM, "neon_i8mm", True, id="gcc neon_i8mm")
    yield pytest.param(foreign.CLANG_ARM, "neon", False, id="clang neon without sdot")
    if every:
        yield pytest.param(foreign.CLANG_ARM, "neon_i8mm", True, id="clang neon_i8mm")
        yield pytest.param(foreign.ARM, "neon", True, id="gcc neon")
    if every and "avx512" in (BEST, *LESSER) and _native.has_dot_product("avx512"):
        yield pytest.param(foreign.CLANG, "avx512_amx", True, id="clang modelled amx")
    for isa in _native.instruction_sets():
        yield pytest.param(foreign.CLANG, isa, _native.has_dot_product(isa), id=f"clang {isa}")


@pytest.fixture(scope="module")
def driver_of(tmp_path_factory):
    @cache
    def build(toolchain):
        if toolchain.missing:
            pytest.skip(f"needs {', '.join(toolchain.missing)}")
        return toolchain.build(tmp_path_factory.mktemp("driver"))

    return build


@every_isa
def test_the_edges_have_the_pinned_bits(isa):
    assert bits.of_edges(isa) == bits.pinned("edges")


@pytest.mark.bits
@pytest.mark.parametrize(("toolchain", "isa", "dot_product"), list(builds(every=True)))
def test_the_edges_have_the_pinned_bits_in_another_build(driver_of, monkeypatch, toolchain, isa, dot_product):
    foreign.use(driver_of(toolchain), isa, monkeypatch, dot_product=dot_product)
    assert bits.of_edges(isa) == bits.pinned("edges")


@pytest.mark.bits
@pytest.mark.parametrize(
    ("case", "toolchain", "isa", "dot_product"),
    [
        pytest.param(case, *build.values, id=f"{case}, {build.id}")
        for case in CASES
        for build in builds(every=case in IN_EVERY_BUILD)
    ],
)
def test_a_family_has_the_pinned_bits_in_another_build(
    driver_of, monkeypatch, tmp_path, case, toolchain, isa, dot_product
):
    family, fields = CASES[case]
    foreign.use(driver_of(toolchain), isa, monkeypatch, dot_product=dot_product)
    assert bits.of_model(checkpoints.write(tmp_path, family, **fields), isa) == bits.pinned(case)


@pytest.fixture
def load_where_wrong(tmp_path, monkeypatch, caplog):
    folder, answer = checkpoints.write(tmp_path, "llama"), self_test.answer
    caplog.set_level(logging.WARNING)

    def load(*wrong):
        monkeypatch.setattr(
            self_test, "answer", lambda isa, *rest: "wrong" if isa in wrong else answer(isa, *rest)
        )
        return driving.load(folder)

    return load


@pytest.mark.skipif(not LESSER, reason="hardware: this machine has one instruction set")
def test_a_worker_steps_down_from_an_instruction_set_that_fails_the_self_test(load_where_wrong, caplog):
    sound = load_where_wrong()
    assert (sound.runner.device, caplog.messages) == (BEST, [])
    stepped = load_where_wrong(BEST)
    assert (stepped.runner.device, stepped.fingerprint) == (LESSER[0], sound.fingerprint)
    assert (
        f"{BEST} kernels fail their self-test on this processor; stepping down to {LESSER[0]}" in caplog.text
    )


def test_a_worker_on_which_all_fail_it_has_a_fingerprint_of_its_own(load_where_wrong, caplog):
    assert load_where_wrong().fingerprint != load_where_wrong(BEST, *LESSER).fingerprint
    assert "its answers will differ from other hosts'" in caplog.text
