"""The GPU's report under the interpreter, and the host's benchmark."""

import re
import subprocess
import sys

import pytest

from tests.kernels.triton.card import swept
from tests.paths import ROOT

pytest.importorskip("triton")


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


@pytest.mark.sweep
def test_the_hosts_benchmark_gives_its_figures():
    flags = ["--streams=64", "--prompt=64", "--output=30", "--step-ms=1"]
    text = subprocess.check_output([sys.executable, "-m", "benchmarks.gpu.host", *flags], cwd=ROOT, text=True)
    assert len(re.findall(r"\d+\.\d+ (ms|µs|GB/s)", text)) == 18
