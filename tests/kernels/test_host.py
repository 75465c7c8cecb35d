"""What the workers of one host share: packed weights, and cores."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest

from baton.serve import ranks
from baton_engine.settings import EngineSettings
from baton_kernels.backend import BackendError
from baton_kernels.cpu import _native, cores, weight_file
from baton_kernels.cpu.packing import Packing
from baton_kernels.cpu.weight_file import map_packed
from baton_kernels.ops import Embed
from baton_kernels.step import Chunk
from benchmarks.testbed.fleet import wait_until
from tests.kernels import toys
from tests.kernels.models import MODELS, ROWS

PACKING = Packing((toys.random(300, 70).encoded("bfloat16"),))


def packed(folder):
    return np.array(map_packed([PACKING], folder)[PACKING])


def packed_file(folder):
    return max((folder / "weights").iterdir(), key=lambda path: path.stat().st_size)


def test_packed_weights_are_written_once(tmp_path):
    packed(tmp_path)
    first = packed_file(tmp_path).stat()
    packed(tmp_path)
    assert packed_file(tmp_path).stat().st_ino == first.st_ino


def test_another_packer_packs_again(tmp_path, monkeypatch):
    first = packed(tmp_path)
    monkeypatch.setattr(weight_file, "packer_version", lambda: "another")
    monkeypatch.setattr("baton_kernels.cpu.packing._bfloat16", lambda values: values.astype(np.float16))
    assert (packed(tmp_path) != first).any()


def test_a_folder_that_holds_the_weights_need_not_be_writable(tmp_path, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    first = packed(tmp_path)
    monkeypatch.setattr(os, "mkdir", refuse)  # permissions would not stop root
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(Path, "is_dir", lambda path: False)
    np.testing.assert_array_equal(packed(tmp_path), first)
    with pytest.raises(BackendError, match=r"Read-only file system\. Choose another folder"):
        packed(tmp_path / "empty")


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:999] + bytes(4096) + data[999 + 4096 :]],
    ids=["emptied", "truncated", "a page lost"],
)
def test_damaged_packed_weights_are_packed_again(tmp_path, damage):
    sound, path = packed(tmp_path), packed_file(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    np.testing.assert_array_equal(packed(tmp_path), sound)


def test_a_full_disk_is_named_and_leaves_nothing_to_trust(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(BackendError, match=r"No space left.*--cache-dir"):
        packed(tmp_path)
    assert packed_file(tmp_path).stat().st_size == 0


def test_a_claim_on_cores_ends_when_it_is_released_or_no_longer_renewed(tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_CACHE_DIR", str(tmp_path))
    one, other = (toys.runner(Embed(toys.random(2, 2)), "portable") for _ in range(2))

    def claimed():
        one.run([Chunk([0], 0, [0], outputs=1)], [])
        return other.is_contended()

    wait_until(claimed, "the claim")
    assert not one.is_contended()
    one.on_idle()
    assert not other.is_contended()
    wait_until(claimed, "the claim")
    wait_until(lambda: not other.is_contended(), "the claim to expire", timeout=10)


@pytest.mark.parametrize(("core", "rival"), [(3, True), (67, False), (131, False)])
def test_claims_tell_cores_apart_beyond_the_first_64(tmp_path, monkeypatch, core, rival):
    def runner_on(core):
        monkeypatch.setattr(cores, "allowed_cores", lambda: {core})
        return toys.runner(Embed(toys.random(2, 2)), "portable")

    monkeypatch.setenv("BATON_CACHE_DIR", str(tmp_path))
    one, other = runner_on(3), runner_on(core)
    one.run([Chunk([0], 0, [0], outputs=1)], [])
    assert other.is_contended() == rival


@pytest.mark.parametrize("threads", [7, 67, 130])
@pytest.mark.parametrize("name", ["wide", "experts"])
def test_many_more_threads_than_cores_give_the_bits_of_one(tmp_path, monkeypatch, name, threads):
    monkeypatch.setenv("BATON_CACHE_DIR", str(tmp_path))
    one, many = (
        toys.outputs(
            toys.runner(MODELS[name], _native.instruction_sets()[0], threads=count), ROWS, steps=(1, 9, 150)
        )
        for count in (1, threads)
    )
    toys.assert_same_bits(many, one)


def test_a_worker_that_spans_numa_nodes_is_told_how_to_keep_its_weights_near(monkeypatch, caplog):
    monkeypatch.setattr(cores, "allowed_cores", lambda: {0, 1, 2})
    for nodes in ([{0, 1, 2}, {3}], [{0, 1}, {2, 3}]):
        monkeypatch.setattr(ranks, "numa_nodes", lambda nodes=nodes: nodes)
        ranks.join(EngineSettings())
    (message,) = caplog.messages
    assert "--tensor-parallel-size 2" in message


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu.max": "150000 100000"}, 2),
        ({"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_tightest_cgroup_quota_counts(tmp_path, files, expected):
    for name, text in (files | {"membership": "0::/a/b\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.quota(tmp_path, tmp_path / "membership") == expected
