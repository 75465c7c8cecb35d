import pytest

from baton_engine import devices
from tests.engine import driving


@pytest.mark.parametrize(
    ("driver", "backend", "warnings"), [(True, "auto", 1), (True, "cpu", 0), (False, "auto", 0)]
)
def test_auto_warns_when_it_passes_over_a_gpu(
    tiny_llama, tmp_path, monkeypatch, caplog, driver, backend, warnings
):
    """The tests' torch sees no card."""
    monkeypatch.setattr(devices, "_DRIVERS", [tmp_path if driver else tmp_path / "absent"])
    assert driving.load(tiny_llama, backend=backend).fingerprint.numerics.backend == "cpu"
    assert caplog.text.count("has a GPU driver, but torch or triton cannot use it") == warnings
