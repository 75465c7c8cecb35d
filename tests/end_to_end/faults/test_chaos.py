from benchmarks import chaos


def test_no_request_is_lost_in_a_short_chaos_run(tiny_longrope):
    report = chaos.run(tiny_longrope, requests=90, faults=11, seed=1)
    assert (report.requests, report.lost) == (90, [])
    assert len(report.faults) == 10  # every kind
    assert report.resumed and report.transfers["recomputed"] and report.cancelled
    assert report.disk["disk_tokens"] and report.disk["disk_skipped_reads"]
