"""Choosing and sharing GPUs, with torch's view of the cards replaced."""

import sys
from pathlib import Path

import pytest

from baton import cli
from baton.serve.command import serve
from baton.serve.gpus import GpuAssignment, assign_gpus, default_prefill_workers, min_memory_share
from baton.serve.ports import free_ports
from baton_config.settings import StartupError
from baton_engine.loading import devices
from tests.baton.serving import Serving
from tests.engine import stand_in_gpu
from tests.engine.stand_in_gpu import GIB, OLD_DRIVER, gpu


def test_workers_are_dealt_the_visible_cards_and_divide_those_that_they_share(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 5")
    shared, whole = ["--gpu-memory-utilization=0.4"], ["--gpu-memory-utilization=0.8"]
    first, second = ({"CUDA_VISIBLE_DEVICES": name} for name in "35")
    assert assign_gpus(3, 2, 0.8) == [
        GpuAssignment(shared, first),
        GpuAssignment(whole, second),
        GpuAssignment(shared, first),
    ]
    assert assign_gpus(2, 0, 0.8) == [GpuAssignment([], {})] * 2


def test_a_worker_gets_a_card_for_each_rank(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2,3,4,5")
    assert [each.variables["CUDA_VISIBLE_DEVICES"] for each in assign_gpus(3, 5, 0.8, 2)] == [
        "1,2",
        "3,4",
        "1,2",
    ]
    assert min_memory_share(3, 5, 0.8, 2) == 0.4


def test_by_default_no_card_holds_the_model_twice():
    assert [default_prefill_workers(1, gpus, 1) for gpus in (0, 1, 2)] == [1, 0, 1]
    assert [default_prefill_workers(1, gpus, 2) for gpus in (2, 3, 4)] == [0, 0, 1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--gpu-memory-utilization=0.15", "--prefill-workers=1"],
            r"this worker has 1\.3 GB.* Raise",
        ),
        (["--tensor-parallel-size=2"], "2 of the worker's ranks, but 1 GPUs"),
        (["--kv-cache-memory=15GiB"], "Lower --kv-cache-memory"),
        (["--gpu-memory-utilization=0.12", "--speculative-model={model}"], "This model with its draft needs"),
    ],
)
def test_serve_checks_a_workers_share_of_the_card_before_a_download(smollm, monkeypatch, flags, message):
    stand_in_gpu.install(monkeypatch, gpu())
    monkeypatch.setattr("baton.download.models._missing_weights", lambda folder: ["model.safetensors"])
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    flags = [flag.format(model=model) for flag in flags]
    with pytest.raises(StartupError, match=message):
        serve(cli.parse(["serve", model, *flags, f"--port={free_ports(1)[0]}"])[0])


@pytest.mark.parametrize(
    ("cards", "backend", "assigned"),
    [
        ([gpu()], "triton", {"decode": "0"}),
        ([gpu(), gpu(), gpu(major=7)], "triton", {"prefill": "0", "decode": "1"}),
        ([gpu(), gpu(major=7)], "cpu", {"prefill": None, "decode": None}),
        ([gpu(memory=GIB)], "cpu", {"prefill": None, "decode": None}),
    ],
)
def test_serve_chooses_for_all_workers_and_opens_no_context(
    tiny_llama, monkeypatch, cards, backend, assigned
):
    stand_in_gpu.install(monkeypatch, *cards, free=AssertionError("This would create a context"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    started = {}

    def record(name, words, variables):
        if name == "gateway":
            raise KeyboardInterrupt
        assert [word for word in words if word.startswith("--backend")] == [f"--backend={backend}"]
        started[words[0]] = variables.get("CUDA_VISIBLE_DEVICES")

    monkeypatch.setattr("baton.serve.command.Child", record)
    with pytest.raises(KeyboardInterrupt):
        serve(cli.parse(["serve", str(tiny_llama), "--backend=auto", f"--port={free_ports(1)[0]}"])[0])
    assert started == assigned


_TORCH_IN_THE_PROBE = """
import sys, types
if "baton_engine.loading.devices" in sys.orig_argv:
    def start():
        if FAULT:
            raise RuntimeError(FAULT)
    card = types.SimpleNamespace(name="Tesla T4", total_memory=2**34, major=7)
    cuda = types.SimpleNamespace(
        device_count=lambda: 1, init=start, get_device_properties=lambda _: card,
        DeferredCudaCallError=OSError,
    )
    version = types.SimpleNamespace(hip=None)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda, version=version, __version__="2")
"""
_WITH_A_DRIVER = f"from baton import cli; import {devices.__name__} as d; d._DRIVERS = ['/']; cli.main()"


@pytest.mark.parametrize(("fault", "reason"), [(OLD_DRIVER, "is too old"), ("", "cannot multiply bfloat16")])
def test_serve_answers_on_the_cpu_if_its_gpu_is_unusable(tiny_llama, tmp_path, monkeypatch, fault, reason):
    pytest.importorskip("triton")
    (tmp_path / "sitecustomize.py").write_text(f"FAULT = {fault!r}{_TORCH_IN_THE_PROBE}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with Serving(tiny_llama, program=(sys.executable, "-P", "-c", _WITH_A_DRIVER)) as serving:
        serving.wait_ready().complete()
        assert serving.output().count(reason) == 1
        assert serving.output().count("cpu back end on") == 2
        assert "libtorch" not in Path(f"/proc/{serving.process.pid}/maps").read_text()
