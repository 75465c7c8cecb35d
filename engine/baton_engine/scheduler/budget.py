"""Shares a step's token budget among tenants and their requests: continuous batching with chunked prefill.

There are no phases. In each step a sequence's computed tokens catch up with its target. One that is a single
token behind is called a stream here, and one that is further behind a prompt.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import NamedTuple, TypeVar

from baton_engine.scheduler.queue import SequenceGroup, Tenant

Sharer = TypeVar("Sharer")


@dataclass(frozen=True)
class StepLimits:
    max_sequences: int
    max_tokens: int
    max_outputs: int  # tokens that get logits


class Demand(NamedTuple):
    """What one sequence would compute if the budget had no limit."""

    slot: int
    group: SequenceGroup
    start: int
    first_output: int  # the tokens from this one on get logits
    end: int
    last_step: int

    @property
    def num_tokens(self) -> int:
        return self.end - self.start

    @property
    def num_outputs(self) -> int:
        """Its claim on the budget of outputs, of which even a chunk without logits takes one."""
        return max(1, self.end - self.first_output)


def share_budget(demands: list[Demand], limits: StepLimits) -> dict[int, int]:
    """Return where each slot's chunk ends. Tenants get equal shares, and take turns if they are too many."""
    by_tenant: defaultdict[Tenant, list[Demand]] = defaultdict(list)
    for demand in demands:
        by_tenant[demand.group.tenant].append(demand)
    if len(by_tenant) == 1:
        return _share_among_requests(demands, limits)
    longest_waiting = sorted(by_tenant.values(), key=lambda own: max(demand.last_step for demand in own))
    served = dict(enumerate(longest_waiting[: min(astuple(limits))]))
    sequences = _equal_shares({place: len(own) for place, own in served.items()}, limits.max_sequences)
    tokens = _equal_shares(
        {place: sum(each.num_tokens for each in own) for place, own in served.items()}, limits.max_tokens
    )
    outputs = _equal_shares(
        {place: sum(each.num_outputs for each in own) for place, own in served.items()}, limits.max_outputs
    )
    ends: dict[int, int] = {}
    for place, own in served.items():
        ends |= _share_among_requests(own, StepLimits(sequences[place], tokens[place], outputs[place]))
    return ends


def _share_among_requests(demands: list[Demand], limits: StepLimits) -> dict[int, int]:
    """Streams go first, up to their request's share, and then prompts."""
    streams = list(_streams_within_shares(demands, limits))
    used = len(streams)
    left = StepLimits(limits.max_sequences - used, limits.max_tokens - used, limits.max_outputs - used)
    prompts = [demand for demand in demands if demand.num_tokens > 1]
    chunks = _prompt_chunks(prompts, left, {stream.group for stream in streams}) if prompts else {}
    return {stream.slot: stream.end for stream in streams} | chunks


def _equal_shares(demands: Mapping[Sharer, int], budget: int) -> dict[Sharer, int]:
    """Divide a budget equally. What one does not need of its share goes to the others."""
    shares: dict[Sharer, int] = {}
    for sharer in sorted(demands, key=demands.__getitem__):
        shares[sharer] = min(demands[sharer], budget // (len(demands) - len(shares)))
        budget -= shares[sharer]
    return shares


def _streams_within_shares(demands: list[Demand], limits: StepLimits) -> Iterator[Demand]:
    """Where the budget is too small for all, requests take turns, and so do the streams of a request."""
    max_outputs = min(limits.max_sequences, limits.max_outputs)
    demands = sorted(demands, key=lambda demand: demand.last_step)
    last_steps = {demand.group: demand.last_step for demand in demands}  # each group's latest
    groups = sorted(last_steps, key=last_steps.__getitem__)[: min(limits.max_tokens, max_outputs)]
    wanted_tokens, wanted_outputs = dict.fromkeys(groups, 0), dict.fromkeys(groups, 0)
    for demand in demands:
        if demand.group in wanted_tokens:
            wanted_tokens[demand.group] += demand.num_tokens
            wanted_outputs[demand.group] += demand.num_outputs
    tokens = _equal_shares(wanted_tokens, limits.max_tokens)
    outputs = _equal_shares(wanted_outputs, max_outputs)
    shares = Counter({group: min(tokens[group], outputs[group]) for group in groups})
    for demand in demands:
        if demand.num_tokens == 1 and shares[demand.group]:
            shares[demand.group] -= 1
            yield demand


def _prompt_chunks(prompts: list[Demand], limits: StepLimits, served: set[SequenceGroup]) -> dict[int, int]:
    """Give the oldest request that is not yet served an equal share, so that none starves.

    The rest goes by priority, and then to those nearest their end. Equal shares for all would make every
    prompt of a burst wait as long as the last.
    """
    by_group: defaultdict[SequenceGroup, list[Demand]] = defaultdict(list)
    for prompt in prompts:
        by_group[prompt.group].append(prompt)
    tokens_left = {group: sum(each.num_tokens for each in own) for group, own in by_group.items()}
    oldest = min(by_group, key=lambda group: (group in served, group.arrival))
    nearest_first = sorted(by_group, key=lambda group: (group.priority, tokens_left[group], group.arrival))

    ends: dict[int, int] = {}
    tokens, outputs = limits.max_tokens, limits.max_outputs
    for group, num_sharers in [(oldest, len(by_group)), *((group, 1) for group in nearest_first)]:
        others_tokens = tokens * (num_sharers - 1) // num_sharers
        others_outputs = outputs * (num_sharers - 1) // num_sharers
        for prompt in by_group[group]:
            if prompt.slot not in ends and len(ends) == limits.max_sequences:
                break
            start = ends.get(prompt.slot, prompt.start)
            first_output = max(start, prompt.first_output)
            end = min(prompt.end, start + tokens - others_tokens, first_output + outputs - others_outputs)
            if end > start:
                tokens, outputs = tokens - (end - start), outputs - max(0, end - first_output)
                ends[prompt.slot] = end
    return ends
