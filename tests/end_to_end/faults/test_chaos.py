from benchmarks.chaos.faults import FAULTS
from benchmarks.chaos.run import run


def test_no_request_is_lost_in_a_short_chaos_run(smollm, tmp_path):
    report = run(tmp_path, smollm, requests=90, faults=len(FAULTS), seed=1)
    assert (report.requests, report.lost, report.unexercised()) == (90, [], [])
