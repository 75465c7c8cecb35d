import os
import re
import subprocess
import sys

import pytest

from tests.kernels.triton.card import swept
from tests.paths import ROOT

pytest.importorskip("triton")

PLANTED = """
import torch, triton, triton.language as tl
from tests.kernels import ahead, compiled

@triton.jit
def planted(stops, out, count):
    done = tl.full((), 0, tl.int32)
    for index in range(count):
        stop = tl.load(stops + index)
        for token in range(done, stop):
            tl.store(out + token, index)
        done = stop

device = ahead.Compiler(*ahead.CARDS["sm_90"])
triton.runtime.driver.set_active(device)
device.launch(planted, (1,), torch.zeros(4, dtype=torch.int32), torch.zeros(4, dtype=torch.int32), 3)
print(*compiled.faults(*device.kernels.popitem()[1], device))
"""
WITH_DESCRIPTORS = ("sm_90", "sm_100")
CASES = [
    ("sm_90", "usual"),
    *((card, "all") for card in ("sm_80", "sm_90", "sm_100")),
    ("sm_89", "usual"),
    ("gfx942", "usual"),
]


def python(*arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    environment["PYTHONPATH"] = os.pathsep.join(
        [*environment.get("PYTHONPATH", "").split(os.pathsep), str(ROOT)]
    )
    run = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-3000:]
    return run


def test_a_loop_bound_that_the_compiler_would_drop_is_found(tmp_path):
    (tmp_path / "planted.py").write_text(PLANTED)
    assert "only as a loop's bound" in python(tmp_path / "planted.py").stdout


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("card", "scope"), swept(CASES, CASES[:1]))
def test_every_triton_kernel_compiles_without_a_fault(card, scope):
    run = python("-m", "tests.kernels.ahead", card, scope)
    source = "".join(path.read_text() for path in (ROOT / "kernels/baton_kernels/triton").glob("*.py"))
    kernels = set(re.findall(r"device\.launch\(\s*(\w+)", source))
    if card not in WITH_DESCRIPTORS:
        kernels.remove("_persistent_matmul")
    assert {line.split()[0] for line in run.stdout.splitlines()} == kernels
