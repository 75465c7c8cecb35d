"""Steps a scheduler's sequences through a model."""

import os
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import NamedTuple

from baton_engine.block_pool import BlockPool
from baton_engine.model_spec import ModelSpec
from baton_engine.sampling import Sampler
from baton_engine.scheduler import Limits, Scheduler, Work
from baton_engine.sequence import Sequence
from baton_kernels.backend import Runner
from baton_kernels.step import Chunk, Draw, Pick
from baton_wire.messages import FailureCode, FinishReason, Heartbeat, Role
from baton_wire.metadata import PROTOCOL, Fingerprint, Regime


class Output(NamedTuple):
    sequence: Sequence
    position: int
    pick: Pick
    finish: FinishReason | None


class Failure(NamedTuple):
    sequence: Sequence
    code: FailureCode
    reason: str


class Outcome(NamedTuple):
    """A sequence that finished or failed has left the engine."""

    outputs: list[Output]
    failures: list[Failure]


class Engine:
    def __init__(
        self, spec: ModelSpec, runner: Runner, fingerprint: Fingerprint, limits: Limits, caching: bool
    ) -> None:
        self.spec = spec
        self.runner = runner
        self.fingerprint = fingerprint
        self.fingerprint_digest = fingerprint.digest
        self.scheduler = Scheduler(BlockPool(spec.blocks, caching), limits)
        self.counters: Counter[str] = Counter(computed_tokens=0, cached_tokens=0)
        self._steps = 0
        self._samplers: dict[Sequence, Sampler] = {}
        self._rotations = list(spec.rope.rotations)

    def knows(self, tokens: list[int]) -> bool:
        return bool(tokens) and min(tokens) >= 0 and max(tokens) < self.spec.size.vocabulary

    def add_prefix(self, tokens: list[int], regime: Regime, salt: str, background: bool = False) -> Sequence:
        """Compute KV only. The sequence stays, with its blocks, until it is removed."""
        size = self.spec.cache.block_size
        sequence = Sequence(tokens, size, self.fingerprint_digest, salt, regime, background=background)
        self.scheduler.add(sequence)
        return sequence

    def add_generation(
        self, tokens: list[int], cursor: int, final: int, salt: str, sampler: Sampler
    ) -> Sequence:
        """Report tokens [cursor, final): those that are given are scored, and the rest are drawn."""
        rope, size = self.spec.rope, self.spec.cache.block_size
        sequence = Sequence(
            list(tokens),
            size,
            self.fingerprint_digest,
            salt,
            rope.regime(cursor),
            cursor,
            final,
            rope.boundary,
        )
        self.scheduler.add(sequence)
        self._samplers[sequence] = sampler
        return sequence

    def remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self._samplers.pop(sequence, None)

    def admit(self) -> tuple[list[Sequence], list[Sequence]]:
        """Returns the sequences that got their blocks, and those that lost them."""
        admitted, preempted = self.scheduler.admit()
        if admitted or preempted:
            self.counters["cached_tokens"] += sum(sequence.computed for sequence in admitted)
            self.counters["preemptions"] += len(preempted)
        return admitted, preempted

    def step(self, plan: list[Work], computing: AbstractContextManager[None] | None = None) -> Outcome:
        """Inside `computing`, another thread may add and remove sequences."""
        chunks = [
            Chunk(
                sequence.tokens[start:end],
                start,
                sequence.blocks,
                self._rotations.index(sequence.regime),
                outputs,
            )
            for sequence, start, end, outputs in plan
        ]
        draws = [
            self._draw(work.sequence, work.end - back)
            for work in plan
            for back in reversed(range(work.outputs))
        ]
        with computing or nullcontext():
            result = self.runner.run(chunks, draws)
        self._steps += 1
        self.counters["computed_tokens"] += sum(work.end - work.start for work in plan)

        outcome, remaining = Outcome([], []), iter(result.picks)
        for (sequence, _, end, outputs), broken in zip(plan, result.broken, strict=True):
            picks = [pick for pick in islice(remaining, outputs) if pick is not None]
            if not self.scheduler.holds_blocks(sequence):
                continue
            if failure := self._failure(sequence, finite=not broken and len(picks) == outputs):
                self.remove(sequence)  # before `advance`, so that nothing of this chunk is ever cached
                outcome.failures.append(failure)
                continue
            self.scheduler.advance(sequence, end)
            outcome.outputs.extend(self._settle(sequence, pick) for pick in picks)
        return outcome

    def _failure(self, sequence: Sequence, finite: bool) -> Failure | None:
        if not finite:
            return Failure(sequence, "not_finite", "The model produced NaN or infinity for this request.")
        if sequence in self._samplers and (error := self._samplers[sequence].error):
            # Only the first line: the rest quotes the text.
            return Failure(
                sequence, "invalid_request", f"The grammar broke down: {error.splitlines()[0]:.200}"
            )
        return None

    def _draw(self, sequence: Sequence, position: int) -> Draw:
        sampler = self._samplers[sequence]
        return (
            sampler.score(sequence.tokens[position])
            if position < len(sequence.tokens)
            else sampler.draw(position)
        )

    def _settle(self, sequence: Sequence, pick: Pick) -> Output:
        position, sampler = sequence.silent + 1, self._samplers[sequence]
        sequence.cursor = position + 1
        drawn = position == len(sequence.tokens)
        if drawn:
            sequence.tokens.append(pick.token)
        finish: FinishReason | None = "length" if sequence.cursor == sequence.final else None
        if drawn and sampler.stops_after(pick.token):
            finish = "stop"
        if finish:
            self.remove(sequence)
            return Output(sequence, position, pick, finish)
        if (regime := self.spec.rope.regime(sequence.cursor)) != sequence.regime:
            self._cross(sequence, regime)
        return Output(sequence, position, pick, None)

    def _cross(self, sequence: Sequence, regime: Regime) -> None:
        # Rotating the keys would not do: every layer above the first was computed from the old attention.
        self.scheduler.drop_kv(sequence)
        sequence.enter(regime)
        self.counters["crossings"] += 1

    def heartbeat(self, role: Role, session: str, draining: bool) -> Heartbeat:
        scheduler = self.scheduler
        return Heartbeat(
            protocol=PROTOCOL,
            role=role,
            session=session,
            pid=os.getpid(),
            state="draining" if draining else "ready",
            fingerprint=self.fingerprint,
            context_limit=self.spec.context_limit,
            vocab_size=self.spec.size.vocabulary,
            steps=self._steps,
            running=scheduler.running,
            waiting=scheduler.waiting,
            blocks_in_use=scheduler.pool.in_use,
            blocks_total=scheduler.pool.size,
            counters=dict(self.counters),
        )
