"""These tests run under Triton's interpreter with the others, and on a card through `make test-gpu`.

They need no network, no sockets and no compiled kernels.
"""

import pytest

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def own_cache_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("BATON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "gpu-cache"))
