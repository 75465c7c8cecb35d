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
from baton_engine.speculation import Drafter, least_chance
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
        self,
        spec: ModelSpec,
        runner: Runner,
        fingerprint: Fingerprint,
        limits: Limits,
        caching: bool,
        speculation: bool,
    ) -> None:
        self.spec = spec
        self.runner = runner
        self.fingerprint = fingerprint
        self.fingerprint_digest = fingerprint.digest
        self.scheduler = Scheduler(BlockPool(spec.blocks, caching), limits)
        self.counters: Counter[str] = Counter(computed_tokens=0, cached_tokens=0)
        self._steps = 0
        self._samplers: dict[Sequence, Sampler] = {}
        self._speculation = speculation
        self._drafters: dict[Sequence, Drafter] = {}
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
        if self._speculation:
            self._drafters[sequence] = Drafter()
        return sequence

    def remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self._samplers.pop(sequence, None)
        self._drafters.pop(sequence, None)

    def admit(self) -> tuple[list[Sequence], list[Sequence]]:
        """Returns the sequences that got their blocks, and those that lost them."""
        admitted, preempted = self.scheduler.admit()
        if admitted or preempted:
            self.counters["cached_tokens"] += sum(sequence.computed for sequence in admitted)
            self.counters["preemptions"] += len(preempted)
        return admitted, preempted

    def step(self, plan: list[Work], computing: AbstractContextManager[None] | None = None) -> Outcome:
        """Inside `computing`, another thread may add and remove sequences."""
        chunks, draws = [], []
        plan = self._with_drafts(plan)
        for index, (sequence, start, end, outputs, draft) in enumerate(plan):
            own = self._draws(sequence, range(end - outputs + 1, end + 1), draft)
            draft = draft[: len(own) - outputs]
            plan[index] = plan[index]._replace(draft=draft)
            tokens, rotation = [*sequence.tokens[start:end], *draft], self._rotations.index(sequence.regime)
            chunks.append(Chunk(tokens, start, sequence.blocks, rotation, len(own)))
            draws += own
        with computing or nullcontext():
            result = self.runner.run(chunks, draws)
        self._steps += 1

        outcome, remaining = Outcome([], []), iter(result.picks)
        for work, chunk, broken in zip(plan, chunks, result.broken, strict=True):
            picks = [pick for pick in islice(remaining, chunk.outputs) if pick is not None]
            self.counters["computed_tokens"] += work.end - work.start
            if self.scheduler.holds_blocks(work.sequence):
                self._conclude(work, picks, not broken and len(picks) == chunk.outputs, outcome)
        return outcome

    def _with_drafts(self, plan: list[Work]) -> list[Work]:
        """Spend the rows that cost least, those of a step that waits for memory, on the likeliest guesses."""
        rows, balanced = sum(work.end - work.start for work in plan), self.runner.balanced_rows
        if not self._drafters or rows >= balanced:
            return list(plan)
        least = least_chance(rows, balanced)
        guesses = [
            [guess for guess in drafter.guess(sequence.tokens) if guess.chance > least]
            if outputs == 1 and end == len(sequence.tokens) and (drafter := self._drafters.get(sequence))
            else []
            for sequence, _, end, outputs, _ in plan
        ]
        ranked = sorted((-guess.chance, index) for index, own in enumerate(guesses) for guess in own)
        lengths = Counter(index for _, index in ranked[: self.scheduler.room_after(plan)])
        drafted = list(plan)
        for index, length in lengths.items():
            sequence, end = plan[index].sequence, plan[index].end
            length = self.scheduler.extend(sequence, sequence.within_reach(end + length)) - end
            drafted[index] = plan[index]._replace(
                draft=tuple(guess.token for guess in guesses[index][:length])
            )
        return drafted

    def _conclude(self, work: Work, picks: list[Pick], finite: bool, outcome: Outcome) -> None:
        sequence, draft = work.sequence, work.draft
        if draft and not finite:
            # A token that would never have been drawn may be to blame, and has spoilt the block.
            del self._drafters[sequence]
            self.scheduler.drop_kv(sequence)
            return
        if failure := self._failure(sequence, finite):
            self.remove(sequence)  # before `advance`, so that nothing of this chunk is ever cached
            outcome.failures.append(failure)
            return
        self.scheduler.advance(sequence, work.end)
        outcome.outputs.extend(self._settle(sequence, pick) for pick in picks[: work.outputs])
        if draft:
            self.counters["drafted_tokens"] += len(draft)
        for token, pick in zip(draft, picks[work.outputs :], strict=True):
            if sequence.tokens[-1] != token:
                break
            self.counters.update(("accepted_draft_tokens", "computed_tokens"))
            self.scheduler.advance(sequence, len(sequence.tokens))
            outcome.outputs.append(self._settle(sequence, pick))
        if len(sequence.blocks) > sequence.blocks_wanted:
            self.scheduler.trim(sequence)

    def _failure(self, sequence: Sequence, finite: bool) -> Failure | None:
        if not finite:
            return Failure(sequence, "not_finite", "The model produced NaN or infinity for this request.")
        if sequence in self._samplers and (error := self._samplers[sequence].error):
            # Only the first line: the rest quotes the text.
            return Failure(
                sequence, "invalid_request", f"The grammar broke down: {error.splitlines()[0]:.200}"
            )
        return None

    def _draws(self, sequence: Sequence, positions: range, draft: tuple[int, ...]) -> list[Draw]:
        if not positions:
            return []
        sampler = self._samplers[sequence]
        scored = [sampler.score(token) for token in sequence.tokens[positions.start : positions.stop]]
        return scored if len(scored) == len(positions) else scored + sampler.draws(positions[-1], draft)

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

    def rest(self) -> bool:
        """Between steps. Returns whether it should be called again at once, to use an idle host's time."""
        self.runner.rest()
        idle = not (self.scheduler.running or self.runner.contended())
        return idle and self.runner.prepare_blocks(self.scheduler.pool.touched)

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
