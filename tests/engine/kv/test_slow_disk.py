"""The engine steps on, whatever its KV disk does."""

import os
import threading
import time

import pytest

from baton_engine.kv.disk import io_thread, writing
from baton_engine.kv.disk.folder import Folder
from benchmarks.testbed.braked import FaultyDisk
from benchmarks.testbed.fleet import wait_until
from benchmarks.testbed.prompts import random_prompt
from tests.engine import driving
from tests.engine.kv.test_disk import OTHER, PROMPT, SAVED, entries, life
from tests.engine.speculation.test_draft_model import written


@pytest.fixture(scope="module", params=["llama 3", "qwen3.5 with experts"])
def folder(request, tmp_path_factory):
    return written(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture
def disk(tmp_path, monkeypatch):
    disk = FaultyDisk(tmp_path)
    disk.install(monkeypatch.setattr)
    yield disk
    disk.set("healthy")


def idle_until(engine, condition, what):
    def holds():
        engine.step()
        return condition()

    wait_until(holds, what)


def wait_for_recovery(engine, caplog):
    with caplog.at_level("INFO"):
        idle_until(engine, lambda: "has recovered" in caplog.text, "the disk to be used again")


@pytest.mark.parametrize("state", ["slow", "hung", "dead"])
def test_a_stream_has_a_token_in_every_step_and_a_hit_is_computed_instead(folder, disk, state, caplog):
    (expected, expected_other), _ = life(folder, disk.root, [PROMPT, OTHER])
    engine = driving.load(folder, kv_disk_cache=disk.root, speculation=False)
    stream = driving.add(engine, [5], range(1, 400), "stream")
    disk.set(state)
    results = {stream: [], driving.add(engine, PROMPT, range(300, 324), "hit"): []}
    for step in range(1, 21):
        driving.step(engine, results)
        assert len(stream.output) == step
    engine.remove(stream)
    assert driving.finish(engine, results)[1] == expected
    assert engine.counters["disk_skipped_reads"] == 1 and engine.counters["disk_tokens"] < SAVED

    disk.set("healthy")
    wait_for_recovery(engine, caplog)
    before = engine.counters["disk_tokens"]
    assert driving.generate(engine, [OTHER], max_tokens=24) == [expected_other]
    assert engine.counters["disk_tokens"] - before == SAVED
    engine.close()
    assert disk.main_thread_calls() == []


def test_threads_and_queued_bytes_are_bounded_on_a_disk_that_never_answers(folder, disk, monkeypatch):
    monkeypatch.setattr(io_thread, "_STUCK_SECONDS", 0.001)
    monkeypatch.setattr(io_thread, "MAX_STUCK_THREADS", 3)
    monkeypatch.setattr(writing, "_ALLOWED_SECONDS", 0.05)
    engine, release = driving.load(folder, kv_disk_cache=disk.root), threading.Event()
    largest = max(map(engine.kv_cache.entry_bytes, range(len(engine.spec.cache.tables))))
    monkeypatch.setattr(writing, "MAX_QUEUED_BYTES", 4 * largest)
    copied, read_blocks = [], engine.runner.read_blocks
    monkeypatch.setattr(
        engine.runner, "read_blocks", lambda *given: copied.append(data := read_blocks(*given)) or data
    )
    monkeypatch.setattr(Folder, "write", lambda *_: release.wait())
    threads = set(threading.enumerate())
    driving.generate(engine, [random_prompt(300, seed) for seed in range(8)])
    idle_until(engine, lambda: engine.counters["disk_failed_writes"] >= 2, "stuck writes to be given up")
    deadline = time.monotonic() + 0.5  # long enough for several more threads, were there no limit
    idle_until(engine, lambda: time.monotonic() > deadline, "further steps")
    writers = [each for each in set(threading.enumerate()) - threads if each.name == "disk writer"]
    assert len(writers) <= 1 + 3  # the current one, and those that were replaced
    assert 0 < sum(data.nbytes for data in copied) <= (4 + 1 + 3) * largest
    release.set()


def test_idle_threads_end_and_start_again_for_the_next_prompt(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(io_thread, "_IDLE_SECONDS", 0.01)
    threads, engine = set(threading.enumerate()), driving.load(folder, kv_disk_cache=tmp_path)
    for prompt in PROMPT, OTHER:
        driving.generate(engine, [prompt])
        engine.close()
        wait_until(lambda: set(threading.enumerate()) <= threads, "the disk's threads to end")
    assert life(folder, tmp_path, [PROMPT, OTHER])[1]["disk_tokens"] == 2 * SAVED


def test_a_fifo_in_an_entrys_place_is_replaced(folder, tmp_path):
    expected, _ = life(folder, tmp_path, [PROMPT])
    for entry in entries(tmp_path):
        if entry.name.endswith("-0") and Folder(tmp_path, 1).read(entry.name)[0].position.start == 160:
            entry.unlink()
            os.mkfifo(entry)
    for rejected in (1, 0):
        answers, counters = life(folder, tmp_path, [PROMPT])
        assert (answers, counters["disk_rejected_entries"]) == (expected, rejected)
    assert counters["disk_tokens"] == SAVED


def test_an_entry_that_never_answers_costs_one_thread_and_no_other_hit(folder, tmp_path, monkeypatch, caplog):
    expected, _ = life(folder, tmp_path, [PROMPT, OTHER])
    engine, stuck, read = driving.load(folder, kv_disk_cache=tmp_path), [], Folder.read

    def read_or_hang(self, name):
        if not stuck or name == stuck[0]:
            stuck.append(name)
            threading.Event().wait()
        return read(self, name)

    monkeypatch.setattr(Folder, "read", read_or_hang)
    assert driving.generate(engine, [PROMPT], max_tokens=24) == expected[:1]
    wait_for_recovery(engine, caplog)
    engine._pool.reset_prefix_cache()  # as if other prompts had evicted it
    assert driving.generate(engine, [PROMPT, OTHER], max_tokens=24) == expected
    assert (len(stuck), engine.counters["disk_tokens"]) == (1, SAVED)
