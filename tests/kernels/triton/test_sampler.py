import numpy as np
import pytest
import torch

from baton_kernels.ops import Embed
from baton_kernels.reference import sampler as reference
from baton_kernels.step import SamplingRow
from tests.kernels import toys
from tests.kernels.draws import BEST, LOGITS, REPORTS, SETTINGS, VOCABULARY, check_reports
from tests.kernels.triton.card import INTERPRETED

DRAWS = 6 if INTERPRETED else 500


@pytest.fixture(autouse=True)
def several_runs(monkeypatch):
    monkeypatch.setattr("baton_kernels.triton.sampler._RUN", 512)


@pytest.fixture
def sample():
    runner = toys.runner(Embed(toys.random(2, 2)), "triton")
    return lambda logits, draws: runner.sample(
        np.broadcast_to(logits, (len(draws), VOCABULARY)).copy(), draws
    )


@pytest.mark.parametrize("draw", SETTINGS.values(), ids=SETTINGS)
def test_each_key_draws_the_references_token(sample, draw):
    draws = [draw._replace(key=key * 0x0123456789ABCDEF % 2**64) for key in range(DRAWS)]
    expected = [reference.sample(torch.tensor(LOGITS), each).token for each in draws]
    assert [pick.token for pick in sample(LOGITS, draws)] == expected


def test_logprobs_come_before_every_adjustment_and_ties_go_to_the_lowest_id(sample):
    draws = [draw._replace(logprobs=12) for draw in SETTINGS.values()] + [
        SamplingRow(forced=1002, logprobs=12)
    ]
    for pick in sample(LOGITS, draws):
        expected = reference.sample(torch.tensor(LOGITS), SamplingRow(forced=pick.token, logprobs=12))
        assert pick.logprob == pytest.approx(expected.logprob, abs=1e-5)
        assert [token for token, _ in pick.top] == [token for token, _ in expected.top]
        assert dict(pick.top) == pytest.approx(dict(expected.top), abs=1e-5)
    assert pick.token == 1002
    assert sample(np.zeros(VOCABULARY, np.float32), [SamplingRow()])[0].token == 0


@pytest.mark.parametrize("mode", REPORTS, ids=str)
def test_each_kind_of_report_is_the_references_and_changes_no_draw(sample, mode):
    check_reports(sample, mode)


def test_a_pick_is_the_same_alone_and_in_a_batch(sample):
    logits = np.random.default_rng(1).standard_normal((len(SETTINGS), VOCABULARY), np.float32)
    draws = [draw._replace(logprobs=2, key=2**64 - 1 - n) for n, draw in enumerate(SETTINGS.values())]
    assert sample(logits, draws) == [sample(row, [draw])[0] for row, draw in zip(logits, draws, strict=True)]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_gets_no_pick(sample, value):
    logits = np.stack([LOGITS, LOGITS])
    logits[0, -1] = value
    broken, sound = sample(logits, [SamplingRow(temperature=1, top_k=5), SamplingRow()])
    assert (broken, sound.token) == (None, BEST[0])
