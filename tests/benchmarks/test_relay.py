import re
import shutil
import subprocess
import sys

from benchmarks.relay import WORKLOADS
from tests.paths import ROOT


def test_every_workload_is_compared_with_the_gateway_of_the_other_checkout(smollm, tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    gateway = shutil.copytree(ROOT / "services/gateway", tmp_path / "services/gateway")
    (gateway / "baton_gateway/__init__.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    flags = [f"--model={smollm}", f"--against={tmp_path}", "--rounds=1", "--streams=128", "--output=32"]
    text = subprocess.check_output([sys.executable, "-m", "benchmarks.relay", *flags], cwd=ROOT, text=True)
    assert re.findall(r"(\S+): [\d,]+ .* tokens/s.*\n  \d+\.\d+ .* times ", text) == list(WORKLOADS)
    assert (tmp_path / "ran").exists()
