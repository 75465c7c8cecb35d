"""The NEON kernels, cross-compiled and run under qemu-user. On an Arm machine the other tests cover them."""

import pytest

from tests.kernels import foreign, toys
from tests.kernels.models import MODELS, SHAPES

pytestmark = pytest.mark.skipif(bool(foreign.ARM.missing), reason=f"needs {foreign.ARM.missing}")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return foreign.ARM.build(tmp_path_factory.mktemp("neon"))


@pytest.mark.parametrize("matrices", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("name", ["odd", "gelu with biases", "scaled experts", "elementwise"])
def test_matmuls_match_the_reference_with_the_same_bits_in_any_chunk(driver, monkeypatch, name, matrices):
    expected = toys.outputs(toys.runner(MODELS[name], "reference", matrices=matrices), 50)
    foreign.use(driver, "neon", monkeypatch)
    together = toys.outputs(toys.runner(MODELS[name], "neon", matrices=matrices, threads=1), 50)
    toys.assert_close(together, expected, "neon", "float32")
    foreign.use(driver, "neon", monkeypatch, dot_product=True)
    runner = toys.runner(MODELS[name], "neon", matrices=matrices, threads=3)
    toys.assert_same_bits(toys.outputs(runner, 50, steps=(1, 2, 7)), together)


@toys.every_cache
def test_attention_matches_the_reference_with_the_same_bits_in_any_chunk(driver, monkeypatch, dtype, kv):
    heads = SHAPES["padded, normed"]
    expected = toys.outputs(heads.runner("reference", dtype, kv), 270)
    foreign.use(driver, "neon", monkeypatch)
    whole = toys.outputs(heads.runner("neon", dtype, kv, threads=1), 270)
    toys.assert_close(whole, expected, "neon", dtype)
    toys.assert_same_bits(toys.outputs(heads.runner("neon", dtype, kv), 270, steps=(1, 61)), whole)
