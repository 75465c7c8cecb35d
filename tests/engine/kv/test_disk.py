"""KV on disk gives the same bits, and whatever is wrong with it costs only a recomputation."""

import errno
import os
import random
import shutil
import stat

import pytest

from baton_config.settings import StartupError
from baton_engine.sampling import SamplingRules
from baton_engine.tokens import Prompt
from baton_wire.cache_key import CacheKey
from benchmarks.testbed.prompts import random_prompt
from tests.engine import driving
from tests.engine.speculation.test_draft_model import with_draft, written

PROMPT, OTHER = random_prompt(300), random_prompt(301)
SAVED = 288  # its whole blocks


@pytest.fixture(scope="module", params=["llama 3", "gpt-oss", "qwen3.5 with experts"])
def folder(request, tmp_path_factory):
    return written(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture(autouse=True)
def patient_reader(monkeypatch):
    """A hiccup of the host would make a worker skip the disk, which is test_slow_disk.py's subject."""
    monkeypatch.setattr("baton_engine.kv.disk.reading._MAX_LAG_SECONDS", 60)


def life(folder, disk, prompts, **settings):
    """Of one worker: its answers and its counters."""
    engine = driving.load(folder, kv_disk_cache=disk, **settings)
    answers = driving.generate(engine, prompts, max_tokens=24)
    engine.close()
    return answers, engine.counters


def entries(disk):
    return sorted((disk / "entries").iterdir())


@pytest.mark.parametrize("kv", ["auto", "fp8"])
def test_a_restarted_worker_goes_on_from_disk_with_the_same_bits(folder, tmp_path, kv):
    first, _ = life(folder, tmp_path, [PROMPT], kv_cache_dtype=kv)
    turn = PROMPT + [pick.token for pick in first[0]] + OTHER[:9]
    expected = driving.generate(driving.load(folder, kv_cache_dtype=kv), [PROMPT, turn], max_tokens=24)
    for prompt, picks, saved in zip((PROMPT, turn), expected, (SAVED, 320), strict=True):
        answers, counters = life(folder, tmp_path, [prompt], kv_cache_dtype=kv)
        assert (answers, counters["disk_tokens"], counters["cached_tokens"]) == ([picks], saved, saved)
    assert {stat.S_IMODE(path.stat().st_mode) for path in entries(tmp_path)} == {0o600}
    assert stat.S_IMODE((tmp_path / "entries").stat().st_mode) == 0o700


def flipped(content, draw):
    at = draw.randrange(len(content))
    return content[:at] + bytes([content[at] ^ 1 << draw.randrange(8)]) + content[at + 1 :]


@pytest.mark.parametrize("seed", range(10))
def test_a_damaged_cut_or_foreign_entry_is_counted_recomputed_and_replaced(folder, tmp_path, seed):
    draw, disk = random.Random(seed), tmp_path / "own"
    engine = driving.load(folder, kv_disk_cache=disk)
    expected = driving.generate(engine, [PROMPT], max_tokens=1)
    engine.close()
    life(folder, tmp_path / "foreign", [PROMPT], kv_cache_dtype="int8")
    victim = draw.choice(entries(disk))
    content = victim.read_bytes()
    victim.write_bytes([
        flipped(content, draw),
        flipped(content[:300], draw) + content[300:],
        content[: draw.choice([0, 5, 20, len(content) - 1])],
        draw.choice([other for other in entries(disk) if other != victim]).read_bytes(),
        draw.choice(entries(tmp_path / "foreign")).read_bytes(),
    ][seed % 5])  # fmt: skip
    for rejected in (1, 0):
        answers, counters = life(folder, disk, [PROMPT])
        assert (answers[0][:1], counters["disk_rejected_entries"]) == (expected[0], rejected)
    assert counters["disk_tokens"] == SAVED


def test_a_full_disk_costs_no_request_and_leaves_no_file(folder, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected, _ = life(folder, None, [PROMPT])
    monkeypatch.setattr(os, "utime", full)  # the last thing before an entry appears
    answers, counters = life(folder, tmp_path, [PROMPT])
    assert answers == expected and counters["disk_failed_writes"] > 0 and entries(tmp_path) == []


def test_the_folder_keeps_to_its_size_and_to_the_latest_prefixes(folder, tmp_path):
    life(folder, tmp_path, [PROMPT])
    size, notes = (
        int(1.6 * sum(path.stat().st_size for path in entries(tmp_path))),
        tmp_path / "entries/notes",
    )
    notes.write_text("not Baton's")
    os.utime(notes, (0, 0))
    life(folder, tmp_path, [OTHER], kv_disk_size=size)
    assert sum(path.stat().st_size for path in entries(tmp_path)) <= size and notes.exists()
    assert life(folder, tmp_path, [OTHER])[1]["disk_tokens"] == SAVED
    assert life(folder, tmp_path, [PROMPT])[1]["disk_tokens"] < SAVED


def test_sequences_that_are_preempted_or_share_a_prefix_keep_their_bits(folder, tmp_path):
    prompts = [PROMPT[:length] + OTHER[:extra] for length in (40, 170, 300) for extra in (1, 30, 77)]
    expected, _ = life(folder, tmp_path, prompts)
    shape = driving.load(folder).spec.cache
    pool = (shape.max_blocks(420, 256) + 8) * shape.block_bytes
    answers, counters = life(folder, tmp_path, prompts[::-1], kv_cache_memory=pool)
    assert answers[::-1] == expected and counters["disk_tokens"] > 0


def test_a_folder_that_cannot_be_used_stops_the_start(folder):
    with pytest.raises(StartupError, match="Choose another --kv-disk-cache"):
        driving.load(folder, kv_disk_cache=folder / "config.json")


def test_saving_goes_on_at_once_after_the_folder_is_deleted(folder, tmp_path):
    disk = tmp_path / "kv"
    disk.mkdir(0o710)
    engine = driving.load(folder, kv_disk_cache=disk)
    driving.generate(engine, [PROMPT])
    engine.close()
    shutil.rmtree(disk)
    driving.generate(engine, [OTHER, PROMPT])
    engine.close()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (disk, disk / "entries")] == [0o710, 0o700]
    assert {stat.S_IMODE(path.stat().st_mode) for path in entries(disk)} == {0o600}
    assert engine.counters["disk_failed_writes"] == 0
    assert life(folder, disk, [OTHER, PROMPT])[1]["disk_tokens"] == 2 * SAVED


def test_the_choices_of_a_prompt_write_its_blocks_once(folder, tmp_path):
    engine, rules = driving.load(folder, kv_disk_cache=tmp_path), SamplingRules(driving.GREEDY)
    prompt = Prompt(PROMPT, "request", CacheKey())
    choices = {engine.add_choice(prompt, rules, range(300, 302), choice): [] for choice in range(20)}
    driving.finish(engine, choices)
    engine.close()
    assert 0 < engine.counters["disk_written_bytes"] < sum(path.stat().st_size for path in entries(tmp_path))


def test_a_reset_hides_what_another_worker_writes_late(folder, tmp_path):
    late, engine = (driving.load(folder, kv_disk_cache=tmp_path) for _ in range(2))
    driving.generate(late, [PROMPT, OTHER], max_tokens=1)  # it saves at its next step, or as it closes
    engine.reset_prefix_cache()
    engine.close()
    late.close()
    assert entries(tmp_path)
    driving.generate(engine, [PROMPT])
    engine.close()
    assert engine.counters["cached_tokens"] == 0
    assert life(folder, tmp_path, [OTHER])[1]["disk_tokens"] == 0
    assert life(folder, tmp_path, [PROMPT])[1]["disk_tokens"] == SAVED  # saved anew, after the reset


@pytest.mark.parametrize("steps_before", [1, 2, 5])
def test_a_sequence_that_was_running_at_a_reset_goes_on_and_leaves_nothing(folder, tmp_path, steps_before):
    expected, _ = life(folder, None, [PROMPT])
    life(folder, tmp_path, [OTHER])
    engine = driving.load(folder, kv_disk_cache=tmp_path, max_num_batched_tokens=128)
    results = {driving.add(engine, PROMPT, range(300, 324)): []}
    while engine.stats().num_steps < steps_before:
        driving.step(engine, results)
    engine.reset_prefix_cache()
    assert driving.finish(engine, results) == expected
    engine.close()
    assert not [entry for entry in entries(tmp_path) if entry.name.endswith("-0")]
    assert driving.generate(engine, [PROMPT], max_tokens=24) == expected
    assert engine.counters["cached_tokens"] == 0


def test_a_reset_empties_the_draft_models_cache(tmp_path):
    engine = with_draft(written(tmp_path, "llama 3"), tmp_path)
    driving.generate(engine, [PROMPT], max_tokens=60)
    for num_cached in SAVED, 0:
        engine.step()
        assert engine.draft_engine.num_cached_tokens(Prompt(PROMPT, "", CacheKey()), "fixed") == num_cached
        engine.reset_prefix_cache()
