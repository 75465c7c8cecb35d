"""Models that see images, on the Triton kernels: accuracy against transformers, and the promise."""

import pytest

from tests.engine import driving
from tests.engine.vision import multimodal
from tests.kernels.triton.card import INTERPRETED, swept

OUTPUT = {"max_tokens": 2 if INTERPRETED else 20}
SIZES = {"backend": "triton", "max_num_seqs": 8}


@pytest.fixture(autouse=True)
def few_patches(monkeypatch):
    """A card compiles and checks every size of step up to the limit."""
    monkeypatch.setattr("baton_engine.vision.tower.MAX_PATCHES", 256)


@pytest.fixture(
    scope="module", params=swept(["gemma 3", "gemma 4, small", "gemma 4, large", "mistral 3", "qwen3.5"], [])
)
def folder(request, tmp_path_factory):
    return multimodal.write(tmp_path_factory.mktemp("model"), request.param)


@pytest.mark.usefixtures("self_test")
def test_float32_is_within_a_thousandth_of_transformers(folder):
    oracle = multimodal.Oracle(folder)
    engine = driving.load(folder, **SIZES, dtype="float32", max_num_batched_tokens=64)
    prompts = oracle.prompts(engine)
    assert oracle.error(prompts, driving.generate(engine, prompts, scored=True, **OUTPUT)) < 0.001


def test_its_bits_do_not_depend_on_batch_chunk_or_cache(folder):
    settings = SIZES | {"dtype": "float32" if INTERPRETED else "bfloat16"}
    sampled = {"temperature": 0.5, "seed": 5, **OUTPUT}
    cold = driving.load(folder, **settings, max_num_batched_tokens=64, enable_prefix_caching=False)
    prompts = multimodal.Oracle(folder).prompts(cold)
    alone = [driving.generate(cold, [prompt], **sampled)[0] for prompt in prompts]
    engine = driving.load(folder, **settings, max_num_batched_tokens=37)
    for _ in range(2):
        assert driving.generate(engine, prompts, **sampled) == alone
    assert engine.counters["cached_tokens"] > 0
    assert engine.counters["tower_runs"] == 2
