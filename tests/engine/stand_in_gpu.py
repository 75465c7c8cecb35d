"""Replaces torch's view of the GPUs, for the decisions that come before any kernel runs."""

from types import SimpleNamespace

import pytest
import torch

from baton_engine.loading import devices, loader

GIB = 2**30
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040)."


def gpu(memory=16 * GIB, major=9):
    return SimpleNamespace(name="Stand-in", total_memory=memory, major=major)


def install(monkeypatch, *cards, free=None, fault=None):
    """Fake these GPUs. `fault` is why CUDA cannot start. `free` is bytes, or the error that asking raises."""
    pytest.importorskip("triton")

    def start():
        if fault:
            raise RuntimeError(fault)

    def memory():
        if isinstance(free, Exception):
            raise free
        return free or cards[0].total_memory, cards[0].total_memory

    monkeypatch.setattr(devices, "_DRIVERS", ("/",))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "init", start)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: start() or cards[index])
    monkeypatch.setattr(torch.cuda, "mem_get_info", memory)
    monkeypatch.setenv("TRITON_CACHE_DIR", "")  # so that a worker's choice is undone afterwards
    monkeypatch.delenv("TRITON_INTERPRET")


def record_builds(monkeypatch):
    """Replace building a runner with appending its back end and blueprint to the returned list."""
    built = []

    def build(backend, blueprint):
        built.append((backend, blueprint))
        return SimpleNamespace(device="none", arithmetic="none", layout="none", balanced_rows=64)

    monkeypatch.setattr(loader, "build", build)
    monkeypatch.setattr(loader, "Engine", lambda *_, **__: SimpleNamespace())
    monkeypatch.setattr(loader, "DraftModelProposer", lambda *_: None)
    return built
