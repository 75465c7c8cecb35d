import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.card import swept

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
CASES = [("sm_90", "usual"), *((card, "all") for card in ("sm_80", "sm_90", "sm_100")), ("gfx942", "usual")]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("card", "scope"), swept(CASES, CASES[:1]))
def test_every_triton_kernel_compiles_within_shared_memory_and_no_inner_loop_spills(card, scope):
    command = [sys.executable, "-m", "tests.kernels.ahead", card, scope]
    run = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-3000:]
    source = "".join(path.read_text() for path in (ROOT / "kernels/baton_kernels/triton").glob("*.py"))
    assert {line.split()[0] for line in run.stdout.splitlines()} == set(
        re.findall(r"device\.launch\(\s*(\w+)", source)
    )
