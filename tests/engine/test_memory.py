"""The KV pool on a host with little memory."""

import pytest

from baton_engine import devices, preflight
from baton_engine.model_spec import ModelSpec
from baton_engine.settings import EngineSettings

GIB = 2**30


@pytest.mark.parametrize(("memory", "fits"), [(16 * GIB, True), (3 * GIB, True), (GIB // 2, False)])
def test_default_pools_shrink_to_fit_but_keep_the_context(
    smollm, cache_folder, monkeypatch, caplog, memory, fits
):
    monkeypatch.setattr(devices, "host_bytes", lambda: memory)
    usual = EngineSettings(cache_dir=cache_folder, backend="cpu")
    settled = devices.settle(smollm, usual, free_only=False)
    assert (settled.pool_bytes == 2 * GIB) == (memory == 16 * GIB)
    assert ModelSpec.read(smollm, settled).context_limit == 8192
    preflight.check(smollm, usual, workers=2)
    assert ("2 KV pools" in caplog.text) != fits
