import json
import subprocess
import sys

import psutil

from tests.paths import ROOT


def test_one_command_alternates_servers_reports_and_leaves_no_process(tiny_llama, tmp_path):
    peer = f"{sys.executable} -m baton serve {{folder}} --port {{port}} --prefill-workers 0"
    (tmp_path / "peers.toml").write_text(f"[peer]\ncommand = '{peer}'\n")
    flags = [
        "--smoke",
        "--rounds=2",
        f"--model={tiny_llama}",
        f"--peers={tmp_path}/peers.toml",
        f"--out={tmp_path}",
    ]
    command = [sys.executable, "-m", "benchmarks", "batch", "sampling", "scoring", *flags]
    text = subprocess.check_output(command, cwd=ROOT, text=True)

    runs = json.loads((tmp_path / "results.json").read_text())["runs"]
    assert [run["server"] for run in runs if run["workload"] == "batch"] == ["Baton", "peer", "peer", "Baton"]
    assert "x peer |" in text
    assert "`batch-sampled` against `batch`" in text and "`score-512` against `prefill-512`" in text
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    holders = [
        each for each in psutil.process_iter(["open_files"]) if str(tmp_path) in str(each.info["open_files"])
    ]
    assert holders == []


def test_adapters_and_a_schema_are_measured_against_plain_requests(tiny_llama, tmp_path):
    flags = ["--smoke", "--rounds=1", f"--model={tiny_llama}", f"--out={tmp_path}"]
    command = [sys.executable, "-m", "benchmarks", "adapters", "schema", *flags]
    text = subprocess.check_output(command, cwd=ROOT, text=True)
    for workload in ("batch-1-adapter", "batch-8-adapters", "batch-schema"):
        assert f"`{workload}` against `batch`" in text
