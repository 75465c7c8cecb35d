import re
import subprocess
import sys

import pytest
import tokenizers

from tests.engine import driving
from tests.paths import ROOT

pytestmark = pytest.mark.timeout(1800)

TEXT = (
    "The lighthouse keeper wrote in her log: def tide(hour): return 3.5 * sin(hour / 12.4). Und dann kam der"
)


def run(*words):
    root = ROOT
    done = subprocess.run([sys.executable, "-m", *map(str, words)], capture_output=True, text=True, cwd=root)
    print(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_it_is_within_a_thousandth_of_transformers(folder, tmp_path):
    """The engine is gone before transformers loads, since each takes 12 GB for SmolLM3."""
    prompt = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    engine = driving.load(folder, dtype="float32", cache_dir=tmp_path)
    (picks,) = driving.generate(engine, [prompt], max_tokens=8)
    del engine
    for packed in (tmp_path / "weights").iterdir():
        packed.unlink()
    error = driving.Oracle(folder).error(prompt, picks)
    print(f"largest error in a log-probability: {error:.6f}")
    assert error < 0.001


def test_it_serves_a_guidellm_run(folder, tmp_path):
    load = ["--streams", 4, "--prompt", 48, "--output", 16, "--requests", 8]
    printed = run("benchmarks.loadtest", "--model", folder, *load, "--out", tmp_path)
    assert re.search(r": [89] requests, no error", printed)  # with or without the spare one


def test_it_passes_verify(real_server):
    printed = run("baton", "verify", real_server.url, "--boundary", 256)
    assert printed.count(" passed ") >= 4
