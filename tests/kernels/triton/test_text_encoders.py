"""Each family of text encoders on the Triton kernels: accuracy against transformers, and the promise."""

import numpy as np
import pytest
import torch

from tests.engine.pooling import seeded
from tests.kernels.toys import assert_same_bits
from tests.kernels.triton.card import INTERPRETED, swept

SEQUENCES = [seeded.random_tokens(length) for length in ((1, 20) if INTERPRETED else (1, 20, 37, 63, 128))]
LIMITS = {"max_model_len": 128, "max_num_batched_tokens": 128, "max_num_seqs": 8}


@pytest.fixture
def load(tmp_path):
    return lambda **numerics: seeded.load(
        tmp_path, tmp_path / "cache", backend="triton", **LIMITS, **numerics
    )


def run_alone_and_together(engine):
    together = seeded.run(engine, SEQUENCES)
    assert_same_bits(np.concatenate([seeded.run(engine, [each]) for each in SEQUENCES]), together)
    return together


@pytest.mark.parametrize(
    ("case", "kind"),
    swept(
        [(case, kind) for case in seeded.CASES for kind in ("embedder", "reranker")], [("bert", "reranker")]
    ),
)
@pytest.mark.usefixtures("self_test")
def test_float32_is_within_a_ten_thousandth_of_transformers_in_any_batch(case, kind, tmp_path, load):
    expected = seeded.expected(seeded.write(tmp_path, case, kind), SEQUENCES)
    assert np.abs(run_alone_and_together(load()) - expected).max() < 1e-4


@pytest.mark.skipif(INTERPRETED, reason="hardware: bfloat16 needs a GPU")
@pytest.mark.parametrize("case", seeded.CASES)
def test_bfloat16_is_no_further_from_float32_than_that_of_transformers(case, tmp_path, load):
    model = seeded.write(tmp_path, case)
    truth = seeded.expected(model, SEQUENCES)
    theirs = seeded.expected(model.to(torch.bfloat16), SEQUENCES)
    ours = run_alone_and_together(load(dtype="bfloat16"))
    assert np.abs(ours - truth).mean() <= np.abs(theirs - truth).mean()


@pytest.mark.parametrize("case", swept(["bert", "qwen3"], []))
def test_int8_keeps_a_cosine_of_three_nines(case, tmp_path, load):
    expected = seeded.expected(seeded.write(tmp_path, case), SEQUENCES)
    engine = load(quantization="int8", dtype="float32" if INTERPRETED else "bfloat16")
    assert seeded.cosines(run_alone_and_together(engine), expected).min() > 0.999
