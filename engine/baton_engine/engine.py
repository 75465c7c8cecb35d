"""Steps a scheduler's sequences through a model."""

import logging
import os
import time
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

from baton_engine.block_pool import BlockPool
from baton_engine.draft_model import DraftModel, Order
from baton_engine.intake import Cache
from baton_engine.model_spec import ModelSpec
from baton_engine.part import Part, share_out
from baton_engine.sampling import Rules, Sampler
from baton_engine.scheduler import Limits, Scheduler, Work
from baton_engine.scheduling.step_times import StepTimes
from baton_engine.sequence import Prompt, Sequence
from baton_engine.speculation import Drafter, Forecast, Lookup
from baton_kernels.backend import Overlapping, Runner
from baton_kernels.step import Chunk, Draw, Pick, first_chunk
from baton_wire.messages import FailureCode, FinishReason, Heartbeat, Role
from baton_wire.metadata import PROTOCOL, Fingerprint, Regime

if TYPE_CHECKING:
    from baton_engine.disk.cache import DiskCache

logger = logging.getLogger(__name__)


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
        self.draft_model: DraftModel | None = None
        self.disk: DiskCache | None = None
        self.spec = spec
        self.runner = runner
        self.fingerprint = fingerprint
        self.fingerprint_digest = fingerprint.digest
        pool, times = BlockPool(spec.blocks, caching), StepTimes(runner.balanced_rows)
        self.scheduler = Scheduler(pool, limits, times, spec.cache.tables, isinstance(runner, Overlapping))
        self.cache = Cache(spec.cache, fingerprint, self.scheduler, runner)
        self.counters: Counter[str] = Counter(computed_tokens=0, cached_tokens=0)
        self._samplers: dict[Sequence, Sampler] = {}
        self._sequences: set[Sequence] = set()
        self._running_at_reset: dict[Sequence, int] = {}  # and how many of its blocks have been withdrawn
        self._speculation = speculation
        self._rotations = {regime: index for index, regime in enumerate(spec.rope.rotations)}

    def knows(self, tokens: Collection[int]) -> bool:
        return min(tokens, default=0) >= 0 and max(tokens, default=0) < self.spec.config.vocabulary

    def prompt(self, tokens: Iterable[int], request: str, salt: str, ordinal: int = 0) -> Prompt:
        """The worker is shared equally among the values of `request`."""
        return Prompt(tokens, request, salt, self.fingerprint_digest, self.spec.cache.block_size, ordinal)

    def add_prefix(self, prompt: Prompt, regime: Regime, background: bool = False) -> Sequence:
        """Compute KV only. The sequence stays, with its blocks, until it is removed."""
        sequence = Sequence(prompt, regime, background=background)
        self.scheduler.add(sequence)
        self._sequences.add(sequence)
        return sequence

    def add_choice(
        self, prompt: Prompt, rules: Rules, reported: range, choice: int = 0, output: Iterable[int] = ()
    ) -> Sequence:
        """Of the `reported` tokens, those that are given are scored, and the rest are drawn."""
        rope = self.spec.rope
        sequence = Sequence(
            prompt,
            rope.regime(reported.start),
            cursor=reported.start,
            final=reported.stop,
            output=list(output),
            boundary=rope.boundary,
            drafter=self._drafter(),
        )
        self.scheduler.add(sequence)
        self._sequences.add(sequence)
        self._samplers[sequence] = Sampler(rules, prompt, choice, sequence.output)
        return sequence

    def _drafter(self) -> Drafter | None:
        if self.draft_model:
            return Forecast(self.draft_model.record)
        return Lookup() if self._speculation else None

    def reset_prefix_cache(self) -> None:
        """Empty every cache of KV. Running sequences go on, but leave nothing in any of them."""
        self.scheduler.pool.forget()
        self._running_at_reset = {sequence: 0 for sequence in self._sequences if sequence.holds_blocks}
        if self.draft_model:
            self.draft_model.reset_prefix_cache()
        if self.disk:
            self.disk.reset()

    def _withdraw_new_blocks(self, sequence: Sequence) -> None:
        """Take back what a sequence that was running at a reset has added to the prefix cache since."""
        num_blocks = sequence.computed // sequence.block_size
        for index in range(self._running_at_reset[sequence], num_blocks):
            self.scheduler.pool.withdraw((sequence.blocks[index],), sequence.block_hash(index))
        self._running_at_reset[sequence] = num_blocks

    def remove(self, sequence: Sequence) -> None:
        self._sequences.discard(sequence)
        if sequence in self._running_at_reset:
            self._withdraw_new_blocks(sequence)
            del self._running_at_reset[sequence]
        if self.draft_model:
            self.draft_model.forget(sequence)
        if self.disk:
            self.disk.remove(sequence)
        self.scheduler.remove(sequence)
        self._samplers.pop(sequence, None)

    def admit(self) -> tuple[list[Sequence], list[Sequence]]:
        """Returns the sequences that got their blocks, and those that lost them."""
        for sequence in self._running_at_reset:
            self._withdraw_new_blocks(sequence)
        admitted, preempted = self.scheduler.admit()
        if self.disk:
            admitted = self.disk.admit(admitted, preempted)
        if admitted or preempted:
            self.counters["cached_tokens"] += sum(sequence.computed for sequence in admitted)
            self.counters["preemptions"] += len(preempted)
        return admitted, preempted

    def step(self, plan: list[Work], computing: AbstractContextManager[None] | None = None) -> Outcome:
        """Inside `computing`, another thread may add and remove sequences."""
        parts = self.parts(plan)
        contended, began = self.runner.contended(), time.perf_counter()
        usual_seconds = self.scheduler.times.seconds(len(plan))
        with computing or nullcontext():
            self._write_drafts(parts, usual_seconds)
            started = time.perf_counter()
            for part in parts:  # in here, because a grammar can take long
                part.prepare()
            self._run_or_blame([part for part in parts if part.error is None])
        self.scheduler.stepped([part.work for part in parts], time.perf_counter() - started, contended)

        outcome = self.conclude(parts)
        if usual_seconds and any(work.draft for work in plan) and all(work.outputs == 1 for work in plan):
            self.counters["speculative_microseconds"] += round(1e6 * (time.perf_counter() - began))
            replaced = usual_seconds / self.scheduler.drain_cost * len(outcome.outputs) / len(plan)
            self.counters["replaced_microseconds"] += round(1e6 * replaced)
        return outcome

    def parts(self, plan: list[Work]) -> list[Part]:
        return [Part.of(work, self._samplers.get(work.sequence)) for work in plan]

    def chunk(self, part: Part, outputs: int) -> Chunk:
        return part.chunk(self._rotations[part.work.sequence.regime], outputs)

    def conclude(self, parts: list[Part]) -> Outcome:
        outcome = Outcome([], [])
        self.counters["computed_tokens"] += sum(part.work.end - part.work.start for part in parts)
        for part in parts:
            if part.is_current:
                self._conclude(part, outcome)
        return outcome

    def _write_drafts(self, parts: list[Part], usual_seconds: float | None) -> None:
        asking = [
            (part, forecast, Order(part.work.sequence, part.sampler, len(part.work.draft)))
            for part in (parts if self.draft_model else ())
            if part.work.draft and part.sampler
            if isinstance(forecast := part.work.sequence.drafter, Forecast) and forecast.is_asking
        ]
        if asking and self.draft_model:
            self.runner.rest()
            drafts = self.draft_model.write([order for _, _, order in asking], usual_seconds)
            for (part, forecast, _), draft in zip(asking, drafts, strict=True):
                part.work, forecast.written = part.work._replace(draft=tuple(draft)), draft

    def _run_or_blame(self, parts: list[Part]) -> None:
        """A step that raises is halved until the cause is alone. Rows are independent, so no bit moves."""
        try:
            if parts:
                self._run(parts)
        except Exception as error:
            for part in parts:
                part.spoilt = self.spec.cache.state_blocks > 0
            if len(parts) > 1:
                self._run_or_blame(parts[: len(parts) // 2])
                self._run_or_blame(parts[len(parts) // 2 :])
                return
            parts[0].error = error
            # If the plainest step raises too, the device is to blame, and the worker must exit.
            unpublished = parts[0].blocks[parts[0].work.start // self.spec.cache.block_size]
            self.runner.run([first_chunk(self.spec.cache, [0], unpublished)], [Draw()])

    def _run(self, parts: list[Part]) -> None:
        chunks = [self.chunk(part, len(part.draws)) for part in parts]
        share_out(self.runner.run(chunks, [draw for part in parts for draw in part.draws]), parts)

    def _conclude(self, part: Part, outcome: Outcome) -> None:
        sequence = part.work.sequence
        if part.work.draft and (part.error or not part.finite):
            # A token that would never have been drawn may be to blame, and has spoilt the block.
            sequence.drafter = None
            self.scheduler.drop_kv(sequence)
            return
        if part.spoilt and not part.error:
            self.scheduler.drop_kv(sequence)
            return
        if (failure := _failure(part)) is None:
            try:
                self._accept(part, outcome.outputs)
                self.scheduler.trim(sequence)
                return
            except Exception as error:
                failure = _raised(sequence, error)
        self.remove(sequence)  # a chunk that failed has not been published, and never is
        outcome.failures.append(failure)

    def _accept(self, part: Part, outputs: list[Output]) -> None:
        sequence, _, end, wanted, draft = part.work
        self.scheduler.advance(sequence, end)
        for pick in part.picks[:wanted]:
            outputs.append(self._settle(sequence, pick))
        if not draft:
            return
        self.counters["drafted_tokens"] += len(draft)
        for token, pick in zip(draft, part.picks[wanted:], strict=True):
            if sequence.output[-1] != token:
                break
            self.counters.update(("accepted_draft_tokens", "computed_tokens"))
            if sequence.tail is None or sequence.tail.keeps_draft(sequence.length):
                self.scheduler.advance(sequence, sequence.length)  # or else the next step runs it again
            outputs.append(self._settle(sequence, pick))

    def _settle(self, sequence: Sequence, pick: Pick) -> Output:
        position = sequence.silent + 1
        sequence.cursor = position + 1
        finish: FinishReason | None = "length" if sequence.cursor == sequence.final else None
        if position == sequence.length:
            sequence.append(pick.token)
            if self._samplers[sequence].stops_after(pick.token):
                finish = "stop"
        if finish:
            self.remove(sequence)
        elif sequence.boundary and (regime := self.spec.rope.regime(sequence.cursor)) != sequence.regime:
            self._cross(sequence, regime)
        return Output(sequence, position, pick, finish)

    def _cross(self, sequence: Sequence, regime: Regime) -> None:
        # Rotating the keys would not do: every layer above the first was computed from the old attention.
        self.scheduler.drop_kv(sequence)
        sequence.enter(regime)
        self.counters["crossings"] += 1

    def rest(self) -> bool:
        """Between steps. Returns whether it should be called again at once, to use an idle host's time."""
        self.runner.rest()
        if self.draft_model:
            self.draft_model.tidy()
        if self.disk and self.disk.wait():
            return True
        idle = not (self.scheduler.running or self.runner.contended())
        return idle and self.runner.prepare_blocks(self.scheduler.pool.touched)

    def close(self) -> None:
        if self.disk:
            self.disk.flush()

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
            vocab_size=self.spec.config.vocabulary,
            steps=scheduler.steps,
            running=scheduler.running,
            waiting=scheduler.waiting,
            blocks_in_use=scheduler.pool.in_use,
            blocks_total=scheduler.pool.size,
            counters=dict(self.counters),
            device=self.runner.device,
            ranks=self.spec.ranks,
        )


def _failure(part: Part) -> Failure | None:
    sequence = part.work.sequence
    if part.error:
        return _raised(sequence, part.error)
    if not part.finite:
        return Failure(sequence, "not_finite", "The model produced NaN or infinity for this request.")
    if part.sampler and (error := part.sampler.error):
        # Only the first line: the rest quotes the text.
        return Failure(sequence, "invalid_request", f"The grammar broke down: {error.splitlines()[0]:.200}")
    return None


def _raised(sequence: Sequence, error: Exception) -> Failure:
    logger.error("%s: a step raised an exception", sequence.prompt.request, exc_info=error)
    reason = f"Computing this request raised {type(error).__name__}. The worker's log has the cause."
    return Failure(sequence, "step_failed", reason)
