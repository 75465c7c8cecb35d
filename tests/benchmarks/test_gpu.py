"""The GPU's report under the interpreter, and the host's benchmark."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.kernels.triton.card import swept
from tests.paths import ROOT

pytest.importorskip("triton")

WITH_AN_ENDLESS_STAGE = """
from benchmarks.gpu import __main__ as report

report._command = lambda _, setting: ["sh", "-c", f"echo $$ {setting.scratch}; exec sleep 600"]
report.main()
"""


@pytest.mark.timeout(900)
@pytest.mark.parametrize("stages", swept(["rates products", ""], ["rates products"]))
def test_the_report_has_a_section_for_each_stage(stages, tmp_path):
    from benchmarks.gpu.__main__ import STAGES

    command = ["make", "gpu-report", f"PYTHON={sys.executable}", f"ARGS={stages} --out {tmp_path}"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    page = (tmp_path / "report.md").read_text()
    assert re.findall(r"## (\w+)\n\n    \S", page) == (stages.split() or list(STAGES))
    assert "same bits: yes" in page


def test_a_report_whose_time_is_up_names_the_stages_that_are_left(tmp_path, monkeypatch):
    from benchmarks.gpu import __main__ as main

    monkeypatch.setattr(main, "_command", lambda *_: ["sleep", "600"])
    setting = SimpleNamespace(device=SimpleNamespace(name="H100"))
    assert main.report(["dense", "tower"], tmp_path, setting, seconds=0.1)
    assert re.findall(r"time is up.*ARGS=(\w+)", (tmp_path / "report.md").read_text()) == ["dense", "tower"]


def test_sigterm_stops_the_running_stage_and_removes_its_files(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", WITH_AN_ENDLESS_STAGE, "dense", f"--out={tmp_path}"],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
    ) as report:
        _, stage, scratch = report.stdout.readline().split()
        report.terminate()
    assert report.returncode == 128 + signal.SIGTERM
    assert not Path(scratch).exists()
    with pytest.raises(ProcessLookupError):
        os.kill(int(stage), 0)


@pytest.mark.sweep
def test_the_hosts_benchmark_gives_its_figures():
    flags = ["--streams=64", "--prompt=64", "--output=30", "--step-ms=1"]
    text = subprocess.check_output([sys.executable, "-m", "benchmarks.gpu.host", *flags], cwd=ROOT, text=True)
    assert len(re.findall(r"\d+\.\d+ (ms|µs|GB/s)", text)) == 18
