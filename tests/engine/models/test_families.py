"""Every architecture and kind of rope, on small seeded checkpoints."""

import numpy as np
import pytest

from baton_engine.models import FAMILIES
from baton_kernels import fusion
from baton_kernels.cpu import _native
from baton_kernels.step import Chunk
from benchmarks.testbed import checkpoints
from benchmarks.testbed.prompts import random_prompt
from tests.engine import bits, driving
from tests.engine.families import CASES, WINDOW, deferring_relatives

PROMPTS = [random_prompt(length) for length in (1, WINDOW - 1, WINDOW + 1, 95, 290)]
BEST_ISA, *OTHER_ISAS = _native.instruction_sets()

further_check = pytest.mark.parametrize("case", deferring_relatives(pytest.mark.bits), indirect=True)


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def oracle(folder):
    return driving.Oracle(folder)


@pytest.fixture(scope="module")
def folder(case, tmp_path_factory):
    family, fields = CASES[case]
    return checkpoints.write(tmp_path_factory.mktemp(family), family, **fields)


def test_every_family_has_a_case():
    assert {family for family, _ in CASES.values()} == set(FAMILIES)


def test_its_bits_are_the_pinned_ones(case, folder):
    assert bits.of_model(folder, BEST_ISA) == bits.pinned(case)


@further_check
@pytest.mark.parametrize("isa", OTHER_ISAS)
def test_its_bits_are_the_same_on_the_other_instruction_sets(case, folder, isa):
    assert bits.of_model(folder, isa) == bits.pinned(case)


def largest_error(folder, oracle, backend="cpu"):
    answers = driving.generate(driving.load(folder, dtype="float32", backend=backend), PROMPTS)
    return np.max([oracle.error(prompt, picks) for prompt, picks in zip(PROMPTS, answers, strict=True)])


def test_it_is_within_a_thousandth_of_transformers(folder, oracle):
    assert largest_error(folder, oracle) < 0.001


@further_check
def test_the_reference_back_end_is_within_a_thousandth_too(folder, oracle):
    assert largest_error(folder, oracle, "reference") < 0.001


@further_check
def test_attention_matters_enough_for_that_to_show_a_fault(folder, oracle, monkeypatch):
    engine = driving.load(folder, dtype="float32")
    run = engine.runner.run

    def with_a_key_missing(chunks, draws):
        return run([Chunk(c.tokens, max(0, c.position - 1), *c[2:]) for c in chunks], draws)

    monkeypatch.setattr(engine.runner, "run", with_a_key_missing)
    (picks,) = driving.generate(engine, PROMPTS[-1:])
    assert oracle.error(PROMPTS[-1], picks) > 0.05


@pytest.mark.parametrize(
    "numerics", [{}, {"kv_cache_dtype": "fp8", "quantization": "int4"}, {"quantization": "int8"}], ids=str
)
def test_its_bits_do_not_depend_on_batch_chunk_threads_cache_or_fusion(folder, numerics, monkeypatch):
    sampled = {"temperature": 1.0, "seed": 5}
    with monkeypatch.context() as patch:
        patch.setattr(fusion, "fuse", lambda graph: graph)
        cold = driving.load(folder, **numerics, threads=1, enable_prefix_caching=False)
    alone = [driving.generate(cold, [prompt], **sampled)[0] for prompt in PROMPTS]
    engine = driving.load(folder, **numerics, threads=3, max_num_batched_tokens=29)
    assert driving.generate(engine, PROMPTS, **sampled) == alone
    assert driving.generate(engine, PROMPTS, **sampled) == alone
    assert engine.counters["cached_tokens"] > 0


def test_a_window_one_token_too_wide_would_show(tmp_path):
    checkpoints.write(tmp_path, "mistral", sliding_window=WINDOW)
    engine = driving.load(tmp_path, dtype="float32", hf_overrides={"sliding_window": WINDOW + 1})
    (picks,) = driving.generate(engine, PROMPTS[2:3])
    assert driving.Oracle(tmp_path).error(PROMPTS[2], picks) > 0.01
