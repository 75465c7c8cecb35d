"""Lists for `/status` the fingerprint fields in which workers differ, and the flag that sets each."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from baton_gateway.fleet.worker import RemoteWorker

_VERSION = "the version of Baton"
# A field that is not listed falls back to its first component.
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


def _flatten(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, str(value)


def differences(workers: Iterable[RemoteWorker]) -> list[dict[str, Any]]:
    workers_by_value: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for worker in workers:
        if heartbeat := worker.heartbeat:
            fields = dataclasses.asdict(heartbeat.fingerprint) | {"context_limit": heartbeat.context_limit}
            for field, value in _flatten(fields):
                workers_by_value[field][value].append(f"{worker.role} {worker.address}")
    return [
        {
            "field": field,
            "set_by": _SET_BY.get(field) or _SET_BY.get(field.partition(".")[0], _VERSION),
            "values": values,
        }
        for field, values in workers_by_value.items()
        if len(values) > 1
    ]
