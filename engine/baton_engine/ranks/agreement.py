"""Checks that all ranks have the same settings before they load, and the same fingerprint after."""

from dataclasses import asdict, replace

import msgspec

from baton_config.settings import StartupError
from baton_engine.ranks.group import RankGroup
from baton_engine.settings import EngineSettings, LoraSettings
from baton_wire.metadata import Fingerprint, differences

_MUST_MATCH = ("tensor_parallel_size", "nnodes", "max_num_seqs", "step_rows")


def agree_on_settings(group: RankGroup, settings: EngineSettings) -> EngineSettings:
    """Refuse settings that differ between ranks. Return this rank's, with the smallest rank's KV pool.

    Every rank takes rank 0's room for adapters, since the others run a command that has no flags for it.
    """
    own = {name: getattr(settings, name) for name in (*_MUST_MATCH, "pool_bytes")}
    all_ranks = group.exchange("settings", own | {"lora": asdict(settings.lora)})
    for name in _MUST_MATCH:
        for rank, other in enumerate(all_ranks):
            if other[name] != all_ranks[0][name]:
                field = name.replace("step_rows", "max_num_batched_tokens")
                _refuse(group, field, all_ranks[0][name], rank, other[name])
    pool_bytes = min(values["pool_bytes"] for values in all_ranks)
    return replace(settings, kv_cache_memory=pool_bytes, lora=LoraSettings(**all_ranks[0]["lora"]))


def check_fingerprints(group: RankGroup, fingerprint: Fingerprint) -> None:
    """Refuse to start if any rank's fingerprint differs from rank 0's, and otherwise connect the group."""
    all_ranks = msgspec.convert(
        group.exchange("fingerprint", msgspec.to_builtins(fingerprint)), list[Fingerprint]
    )
    for rank, other in enumerate(all_ranks):
        for mismatch in differences(other, all_ranks[0]):
            _refuse(group, mismatch.field, mismatch.expected, rank, mismatch.offered)
    group.connect()


def _refuse(group: RankGroup, field: str, first: object, rank: int, other: object) -> None:
    group.leave()
    raise StartupError(
        f"The ranks do not match: {field} is {first} at rank 0 and {other} at rank {rank}. "
        "Start every machine with the same model and engine flags."
    )
