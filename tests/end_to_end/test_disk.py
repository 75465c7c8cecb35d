"""Workers that share a folder of KV, and are killed while they write to it."""

from benchmarks.testbed.answers import ask, wait_for_counter
from benchmarks.testbed.fleet import Fleet, wait_until
from benchmarks.testbed.prompts import random_prompt

PROMPT, LONG = random_prompt(500), random_prompt(6000)


def test_restarted_workers_answer_from_disk_and_a_kill_in_a_write_loses_nothing_else(tiny_llama, tmp_path):
    flags, folder = [f"--kv-disk-cache={tmp_path}"], tmp_path / "entries"
    with Fleet(tiny_llama, prefill=[flags], decode=[flags]) as fleet:
        expected = ask(fleet, PROMPT, cache_salt="")
        wait_until(lambda: len(list(folder.glob("*-0"))) == 32, "its blocks and its answer's")
        expected_long = ask(fleet, LONG, cache_salt="", max_tokens=1)
        for worker in fleet.workers:
            worker.kill()
        for whole in list(folder.glob("*-0"))[:3]:  # as a kill leaves them, had this one come too late
            whole.with_suffix(".x1y2").write_bytes(whole.read_bytes()[:100])
        for worker in fleet.workers:
            worker.restart(wait=False)
        before = fleet.wait_ready()

        assert ask(fleet, PROMPT, cache_salt="") == expected
        assert wait_for_counter(fleet, "decode", "disk_tokens", 1) == 496
        assert fleet.status()["transfers"] == before["transfers"]
        assert ask(fleet, LONG, cache_salt="", max_tokens=1) == expected_long
        assert "baton_worker_disk_rejected_entries_total" in fleet.http.get("/metrics").text
        assert not any(each["counters"].get("disk_rejected_entries") for each in fleet.wait_idle()["workers"])
