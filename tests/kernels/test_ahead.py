import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("card", ["sm_80", "sm_90", "gfx942"])
def test_every_triton_kernel_compiles_within_the_cards_shared_memory(card):
    command, compiled = (
        [sys.executable, "-m", "tests.kernels.ahead", card],
        os.environ | {"TRITON_INTERPRET": "0"},
    )
    run = subprocess.run(command, cwd=ROOT, env=compiled, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    source = "".join(path.read_text() for path in (ROOT / "kernels/baton_kernels/triton").glob("*.py"))
    assert {line.split()[0] for line in run.stdout.splitlines()} == set(
        re.findall(r"device\.launch\(\s*(\w+)", source)
    )
