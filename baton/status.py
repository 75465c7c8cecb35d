"""`baton status`: the workers behind a gateway, and any field in which they differ."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from baton.flags import read
from baton.remote import Remote, RemoteError, RemoteSettings
from baton.table import table

Json = Mapping[str, Any]

_COLUMNS = (
    "role",
    "address",
    "state",
    "pid",
    "backend",
    "fingerprint",
    "running",
    "waiting",
    "blocks_in_use",
)


def status(arguments: argparse.Namespace) -> None:
    """Exit with 1 unless a request could be served."""
    fleet = Remote(arguments.url, read(RemoteSettings, arguments).api_key).call("/status")
    try:
        print(describe(fleet))
    except (LookupError, TypeError, AttributeError):
        raise RemoteError(f"{arguments.url} is not a Baton gateway: its /status has another shape.") from None
    if not any((worker["role"], worker["state"]) == ("decode", "ready") for worker in fleet["workers"]):
        sys.exit("No decode worker is ready, so requests cannot be served.")


def describe(fleet: Json) -> str:
    workers, transfers = fleet["workers"], fleet["transfers"]
    shown = [{**worker, "fingerprint": (worker["fingerprint"] or "-")[:12]} for worker in workers]
    header = [name.replace("_", " ").upper() for name in _COLUMNS]
    return "\n".join([
        table([header, *([worker.get(name) for name in _COLUMNS] for worker in shown)]),
        "",
        f"Transfers: {transfers['accepted']} accepted, {_by_reason(transfers, 'recomputed')}, "
        f"{_by_reason(transfers, 'rejected')}. Requests resumed: {fleet['resumed']}.",
        *_differences(workers),
    ])  # fmt: skip


def _by_reason(transfers: Json, verdict: str) -> str:
    reasons = ", ".join(f"{reason} {count}" for reason, count in transfers[verdict].items())
    return f"{sum(transfers[verdict].values())} {verdict}" + (f" ({reasons})" if reasons else "")


def _leaves(fields: Json, prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, str(value)


def _differences(workers: Sequence[Json]) -> Iterator[str]:
    holders: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for worker in workers:
        if fields := worker.get("fingerprint_fields"):
            for name, value in _leaves({**fields, "context_limit": worker["context_limit"]}):
                holders[name][value].append(f"{worker['role']} {worker['address']}")
    for name, values in holders.items():
        if len(values) > 1:
            yield f"\nWorkers differ in {name}:"
            yield from (f"  {value}: {', '.join(names)}" for value, names in values.items())
