"""Which back end a worker chooses, with torch's view of the GPUs replaced."""

import os
import re

import pytest
import torch

from baton_config.settings import StartupError
from baton_engine.loading import devices
from baton_engine.loading.model_spec import Draft
from baton_engine.settings import Speculation
from tests.engine import driving, stand_in_gpu
from tests.engine.stand_in_gpu import GIB, OLD_DRIVER, gpu

BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable\nFor debugging consider passing"
UNUSABLE = {
    "no card": ([], None, "torch or triton cannot use it"),
    "an old driver": ([gpu()], OLD_DRIVER, "cannot start CUDA .The NVIDIA driver on your system is too old"),
    "an old card": ([gpu(major=7)], None, "cannot multiply bfloat16"),
    "a small card": ([gpu(memory=GIB)], None, r"needs 1\.\d GB.* 1\.0 GB of the Stand-in"),
}


@pytest.mark.parametrize(("cards", "fault", "reason"), UNUSABLE.values(), ids=UNUSABLE)
def test_auto_falls_back_to_the_cpu_and_says_why_but_triton_refuses(
    tiny_llama, monkeypatch, caplog, cards, fault, reason
):
    expected = driving.load(tiny_llama, backend="cpu").fingerprint
    stand_in_gpu.install(monkeypatch, *cards, fault=fault)
    assert driving.load(tiny_llama, backend="cpu").fingerprint == expected
    assert "Baton runs on the CPU" not in caplog.text

    engine = driving.load(tiny_llama, draft=Draft(tiny_llama, Speculation()))
    assert engine.fingerprint == expected
    (warning,) = (message for message in caplog.messages if "Baton runs on the CPU" in message)
    assert re.search(reason, warning)
    with pytest.raises(StartupError, match=f"{reason}.*--backend cpu"):
        driving.load(tiny_llama, backend="triton")


def test_a_host_without_a_driver_gets_no_warning(tiny_llama, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(devices, "_DRIVERS", [tmp_path / "absent"])
    assert driving.load(tiny_llama).fingerprint.numerics.backend == "cpu"
    assert "Baton runs on the CPU" not in caplog.text


@pytest.mark.parametrize(("dtype", "rocm"), [("float32", None), ("bfloat16", "7.0")])
def test_compute_capability_counts_only_for_bfloat16_on_nvidia(tiny_llama, monkeypatch, dtype, rocm):
    stand_in_gpu.install(monkeypatch, gpu(major=7))
    monkeypatch.setattr(torch.version, "hip", rocm)
    built = stand_in_gpu.record_builds(monkeypatch)
    driving.load(tiny_llama, dtype=dtype)
    assert [(backend, blueprint.max_rows) for backend, blueprint in built] == [("triton", 2048)]


@pytest.mark.parametrize("pool", [None, 2**20])
@pytest.mark.parametrize("state", [{"free": GIB}, {"free": RuntimeError(BUSY)}, {"fault": BUSY}])
def test_a_card_that_is_busy_for_now_stops_the_start(tiny_llama, monkeypatch, state, pool):
    stand_in_gpu.install(monkeypatch, gpu(), **state)
    with pytest.raises(StartupError, match=r"is busy.*Start again when it is free, or pass --backend cpu"):
        driving.load(tiny_llama, kv_cache_memory=pool)


def test_neither_a_small_share_nor_a_draft_model_moves_one_worker_to_the_cpu(tiny_llama, monkeypatch):
    stand_in_gpu.install(monkeypatch, gpu(memory=3 * GIB // 2))
    with pytest.raises(StartupError, match="Raise --gpu-memory-utilization"):
        driving.load(tiny_llama, gpu_memory_utilization=0.5)
    with pytest.raises(StartupError, match="with its draft needs"):
        driving.load(tiny_llama, kv_cache_memory=None, draft=Draft(tiny_llama, Speculation()))


def test_a_model_that_the_host_cannot_hold_either_is_refused(tiny_llama, monkeypatch):
    stand_in_gpu.install(monkeypatch, gpu(memory=GIB))
    monkeypatch.setattr(devices, "host_bytes", lambda: GIB)
    with pytest.raises(StartupError, match="Try --quantization int8, or raise --tensor-parallel-size"):
        driving.load(tiny_llama)


def test_a_worker_keeps_compiled_kernels_in_its_cache_folder_unless_told_otherwise(
    tiny_llama, tmp_path, monkeypatch, caplog
):
    triton = pytest.importorskip("triton")
    stand_in_gpu.install(monkeypatch, gpu())
    stand_in_gpu.record_builds(monkeypatch)
    (tmp_path / "triton").write_text("not a folder")
    driving.load(tiny_llama, cache_dir=tmp_path)
    assert not os.environ["TRITON_CACHE_DIR"] and "Cannot keep compiled kernels" in caplog.text

    driving.load(tiny_llama, cache_dir=tmp_path / "cache")
    assert triton.knobs.cache.dir == str(tmp_path / "cache" / "triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "mine"))
    driving.load(tiny_llama, cache_dir=tmp_path / "cache")
    assert triton.knobs.cache.dir == str(tmp_path / "mine")
