"""Choosing and sharing GPUs, with torch's view of the cards replaced."""

from types import SimpleNamespace

import pytest
import torch

from baton import cli
from baton.gpus import Seat, default_prefill_workers, least_share, seats
from baton.ports import free_ports
from baton.serve import serve
from baton_engine import devices, preflight
from baton_engine.settings import EngineSettings
from baton_wire.settings import StartupError

GIB = 2**30


@pytest.fixture
def card(monkeypatch):
    """Of 16 GiB, with 10 free."""
    pytest.importorskip("triton")
    monkeypatch.setattr(devices, "_DRIVERS", ("/",))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=16 * GIB))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (10 * GIB, 16 * GIB))


def test_workers_are_dealt_the_visible_cards_and_divide_those_that_they_share(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 5")
    shared, whole = ["--gpu-memory-utilization=0.4"], ["--gpu-memory-utilization=0.8"]
    first, second = ({"CUDA_VISIBLE_DEVICES": name} for name in "35")
    assert seats(3, 2, 0.8) == [Seat(shared, first), Seat(whole, second), Seat(shared, first)]
    assert seats(2, 0, 0.8) == [Seat([], {})] * 2


def test_a_worker_gets_a_card_for_each_rank(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2,3,4,5")
    assert [seat.variables["CUDA_VISIBLE_DEVICES"] for seat in seats(3, 5, 0.8, 2)] == ["1,2", "3,4", "1,2"]
    assert least_share(3, 5, 0.8, 2) == 0.4
    with pytest.raises(StartupError, match="4 of the worker's ranks, but 2 GPUs"):
        devices.take_gpu(0, 4, 2)


def test_by_default_no_card_holds_the_model_twice():
    assert [default_prefill_workers(1, gpus, 1) for gpus in (0, 1, 2)] == [1, 0, 1]
    assert [default_prefill_workers(1, gpus, 2) for gpus in (2, 3, 4)] == [0, 0, 1]


def test_serve_checks_a_workers_share_of_the_card_before_a_download(card, smollm, monkeypatch):
    monkeypatch.setattr("baton.models._missing", lambda folder: ["model.safetensors"])
    flags = ["--gpu-memory-utilization=0.15", "--prefill-workers=1", f"--port={free_ports(1)[0]}"]
    with pytest.raises(StartupError, match=r"this worker has 1\.3 GB"):
        serve(cli.parse(["serve", "HuggingFaceTB/SmolLM2-135M-Instruct", *flags])[0])


def test_ranks_divide_the_weights_and_each_holds_its_heads_of_the_pool(card, smollm):
    one, three = (
        devices.settle(smollm, EngineSettings(tensor_parallel_size=size), free_only=True).kv_cache_memory
        for size in (1, 3)
    )
    assert one + 100e6 < three / 3 < one + 269e6


def test_auto_takes_a_card_and_gives_the_pool_what_is_left_of_it(card, smollm):
    def settled(**given):
        return devices.settle(smollm, EngineSettings(**given), free_only=True)

    assert (settled().backend, settled(backend="cpu").backend) == ("triton", "cpu")
    assert 8 * GIB < settled().kv_cache_memory < 9 * GIB - 269e6
    assert settled().kv_cache_memory - settled(gpu_memory_utilization=0.5).kv_cache_memory == 2 * GIB
    assert settled(kv_cache_memory=GIB).kv_cache_memory == GIB


def test_a_share_that_cannot_hold_the_model_is_refused_before_a_download(card, smollm):
    with pytest.raises(StartupError, match="Raise --gpu-memory-utilization"):
        preflight.check(smollm, EngineSettings(gpu_memory_utilization=0.05))
