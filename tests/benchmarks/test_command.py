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
    command = [sys.executable, "-m", "benchmarks", "batch", "sampling", *flags]
    text = subprocess.check_output(command, cwd=ROOT, text=True)

    runs = json.loads((tmp_path / "results.json").read_text())["runs"]
    assert [run["server"] for run in runs if run["workload"] == "batch"] == ["Baton", "peer", "peer", "Baton"]
    assert "x peer |" in text
    assert "against greedy" in text
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    holders = [
        each for each in psutil.process_iter(["open_files"]) if str(tmp_path) in str(each.info["open_files"])
    ]
    assert holders == []
