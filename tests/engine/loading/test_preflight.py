"""A refusal says which model it is about, and its advice works."""

import re

import pytest

from baton_config.settings import StartupError
from baton_engine.loading import preflight
from baton_engine.loading.model_spec import Draft, ModelSpec
from baton_engine.settings import EngineSettings, Speculation


def test_a_pool_too_small_for_the_draft_names_it_and_advises_a_size_that_fits(tiny_llama, cache_folder):
    def check(pool):
        settings = EngineSettings(cache_dir=cache_folder, kv_cache_memory=pool, block_size=4096)
        return preflight.check(tiny_llama, settings, [], Draft(tiny_llama, Speculation(model="small/one")))

    block = ModelSpec.read(
        tiny_llama, EngineSettings(cache_dir=cache_folder, block_size=4096)
    ).cache.block_bytes
    with pytest.raises(StartupError, match="The draft model small/one needs") as refusal:
        check(2 * block)
    assert check(int(re.search(r"to (\d+)MiB", str(refusal.value))[1]) * 2**20) == "cpu"


def test_any_other_refusal_of_the_draft_names_it_too(tmp_path, cache_folder):
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    with pytest.raises(StartupError, match=r"The draft model small/one cannot be used\. .*'mamba'"):
        Draft(tmp_path, Speculation(model="small/one")).read(EngineSettings(cache_dir=cache_folder))
