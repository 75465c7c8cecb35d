"""`baton status`: the workers behind a gateway, and any field in which they differ."""

import argparse
import sys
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
    "ranks",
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
    ready = [one for one in fleet["workers"] if (one["role"], one["state"]) == ("decode", "ready")]
    if not ready:
        sys.exit("No decode worker is ready, so requests cannot be served.")
    if fleet.get("state") == "draining":
        sys.exit("The gateway is draining, and takes no new request.")
    if all(worker.get("standby") for worker in ready):
        sys.exit("Every ready decode worker stands by, so new requests are not being served.")


def describe(fleet: Json) -> str:
    workers, transfers = fleet["workers"], fleet["transfers"]
    shown = [
        {
            **worker,
            "state": "standby" if worker.get("standby") else worker["state"],
            "fingerprint": (worker["fingerprint"] or "-")[:12],
        }
        for worker in workers
    ]
    header = [name.replace("_", " ").upper() for name in _COLUMNS]
    return "\n".join([
        table([header, *([worker.get(name) for name in _COLUMNS] for worker in shown)]),
        "",
        *_served(fleet),
        f"Transfers: {transfers['accepted']} accepted, {_by_reason(transfers, 'recomputed')}, "
        f"{_by_reason(transfers, 'rejected')}. Requests resumed: {fleet['resumed']}.",
        *_counts(fleet),
        *_problems(workers),
        *_differences(fleet.get("differences", ())),
    ])  # fmt: skip


def _served(fleet: Json) -> Iterator[str]:
    if served := fleet.get("served_fingerprint"):
        yield f"New requests get the fingerprint {served[:12]}."
    if standby := [worker["address"] for worker in fleet["workers"] if worker.get("standby")]:
        yield f"Standing by with another fingerprint: {', '.join(standby)}."


def _counts(fleet: Json) -> Iterator[str]:
    if requests := fleet.get("requests"):
        ended = ", ".join(f"{count} {outcome}" for outcome, count in requests.items())
        lost, restarts = (sum(fleet[name].values()) for name in ("lost_workers", "restarts"))
        yield f"Requests: {ended}. Workers: {lost} lost, {restarts} restarted."


def _by_reason(transfers: Json, verdict: str) -> str:
    reasons = ", ".join(f"{reason} {count}" for reason, count in transfers[verdict].items())
    return f"{sum(transfers[verdict].values())} {verdict}" + (f" ({reasons})" if reasons else "")


def _problems(workers: Sequence[Json]) -> Iterator[str]:
    for worker in workers:
        name = f"The {worker['role']} worker at {worker['address']}"
        if reason := worker.get("reason"):
            yield f"\n{name} is not used. {reason}"
        for decode in worker.get("unreachable", ()):
            yield f"\n{name} gets no answer from {decode}, and is not asked to prefill for it."


def _differences(differences: Sequence[Json]) -> Iterator[str]:
    if differences:
        causes = dict.fromkeys(difference["set_by"] for difference in differences)
        yield f"\nTo align the workers, check {'; '.join(causes)}."
    for difference in differences:
        yield f"\nWorkers differ in {difference['field']}:"
        yield from (f"  {value}: {', '.join(names)}" for value, names in difference["values"].items())
