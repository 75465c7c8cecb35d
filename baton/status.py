"""`baton status`: the workers behind a gateway, and any field in which they differ."""

import argparse
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from baton.flags import read
from baton.remote import Remote, RemoteError, RemoteSettings
from baton.table import table

Json = Mapping[str, Any]

_IDENTITY_COLUMNS = ("role", "address", "state", "pid", "backend", "ranks", "fingerprint")
_LOAD_COLUMNS = ("running", "waiting", "blocks_in_use")


def run_status(arguments: argparse.Namespace) -> None:
    """Print the gateway's `/status`, and exit with 1 unless every model can serve a request."""
    fleet = Remote(arguments.url, read(RemoteSettings, arguments).api_key).call("/status")
    try:
        models = fleet["models"]
        headings = [f"{model['name']} ({model['task']})\n" if len(models) > 1 else "" for model in models]
        print("\n\n".join(heading + describe(model) for heading, model in zip(headings, models, strict=True)))
    except (LookupError, TypeError, AttributeError):
        raise RemoteError(
            f"{arguments.url} is not a Baton gateway of this release: its /status has another shape."
        ) from None
    for model in models:
        if reason := model["reason"]:
            sys.exit(f"{model['name']}: {reason}" if len(models) > 1 else reason)


def describe(model: Json) -> str:
    workers, transfers = model["workers"], model["transfers"]
    transfer_counts = (
        f"Transfers: {transfers['accepted']} accepted, {_by_reason(transfers, 'recomputed')}, "
        f"{_by_reason(transfers, 'rejected')}. "
    )
    header = [name.replace("_", " ").upper() for name in _IDENTITY_COLUMNS + _LOAD_COLUMNS]
    return "\n".join([
        table([header, *map(_row, workers)]),
        "",
        *_fingerprint_lines(model),
        (transfer_counts if model["task"] == "generate" else "") + f"Requests resumed: {model['resumed']}.",
        _request_line(model),
        *_problem_lines(workers),
        *_difference_lines(model["differences"]),
    ])  # fmt: skip


def _row(worker: Json) -> list[object]:
    state = "standby" if worker["standby"] else worker["state"]
    shown = {**worker, "state": state, "fingerprint": (worker["fingerprint"] or "-")[:12]}
    return [shown.get(name) for name in _IDENTITY_COLUMNS + _LOAD_COLUMNS]


def _fingerprint_lines(model: Json) -> Iterator[str]:
    if served := model["served_fingerprint"]:
        yield f"New requests get the fingerprint {served[:12]}."
    if pinned := model["system_fingerprint"]:
        yield f"Answers carry the system_fingerprint {pinned}, which --require-fingerprint takes."
    for name, fingerprint in model["adapters"].items():
        yield f"The adapter {name} " + (f"gives {fingerprint}." if fingerprint else "is loading.")
    if model["paused"]:
        yield "New requests are held back until POST /resume."
    if standby := [worker["address"] for worker in model["workers"] if worker["standby"]]:
        yield f"Standing by with another fingerprint: {', '.join(standby)}."


def _request_line(model: Json) -> str:
    ended = ", ".join(f"{count} {outcome}" for outcome, count in model["requests"].items())
    lost, restarts = (sum(model[name].values()) for name in ("lost_workers", "restarts"))
    return f"Requests: {ended}. Workers: {lost} lost, {restarts} restarted."


def _by_reason(transfers: Json, verdict: str) -> str:
    reasons = ", ".join(f"{reason} {count}" for reason, count in transfers[verdict].items())
    return f"{sum(transfers[verdict].values())} {verdict}" + (f" ({reasons})" if reasons else "")


def _problem_lines(workers: Sequence[Json]) -> Iterator[str]:
    for worker in workers:
        name = f"The {worker['role']} worker at {worker['address']}"
        if reason := worker.get("reason"):
            yield f"\n{name} is not used. {reason}"
        for decode in worker.get("unreachable", ()):
            yield f"\n{name} gets no answer from {decode}, and is not asked to prefill for it."


def _difference_lines(differences: Sequence[Json]) -> Iterator[str]:
    if differences:
        causes = dict.fromkeys(difference["set_by"] for difference in differences)
        yield f"\nTo align the workers, check {'; '.join(causes)}."
    for difference in differences:
        yield f"\nWorkers differ in {difference['field']}:"
        yield from (f"  {value}: {', '.join(names)}" for value, names in difference["values"].items())
