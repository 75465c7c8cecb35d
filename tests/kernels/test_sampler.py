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

DRAWS = 4000


def sample(isa, logits, draws, threads=2):
    runner = toys.runner(Embed(toys.random(2, 2)), isa, threads=threads)
    return runner.sample(np.tile(logits, (len(draws), 1)) if logits.ndim == 1 else logits, draws)


@every_isa
@pytest.mark.parametrize("draw", SETTINGS.values(), ids=SETTINGS)
def test_draws_follow_the_reference_distribution(isa, draw):
    expected = DRAWS * reference.distribution(torch.tensor(LOGITS), draw).numpy()
    picks = sample(isa, LOGITS, [draw._replace(key=key) for key in range(DRAWS)])
    counts = np.bincount([pick.token for pick in picks], minlength=VOCABULARY)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 2).all()


@every_isa
@pytest.mark.parametrize("draw", SETTINGS.values(), ids=SETTINGS)
def test_each_key_draws_the_references_token(isa, draw):
    draws = [draw._replace(key=key * 0x0123456789ABCDEF % 2**64) for key in range(200)]
    expected = [reference.sample(torch.tensor(LOGITS), each).token for each in draws]
    assert [pick.token for pick in sample(isa, LOGITS, draws)] == expected


@every_isa
def test_logprobs_come_before_every_adjustment_and_ties_go_to_the_lowest_id(isa):
    draws = [draw._replace(logprobs=20) for draw in SETTINGS.values()] + [
        SamplingRow(forced=1002, logprobs=20)
    ]
    for pick in sample(isa, LOGITS, draws):
        expected = reference.sample(torch.tensor(LOGITS), SamplingRow(forced=pick.token, logprobs=20))
        assert pick.logprob == pytest.approx(expected.logprob, abs=1e-5)
        assert [token for token, _ in pick.top] == [token for token, _ in expected.top]
        assert dict(pick.top) == pytest.approx(dict(expected.top), abs=1e-5)
    assert pick.token == 1002
    assert sample(isa, np.zeros(VOCABULARY, np.float32), [SamplingRow()])[0].token == 0


@every_isa
@pytest.mark.parametrize("mode", REPORTS, ids=str)
def test_each_kind_of_report_is_the_references_and_changes_no_draw(isa, mode):
    check_reports(lambda logits, draws: sample(isa, logits, draws), mode)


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
def test_a_pick_is_the_same_alone_and_in_a_batch(isa):
    logits = np.random.default_rng(1).standard_normal((len(SETTINGS), VOCABULARY), np.float32)
    draws = [draw._replace(logprobs=5, key=2**64 - 1 - n) for n, draw in enumerate(SETTINGS.values())]
    alone = [sample(isa, row, [draw], threads=1)[0] for row, draw in zip(logits, draws, strict=True)]
    assert sample(isa, logits, draws, threads=3) == alone


@every_isa
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_gets_no_pick(isa, value):
    logits = np.stack([LOGITS, LOGITS])
    logits[0, -1] = value
    broken, sound = sample(isa, logits, [SamplingRow(), SamplingRow()])
    assert (broken, sound.token) == (None, BEST[0])
