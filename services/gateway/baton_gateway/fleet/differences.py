"""The fields in which workers differ, and what sets each."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from baton_gateway.fleet.worker import RemoteWorker

_VERSION = "the version of Baton"
# A field that is not listed is looked up by its first part.
_SET_BY = MappingProxyType(
    {
        "model": "MODEL, --revision or --hf-overrides",
        "rope": "--hf-overrides or --rope-policy",
        "rope.policy": "--rope-policy",
        "kv_format": "MODEL",
        "kv_format.dtype": "--kv-cache-dtype or --dtype",
        "kv_format.scales": "--kv-cache-dtype",
        "kv_format.block_size": "--block-size",
        "kv_format.layout": f"--backend or {_VERSION}",
        "numerics": _VERSION,
        "numerics.dtype": "--dtype",
        "numerics.quantization": "--quantization",
        "numerics.backend": "--backend",
        "numerics.device": "--backend or the kind of GPU",
        "context_limit": "--max-model-len or --kv-cache-memory",
    }
)


def _leaves(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, str(value)


def differences(workers: Iterable[RemoteWorker]) -> list[dict[str, Any]]:
    holders: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for worker in workers:
        if beat := worker.heartbeat:
            fields = dataclasses.asdict(beat.fingerprint) | {"context_limit": beat.context_limit}
            for field, value in _leaves(fields):
                holders[field][value].append(f"{worker.role} {worker.address}")
    return [
        {
            "field": field,
            "set_by": _SET_BY.get(field) or _SET_BY.get(field.partition(".")[0], _VERSION),
            "values": values,
        }
        for field, values in holders.items()
        if len(values) > 1
    ]
