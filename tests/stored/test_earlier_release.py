"""Files that an earlier release stored still open.

The folder is named for that release's commit, which wrote them with the model of the `model` fixture:

    baton run-batch tiny-llama -i requests.jsonl -o results.jsonl
    baton verify URL --save answers.json
    baton decode tiny-llama --kv-disk-cache kv    # asked for the completion in kv-answer.json
"""

import gzip
import json
import re
import shutil
from pathlib import Path

import pytest

from baton.cli import main
from baton_engine.kv.disk.folder import Folder
from benchmarks.testbed import checkpoints
from benchmarks.testbed.answers import Answer, ask, wait_for_counter
from benchmarks.testbed.fleet import Fleet, wait_until
from tests.baton.batches import rows_of, run_batch

STORED = Path(__file__).parent / "34b329a"
FINGERPRINT = rows_of(STORED / "results.jsonl")[0]["response"]["body"]["system_fingerprint"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored") / "tiny-llama"
    return checkpoints.write_tokenizer(checkpoints.write(folder, "llama"))


def test_its_batch_results_are_read_and_never_mixed_with_this_releases_in_silence(model, tmp_path, capsys):
    target = Path(shutil.copy(STORED / "results.jsonl", tmp_path))
    assert run_batch(model, STORED / "requests.jsonl", target) == 1
    assert f"it has rows with the fingerprint {FINGERPRINT}," in capsys.readouterr().err
    assert target.read_bytes() == (STORED / "results.jsonl").read_bytes()


def test_its_batch_results_resume_once_their_fingerprint_is_named(model, tmp_path):
    earlier, target = rows_of(STORED / "results.jsonl"), tmp_path / "results.jsonl"
    target.write_bytes((STORED / "results.jsonl").read_bytes()[:-100])  # as a kill in the last row leaves it
    flags = ["--keep-fingerprint", FINGERPRINT, "--max-logprobs=21"]
    assert run_batch(model, STORED / "requests.jsonl", target, *flags) == 0
    *kept, mended, last = rows_of(target)
    assert kept == earlier[:-2]
    assert (mended["custom_id"], mended["error"]) == ("many-logprobs", None)
    assert last["response"]["body"]["choices"] == earlier[-1]["response"]["body"]["choices"]


def test_its_saved_greedy_answers_are_equal_and_its_sampled_ones_name_both_fingerprints(
    model, tmp_path, capsys
):
    (saved := tmp_path / "answers.json").write_bytes(
        gzip.decompress((STORED / "answers.json.gz").read_bytes())
    )
    with Fleet(model, prefill=[]) as fleet, pytest.raises(SystemExit, match="1"):
        main(["verify", fleet.url, "--against", str(saved)])
    rows = re.findall(r"^\w+-(greedy|sampled) +(\w+)(.*)", capsys.readouterr().out, re.MULTILINE)
    assert [row[:2] for row in rows] == [("greedy", "passed"), ("sampled", "FAILED")] * 4
    assert all(re.search(rf"the fingerprint is \w+, not {FINGERPRINT}", row[2]) for row in rows[1::2])


def test_its_kv_on_disk_is_parsed_and_a_server_on_it_answers_rightly_and_rebuilds(model, tmp_path):
    def names():
        return {path.name for path in (root / "entries").glob("*-0")}

    root = shutil.copytree(STORED / "kv", tmp_path / "kv")
    stored, earlier = json.loads((STORED / "kv-answer.json").read_text()), names()
    block_bytes = 2 * 2 * 16 * 2 * 16 * 2  # layers, keys and values, tokens, heads, head size, bfloat16
    assert [len(Folder(root, 2**30).read(name)[1]) for name in earlier] == [block_bytes] * 3

    expected = Answer(stored["tokens"], stored["logprobs"])
    with Fleet(model, prefill=[], decode=[[f"--kv-disk-cache={root}"]]) as fleet:
        assert ask(fleet, stored["prompt"], cache_salt="", max_tokens=8) == expected
        wait_until(lambda: len(names() - earlier) == 3, "entries with this release's fingerprint")
        fleet.decodes[0].restart()
        assert ask(fleet, stored["prompt"], cache_salt="", max_tokens=8) == expected
        assert wait_for_counter(fleet, "decode", "disk_tokens", 1) == 48
