from array import array

import numpy as np
import pytest
import torch

from baton_kernels.ops import Embed
from baton_kernels.reference import sampler as reference
from baton_kernels.step import SamplingRow
from tests.kernels import toys
from tests.kernels.draws import BEST, LOGITS, REPORTS, SETTINGS, VOCABULARY, check_reports
from tests.kernels.isas import every_isa

SAMPLES = 4000


def sample(isa, logits, sampling, threads=2):
    runner = toys.runner(Embed(toys.random(2, 2)), isa, threads=threads)
    return runner.sample(np.tile(logits, (len(sampling), 1)) if logits.ndim == 1 else logits, sampling)


@every_isa
@pytest.mark.parametrize("params", SETTINGS.values(), ids=SETTINGS)
def test_draws_follow_the_reference_distribution(isa, params):
    expected = SAMPLES * reference.distribution(torch.tensor(LOGITS), params).numpy()
    results = sample(isa, LOGITS, [params._replace(key=key) for key in range(SAMPLES)])
    counts = np.bincount([result.token for result in results], minlength=VOCABULARY)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 2).all()


@every_isa
@pytest.mark.parametrize("params", SETTINGS.values(), ids=SETTINGS)
def test_each_key_draws_the_references_token(isa, params):
    sampling = [params._replace(key=key * 0x0123456789ABCDEF % 2**64) for key in range(200)]
    expected = [reference.sample(torch.tensor(LOGITS), each).token for each in sampling]
    assert [result.token for result in sample(isa, LOGITS, sampling)] == expected


@every_isa
def test_logprobs_come_before_every_adjustment_and_ties_go_to_the_lowest_id(isa):
    sampling = [params._replace(logprobs=20) for params in SETTINGS.values()] + [
        SamplingRow(forced=1002, logprobs=20)
    ]
    for result in sample(isa, LOGITS, sampling):
        expected = reference.sample(torch.tensor(LOGITS), SamplingRow(forced=result.token, logprobs=20))
        assert result.logprob == pytest.approx(expected.logprob, abs=1e-5)
        assert [token for token, _ in result.top] == [token for token, _ in expected.top]
        assert dict(result.top) == pytest.approx(dict(expected.top), abs=1e-5)
    assert result.token == 1002
    assert sample(isa, np.zeros(VOCABULARY, np.float32), [SamplingRow()])[0].token == 0


@every_isa
@pytest.mark.parametrize("mode", REPORTS, ids=str)
def test_each_kind_of_report_is_the_references_and_changes_no_draw(isa, mode):
    check_reports(lambda logits, sampling: sample(isa, logits, sampling), mode)


def test_arrays_mean_what_lists_do():
    listed = SETTINGS["penalties"]._replace(logprobs=3, processed=True)
    packed = {
        "repeated": array("i", BEST),
        "biased": array("i", listed.biased),
        "biases": array("f", listed.biases),
    }
    first, second, _ = sample(
        "portable", LOGITS, [listed, listed._replace(**packed), SamplingRow(biased=array("i"))]
    )
    assert first == second


@every_isa
def test_a_sampled_token_is_the_same_alone_and_in_a_batch(isa):
    logits = np.random.default_rng(1).standard_normal((len(SETTINGS), VOCABULARY), np.float32)
    sampling = [params._replace(logprobs=5, key=2**64 - 1 - n) for n, params in enumerate(SETTINGS.values())]
    alone = [sample(isa, row, [params], threads=1)[0] for row, params in zip(logits, sampling, strict=True)]
    assert sample(isa, logits, sampling, threads=3) == alone


@every_isa
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_gets_no_token(isa, value):
    logits = np.stack([LOGITS, LOGITS])
    logits[0, -1] = value
    broken, sound = sample(isa, logits, [SamplingRow(), SamplingRow()])
    assert (broken, sound.token) == (None, BEST[0])
