"""Every family gives the same bits and the same blocks at every size. Here the ranks are threads."""

import contextlib
import threading

import numpy as np
import pytest

from baton_engine.loading import loader
from baton_engine.loading.model_spec import ModelSpec
from baton_engine.ranks.kv_shards import KVShards
from baton_engine.settings import EngineSettings, LoraSettings
from baton_kernels import sharding
from baton_kernels.step import BlocksAt, Chunk, SamplingRow
from benchmarks.testbed.answers import at_once
from benchmarks.testbed.prompts import random_prompt
from tests.engine import lora
from tests.engine.families import deferring_relatives
from tests.engine.speculation.test_draft_model import written

PROMPT = random_prompt(49)


class Threads:
    def __init__(self, rank, parts, barrier):
        self.rank, self.size, self._parts, self._barrier = rank, len(parts), parts, barrier

    def all_gather(self, own, shares, out):
        self._parts[self.rank] = own[:, : shares[self.rank]]
        self._barrier.wait()
        out[:] = np.concatenate(self._parts, 1)
        self._barrier.wait()


def load(folder, settings, group=None):
    with contextlib.ExitStack() as files:
        spec = ModelSpec.read_unsized(folder, settings, files)
        return loader.start_runner(spec, settings, group)


def two_steps(loaded):
    """The picks, and each table's blocks. If LoRA is enabled, the sequence has an adapter."""
    if slot := loaded.num_adapter_slots:
        loaded.runner.load_adapter(slot, lora.seeded(loaded.adapter_layout, 1).matrices)
    tables, ids = loaded.spec.cache.tables, iter(range(loaded.spec.blocks))
    held = [[next(ids) for _ in range(table.columns * (1 if table.is_state else 4))] for table in tables]
    windows = [
        BlocksAt(0, own) for own, table in zip(held[1:], tables[1:], strict=True) if not table.is_state
    ]
    state = held[-1] if tables[-1].is_state else []
    loaded.runner.run(
        [Chunk(PROMPT[:48], 0, held[0], 0, 0, windows, [], [BlocksAt(48, state)] * bool(state), slot)], []
    )
    result = loaded.runner.run(
        [Chunk(PROMPT[48:], 48, held[0], 0, 1, windows, state, adapter=slot)], [SamplingRow(logprobs=1000)]
    )
    return result, [loaded.runner.read_blocks(own, table) for table, own in enumerate(held)]


@pytest.mark.parametrize(
    "adapters",
    [
        pytest.param(LoraSettings(), id="base"),
        pytest.param(LoraSettings(True), id="lora", marks=pytest.mark.ranks),
    ],
)
@pytest.mark.parametrize("case", deferring_relatives(pytest.mark.ranks))
def test_its_bits_and_blocks_do_not_depend_on_the_size(case, adapters, tmp_path, cache_folder, monkeypatch):
    monkeypatch.setattr(sharding, "_SMALLEST_DIVIDED", 0)
    folder = written(tmp_path, case)
    for size, numerics in (
        (2, {}),
        (3, {"quantization": "int4", "kv_cache_dtype": "fp8"}),
        (5, {"quantization": "int8"}),
    ):
        settings = EngineSettings(
            cache_dir=cache_folder, backend="cpu", kv_cache_memory=2**24, threads=1, lora=adapters, **numerics
        )
        whole = load(folder, settings)
        shared = [None] * size, threading.Barrier(size, timeout=20)
        ranks = [load(folder, settings, Threads(rank, *shared)) for rank in range(size)]
        (expected, blocks), results = two_steps(whole), at_once(two_steps, ranks)
        assert [result for result, _ in results] == [expected] * size
        assert {rank.fingerprint for rank in ranks} == {whole.fingerprint}
        heads = KVShards(whole.spec.cache, size)
        for table, joined in enumerate(blocks):
            parts = [own[table] for _, own in results]
            assert np.array_equal(heads.join(parts, table), joined)
            for part, split in zip(parts, heads.split(joined, table), strict=True):
                assert np.array_equal(split[:, : part.shape[1]], part)
