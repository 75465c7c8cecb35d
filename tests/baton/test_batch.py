import contextlib
import json
import resource
import subprocess
import sys

import pytest

from baton.batch.lines import read_lines
from baton.batch.results import Results
from baton.cli import main
from baton_config.settings import StartupError
from benchmarks.testbed import checkpoints
from benchmarks.testbed.fleet import wait_until
from tests.baton.batches import rows_of, run_batch


def request(name, url="/v1/completions", **body):
    body = {"prompt": f"Café {name}\u2028", "max_tokens": 4, "seed": 1} | body
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def test_an_interrupted_batch_resumes_and_each_bad_line_gets_its_own_error(tiny_llama, tiny_server, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    good = [request("long", max_tokens=600, ignore_eos=True), *(request(f"r{number}") for number in range(6))]
    bad = ["{oops", request("r0"), request("far", url="/v1/moderations"), request("hot", temperature=9)]
    source.write_text("\n".join([*good[:3], *bad, *good[3:]]))
    command = [sys.executable, "-P", "-m", "baton", "run-batch", tiny_llama, "-i", source, "-o", target]
    command += ["--prefill-workers", "0", "--max-num-batched-tokens", "2"]
    with subprocess.Popen(command) as first:
        wait_until(lambda: target.exists() and b'"status_code":200' in target.read_bytes(), "a result")
        first.kill()
    kept = target.read_bytes().splitlines()
    assert len(kept) < len(good) + len(bad)
    with target.open("ab") as file:
        file.write(kept[-1][:40])

    run = subprocess.run(command, capture_output=True, text=True)
    assert "11 of 11 done, 4 failed" in run.stderr and (run.returncode, run.stdout) == (1, "")
    assert {row for row in kept if not json.loads(row)["error"]} <= set(target.read_bytes().splitlines())
    rows = rows_of(target)
    assert [row["custom_id"] for row in rows] == [
        "long",
        "r0",
        "r1",
        None,
        "r0",
        "far",
        "hot",
        "r2",
        "r3",
        "r4",
        "r5",
    ]
    for row, cause in zip(
        rows[3:7], ("Line 4", "line 2 has the same", "/v1/moderations", "temperature"), strict=True
    ):
        assert cause in row["error"]["message"]
    for row, line in zip(rows[:3] + rows[7:], good, strict=True):
        served = tiny_server.post("/v1/completions", json.loads(line)["body"]).json()
        assert (row["error"], row["response"]["body"]["choices"]) == (None, served["choices"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_has_the_requests_of_a_clean_one(tmp_path, encoding):
    clean, saved = tmp_path / "clean", tmp_path / "saved"
    clean.write_text(f"{request('a')}\n{request('b')}\n")
    saved.write_text(f"\n{request('a')} \n \n{request('b')}", encoding=encoding, newline="\r\n")
    read = [[(line.id, line.request) for line in read_lines(path)] for path in (clean, saved)]
    assert read[0] == read[1] and len(read[0]) == 2


def test_a_byte_that_is_not_utf_8_spoils_only_its_line(tmp_path):
    (tmp_path / "in").write_bytes(
        b"%b\n%b" % (request("a").encode("cp1252", "ignore"), request("b").encode())
    )
    first, second = read_lines(tmp_path / "in")
    assert "not UTF-8" in first.request and second.request.custom_id == "b"


@pytest.mark.parametrize(
    "earlier", ["My notes", *('{"id":"batch_req_1","error":null}' + end for end in ("\n", "\r{}\r"))]
)
def test_an_output_file_of_something_else_is_left_alone(tmp_path, capsys, earlier):
    (tmp_path / "in").write_text(request("a"))
    (tmp_path / "out").write_text(earlier)
    with pytest.raises(SystemExit, match="1"):
        main(["run-batch", "./model", "-i", str(tmp_path / "in"), "-o", str(tmp_path / "out")])
    assert "Cannot resume" in capsys.readouterr().err
    assert (tmp_path / "out").read_bytes() == earlier.encode()


def test_the_error_of_a_line_that_was_changed_since_is_replaced(tmp_path):
    for line in ("{oops", request("a", stream=True)):
        (tmp_path / "in").write_text(line)
        assert run_batch("./model", tmp_path / "in", tmp_path / "out") == 1
    (row,) = rows_of(tmp_path / "out")
    assert (row["custom_id"], "cannot stream" in row["error"]["message"]) == ("a", True)


def test_a_resumed_run_is_judged_by_fingerprint_and_runs_its_failed_rows_again(tmp_path, capsys):
    model, source, target = tmp_path / "model", tmp_path / "in", tmp_path / "out"
    checkpoints.write_tokenizer(checkpoints.write(model, "llama"))
    source.write_text(f"{request('a', logprobs=21, model=str(model))}\n{request('b')}\n")
    assert run_batch(model, source, target) == 1
    failed, answered = rows_of(target)
    assert "--max-logprobs" in failed["error"]["message"]

    assert run_batch(f"{model}/", source, target, "--max-logprobs=21") == 0
    mended, kept = rows_of(target)
    assert (mended["custom_id"], mended["error"], kept) == ("a", None, answered)

    checkpoints.write(model, "llama", seed=1)
    first, second = target.read_bytes().splitlines(keepends=True)
    for earlier in (first + second, second + first[:40]):  # a finished run, and an interrupted one
        target.write_bytes(earlier)
        assert run_batch(model, source, target, "--max-logprobs=21") == 1
        assert answered["response"]["body"]["system_fingerprint"] in capsys.readouterr().err
        assert target.read_bytes() == earlier


def test_a_second_run_finds_the_first_ones_kv_on_disk(tiny_llama, tmp_path):
    source, flags = tmp_path / "in.jsonl", [f"--kv-disk-cache={tmp_path / 'kv'}"]
    lines = [
        request("prompt", prompt=list(range(100, 140))),
        request("long", max_tokens=400, ignore_eos=True),
    ]
    source.write_text("\n".join(lines))
    for run, num_cached in enumerate((0, 32)):
        target = tmp_path / f"{run}.jsonl"
        assert run_batch(tiny_llama, source, target, *flags) == 0
        usage = rows_of(target)[0]["response"]["body"]["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == num_cached


@pytest.fixture
def lines(tmp_path):
    (tmp_path / "in").write_text("\n".join(map(request, "abc")))
    return read_lines(tmp_path / "in")


@contextlib.contextmanager
def resumed(path, lines):
    path.touch()
    with path.open("r+b", buffering=0) as file:
        results = Results(file, path, lines, "model")
        results.resume()
        yield results


def answered(line):
    return line.response_row(200, None, b'{"system_fingerprint":"fp_1"}')


@contextlib.contextmanager
def files_no_larger_than(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_disk_that_fills_loses_no_row_doubles_none_and_keeps_no_hidden_copy(lines, tmp_path):
    target, (a, b, c) = tmp_path / "out", lines
    with resumed(target, lines) as results:
        results.add(a.invalid_row("it failed."))
        results.add(answered(c))
        with pytest.raises(OSError, match="too large"), files_no_larger_than(target.stat().st_size + 9):
            results.add(answered(b))
    assert [row["custom_id"] for row in rows_of(target)] == ["a", "c"]

    with resumed(target, lines) as results:
        results.add(answered(b))
        results.add(answered(a))
        with pytest.raises(StartupError, match="All 3 rows are in"), files_no_larger_than(99):
            results.put_in_order()
    assert [(row["custom_id"], row["error"]) for row in rows_of(target)] == [(name, None) for name in "cba"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]

    target.chmod(0o640)
    with resumed(target, lines) as results:
        results.put_in_order()
    assert [row["custom_id"] for row in rows_of(target)] == ["a", "b", "c"]
    assert target.stat().st_mode & 0o777 == 0o640


def test_results_that_an_editor_saved_again_keep_every_row(lines, tmp_path):
    with resumed(target := tmp_path / "out", lines) as results:
        for line in lines:
            results.add(answered(line))
    clean = target.read_text()
    target.write_text(clean.rstrip(), encoding="utf-8-sig", newline="\r\n")
    with resumed(target, lines) as results:
        results.put_in_order()
    assert target.read_bytes() == clean.encode()
