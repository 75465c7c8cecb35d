"""The NEON kernels, cross-compiled and run under qemu-user. On an Arm machine the other tests cover them."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from baton_kernels.cache import CacheShape
from baton_kernels.cpu import _native
from baton_kernels.cpu.packing import Packing
from baton_kernels.ops import Attention
from tests.kernels import toys

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
SOURCES = Path(__file__).parents[2] / "kernels" / "csrc"

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, (COMPILER, EMULATOR, "cmake"))),
    reason=f"needs {COMPILER}, {EMULATOR} and cmake",
)

TOKENS = 300
TABLE, QKV, DOWN, NORM = toys.random(TOKENS, 72), toys.random(120, 72), toys.random(72, 83), toys.norm(72)
GATE, UP = toys.random(83, 72), toys.random(83, 72, seed=1)


def model(ops):
    x = ops.embed(TABLE)
    attended = ops.attention(ops.linear(x, QKV, norm=NORM), Attention(0))
    return ops.logits(
        ops.linear(ops.gated_linear(attended, GATE, UP, norm=NORM), DOWN, residual=x), TABLE, norm=NORM
    )


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    build = tmp_path_factory.mktemp("neon")
    settings = {
        "SYSTEM_NAME": "Linux",
        "SYSTEM_PROCESSOR": "aarch64",
        "CXX_COMPILER": COMPILER,
        "BUILD_TYPE": "Release",
    }
    source = Path(__file__).with_name("neon_driver.cpp")
    for command in (
        ["cmake", SOURCES, *(f"-DCMAKE_{name}={value}" for name, value in settings.items())],
        ["cmake", "--build", ".", "--parallel", "2"],
        [
            COMPILER,
            "-std=c++20",
            "-static",
            "-pthread",
            "-I",
            SOURCES,
            source,
            "libbaton_core.a",
            "-o",
            "driver",
        ],
    ):
        subprocess.run(command, cwd=build, check=True)
    return build / "driver"


def run(driver, folder, dtype, kv, matrices, *, threads=1, chunk=TOKENS, dot_product=False):
    packings = {"qkv": (QKV,), "gate_up": (GATE, UP), "down": (DOWN,), "head": (TABLE,), "table": (TABLE,)}
    for name, weights in packings.items():
        pieces = Packing(weights, dtype if name == "table" else matrices).pieces()
        (folder / name).write_bytes(b"".join(piece.tobytes() for piece in pieces))
    NORM.weight.read().tofile(folder / "norm")
    dtype, kv, matrices = (_native.Type[name].value for name in (dtype, kv, matrices))
    numbers = (dtype, kv, threads, chunk, matrices, int(dot_product))
    subprocess.run([EMULATOR, driver, *map(str, numbers)], cwd=folder, check=True)
    return np.fromfile(folder / "logits", np.float32).reshape(TOKENS, TOKENS)


def test_int8_weights_match_the_reference_with_and_without_dot_products(driver, tmp_path):
    types, cache = ("float32", "float32", "int8"), CacheShape("float32", 16, 1, 1, 24)
    logits, reference = (
        run(driver, tmp_path, *types),
        toys.runner(model, "reference", cache=cache, quantized=True),
    )
    toys.assert_close_after_rounding(logits, toys.outputs(reference, TOKENS), "neon", "float32")
    for chunk in (1, TOKENS):
        toys.assert_same_bits(run(driver, tmp_path, *types, threads=3, chunk=chunk, dot_product=True), logits)


@toys.every_cache
def test_neon_matches_the_reference_with_the_same_bits_in_any_chunk(driver, tmp_path, dtype, kv):
    logits = run(driver, tmp_path, dtype, kv, dtype)
    reference = toys.runner(model, "reference", dtype, cache=CacheShape(kv, 16, 1, 1, 24))
    toys.assert_close_through_cache(logits, toys.outputs(reference, TOKENS), "neon", dtype, kv)
    toys.assert_same_bits(run(driver, tmp_path, dtype, kv, dtype, threads=3, chunk=1), logits)
    tokens, logprobs = np.loadtxt(tmp_path / "picks").T
    np.testing.assert_array_equal(tokens, logits.argmax(1))
    np.testing.assert_allclose(logprobs, logits.max(1) - np.log(np.exp(logits).sum(1)), atol=1e-4)
