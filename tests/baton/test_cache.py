import fcntl
import gc
import os
import subprocess
import sys

import pytest

from baton.cli import main
from benchmarks.testbed import checkpoints
from benchmarks.testbed.prompts import random_prompt
from tests.engine import driving


def test_prune_keeps_only_what_is_in_use_or_being_packed_or_not_ours(tmp_path, capsys):
    def run(*words):
        main(["cache", *words, "--cache-dir", str(folder)])
        return capsys.readouterr().out

    model, folder = checkpoints.write(tmp_path / "model", "llama"), tmp_path / "cache"
    assert "holds 0.0 MB" in run() and "Freed 0.0 MB" in run("prune") and not folder.exists()
    driving.load(model, cache_dir=folder, dtype="float32")
    gc.collect()
    (unused,) = (path for path in folder.glob("weights/*") if not path.suffix)
    running = driving.load(model, cache_dir=folder)
    expected = driving.generate(running, [random_prompt(9)])
    abandoned, packing = (folder / "weights" / f"{digit * 32}.partial" for digit in "01")
    foreign = folder / "weights" / "mine.bin"
    for path in (abandoned, packing, foreign):
        path.write_bytes(bytes(1_000_000))

    states = {line.split()[0]: line.rsplit("  ")[-1] for line in run().splitlines()[1:-2]}
    assert states.pop(unused.name) == "unused"
    assert sorted(states.values()) == ["in use", "unfinished", "unfinished"]
    with packing.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "Running workers use" in run("prune")
    assert [path.exists() for path in (unused, abandoned, packing, foreign)] == [False, False, True, True]
    assert "in use" in run() and "Notes: 0" in run()
    assert driving.generate(running, [random_prompt(9)]) == expected


_COMPILING_WORKER = """
import pathlib, sys
from triton.runtime.cache import get_cache_manager
from baton_engine.loading import kernel_cache
kernel_cache.use(pathlib.Path(sys.argv[1]))
get_cache_manager("ab" * 32).put(bytes(2_000_000), "matmul.cubin")
print(flush=True)
sys.stdin.read()
"""


def test_compiled_kernels_are_counted_and_pruned_once_no_gpu_worker_runs(tmp_path, capsys):
    def run(*words):
        main(["cache", *words, "--cache-dir", str(tmp_path)])
        return capsys.readouterr().out

    pytest.importorskip("triton")
    (foreign := tmp_path / "triton" / "mine").mkdir(parents=True)
    command = [sys.executable, "-P", "-c", _COMPILING_WORKER, tmp_path]
    environment = os.environ | {"TRITON_CACHE_DIR": ""}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        assert "holds 2.0 MB" in run() and "Compiled GPU kernels: 2.0 MB" in run()
        assert "Freed 0.0 MB" in run("prune") and "Running workers use 2.0 MB" in run("prune")
    assert "Freed 2.0 MB" in run("prune")
    assert "holds 0.0 MB" in run() and foreign.exists()


_KERNEL_COMPILED_AFTER_DAMAGE = """
import pathlib, sys
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from baton_engine.loading import kernel_cache

@triton.jit
def fill(out):
    tl.store(out, 1.0)

def compiled():
    source = triton.compiler.ASTSource(fill, {"out": "*fp32"})
    return triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]

cache = pathlib.Path(sys.argv[1])
kernel_cache.use(cache)
hits = []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
expected = compiled()
assert compiled() == expected and hits == [False, True]
for pattern in ("fill.json", "fill.cubin", "__grp__fill.json"):
    (path,) = cache.rglob(pattern)
    for damage in (lambda: path.write_bytes(b""), lambda: path.write_bytes(b"[]"), path.unlink):
        damage()
        assert compiled() == expected and compiled() == expected and hits[-2:] == [False, True]
"""


def test_a_damaged_compiled_kernel_is_compiled_again(tmp_path):
    pytest.importorskip("triton")
    (script := tmp_path / "worker.py").write_text(_KERNEL_COMPILED_AFTER_DAMAGE)
    environment = os.environ | {"TRITON_CACHE_DIR": "", "TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, script, tmp_path / "cache"], env=environment, check=True)
