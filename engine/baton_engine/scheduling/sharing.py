"""Shares a step among requests. There are no phases: a sequence's computed length catches up with its goal.

A *stream* is one token behind, and a *prompt* is more.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from baton_engine.scheduling.line import Request
from baton_engine.sequence import Sequence


@dataclass(frozen=True)
class Limits:
    """Of one step."""

    sequences: int
    rows: int  # tokens
    outputs: int  # of which get logits


class Work(NamedTuple):
    sequence: Sequence
    start: int
    end: int
    outputs: int
    draft: tuple[int, ...] = ()  # guessed to follow `end`; each adds a row and an output


def equal_shares(demands: Mapping[Request, int], budget: int) -> dict[Request, int]:
    """What one does not need of its share goes to the others."""
    shares: dict[Request, int] = {}
    for request in sorted(demands, key=demands.__getitem__):
        shares[request] = min(demands[request], budget // (len(demands) - len(shares)))
        budget -= shares[request]
    return shares


def divide(ready: Mapping[Sequence, Request], limits: Limits) -> list[Work]:
    """Streams go first, up to their request's share, and prompts get the rest."""
    streams = [sequence for sequence in ready if sequence.behind == 1]
    prompts = [sequence for sequence in ready if sequence.behind > 1] if len(streams) < len(ready) else []
    # If all fit, and no request has two sequences, then each stream is within its share.
    if len(ready) > min(limits.sequences, limits.rows, limits.outputs) or (
        prompts and len(set(ready.values())) < len(ready)
    ):
        streams = list(_streams_within_shares(streams, ready, limits))
    plan = [Work(one, one.goal - 1, one.goal, int(one.goal > one.silent)) for one in streams]
    left = Limits(limits.sequences - len(plan), limits.rows - len(plan), limits.outputs - len(plan))
    return plan + _chunks(prompts, ready, left, {ready[one] for one in streams}) if prompts else plan


def _streams_within_shares(
    streams: list[Sequence], ready: Mapping[Sequence, Request], limits: Limits
) -> Iterator[Sequence]:
    """Where there is not enough for all, requests take turns, and so do the streams of a request."""
    outputs = min(limits.sequences, limits.outputs)
    requests = sorted(dict.fromkeys(ready.values()), key=lambda request: request.last_step)
    wanted_rows = dict.fromkeys(requests[: min(limits.rows, outputs)], 0)
    wanted_outputs = dict(wanted_rows)
    for sequence, request in ready.items():
        if request in wanted_rows:
            wanted_rows[request] += sequence.behind
            wanted_outputs[request] += max(1, min(sequence.goal - sequence.silent, sequence.behind))
    rows, draws = equal_shares(wanted_rows, limits.rows), equal_shares(wanted_outputs, outputs)
    shares = Counter({request: min(rows[request], draws[request]) for request in rows})
    for stream in sorted(streams, key=lambda stream: stream.last_step):
        if shares[ready[stream]]:
            shares[ready[stream]] -= 1
            yield stream


def _chunks(
    prompts: list[Sequence], ready: Mapping[Sequence, Request], limits: Limits, served: set[Request]
) -> list[Work]:
    """The oldest request not yet served gets an equal share, and those nearest their end get the rest.

    So none starves. Equal shares for all would make every prompt of a burst wait as long as the last.
    """
    by_request: defaultdict[Request, list[Sequence]] = defaultdict(list)
    for prompt in prompts:
        by_request[ready[prompt]].append(prompt)
    behind = {request: sum(one.behind for one in own) for request, own in by_request.items()}
    oldest = min(behind, key=lambda request: (request in served, request.arrival))
    nearest = sorted(behind, key=lambda request: (behind[request], request.arrival))

    plan: dict[Sequence, Work] = {}
    rows, outputs = limits.rows, limits.outputs
    for request, sharers in [(oldest, len(behind)), *((request, 1) for request in nearest)]:
        kept_rows, kept_outputs = rows * (sharers - 1) // sharers, outputs * (sharers - 1) // sharers
        for prompt in by_request[request]:
            if prompt not in plan and len(plan) == limits.sequences:
                break
            first = prompt.goal - prompt.behind
            start = plan[prompt].end if prompt in plan else first
            first_output = max(start, prompt.silent)
            end = min(prompt.goal, start + rows - kept_rows, first_output + outputs - kept_outputs)
            if end > start:
                rows, outputs = rows - (end - start), outputs - max(0, end - first_output)
                plan[prompt] = Work(prompt, first, end, max(0, end - max(first, prompt.silent)))
    return list(plan.values())
