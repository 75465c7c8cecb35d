"""The engine: continuous batching of sequences through one model. Prefill and decode workers both run it.

`Engine.step` is the whole loop. On a GPU a step is planned and queued while the one before is in flight, as
if every stream went on, and the card hands the sampled tokens from one to the next. On a CPU a step ends in
the call that launched it.

The engine decides little itself. `Scheduler` plans a step, `Drafter` adds drafts to it, `Executor` runs it,
and `ScheduledStep.apply` advances its sequences.
"""

import logging
import math
import time
from collections import Counter, abc
from collections.abc import Callable, Collection, Iterable
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from baton_engine.adapters.adapter import MERGE_ADVICE
from baton_engine.batch import Batch, Status
from baton_engine.executor import Executor, ModelRaised
from baton_engine.hooks import StepHooks
from baton_engine.kv.block_pool import BlockPool
from baton_engine.kv.block_tables import BlockTables
from baton_engine.kv.transfer import KVCache
from baton_engine.loaded_model import LoadedModel
from baton_engine.sampling import Sampler, SamplingRules
from baton_engine.scheduler.cost_model import CostModel
from baton_engine.scheduler.scheduler import Scheduler
from baton_engine.sequence import Sequence
from baton_engine.speculation.drafter import Drafter
from baton_engine.speculation.proposer import Proposer
from baton_engine.step import Failure, ScheduledStep, StepOutput
from baton_engine.tokens import Prompt, TokenHistory
from baton_engine.vision.encoder_cache import EncoderCache
from baton_kernels.step import SamplingRow, dummy_chunk
from baton_wire.images import ImageError, PromptImage
from baton_wire.metadata import Regime

if TYPE_CHECKING:
    from baton_engine.kv.disk.cache import DiskCache

logger = logging.getLogger(__name__)


class EngineStats(NamedTuple):
    num_steps: int
    num_running: int
    num_waiting: int
    num_blocks_in_use: int


_NO_HOOKS = StepHooks()


class Engine:
    def __init__(
        self,
        model: LoadedModel,
        *,
        prefix_caching: bool = True,
        overlap: bool = True,
        proposer: Proposer | None = None,
        open_disk: "Callable[[KVCache, Counter[str]], DiskCache] | None" = None,
    ) -> None:
        self.spec, self.runner, self.limits = model.spec, model.runner, model.limits
        self.fingerprint, self.fingerprint_digest = model.fingerprint, model.fingerprint.digest
        self.adapter_layout = model.adapter_layout
        self.prefix_caching = prefix_caching
        self.counters: Counter[str] = Counter(computed_tokens=0, cached_tokens=0)
        self._overlaps = overlap and model.runner.is_asynchronous
        self._proposer = proposer
        self._batch = Batch()
        self._pool = BlockPool(self.spec.blocks, prefix_caching)
        self._cost_model = CostModel(model.runner.balanced_rows)
        self._splicing = self.spec.splicing if model.tower else None
        self._images: EncoderCache | None = None
        if model.tower:
            is_thread_safe = model.runner.device != "interpreter"  # Triton's interpreter is not
            self._images = EncoderCache(model.tower, self.counters, prefix_caching, is_thread_safe)
        self._executor = Executor(model, self._images, self.counters)
        self._refused: list[Failure] = []  # which the next step reports
        self._scheduler = Scheduler(
            self._batch,
            self._pool,
            self._executor.adapter_slots,
            model.limits,
            self._cost_model,
            self.spec.cache.block_size,
            sees_whole_images=bool(self._splicing and self._splicing.sees_whole_images),
        )
        self._drafter = proposer and Drafter(
            proposer, model, self._scheduler, self._cost_model, self.counters, self._overlaps
        )
        self.kv_cache = KVCache(self.spec.cache, model.fingerprint, self._pool, model.runner)
        self._disk = open_disk(self.kv_cache, self.counters) if open_disk else None

    def step(self, hooks: StepHooks = _NO_HOOKS) -> StepOutput:
        """Admit sequences, plan a step, launch it, and conclude the oldest step in flight.

        On a CPU that is the step just launched. On a GPU it is the one before, and the new one stays queued.
        The output may name sequences that another thread has removed in the meantime.
        """
        output = StepOutput()
        while self._refused:
            self._fail(self._refused.pop(), output)
        has_admitted = self._admit(hooks)
        waits_at = self._encode_images(self._images, output, hooks) if self._images else {}
        step, has_earlier = self._scheduler.schedule(waits_at), bool(self._executor.in_flight)
        if not (step or has_earlier):
            output.idle_seconds = 0 if self._use_idle_time() or has_admitted or output.failures else math.inf
            return output
        if step and (pause := self._scheduler.seconds_to_pause(step)) > 0 and self.runner.is_contended():
            self.runner.on_idle()
            output.idle_seconds = pause
            return output

        planned_at = time.perf_counter()
        if step and self._drafter:
            step = self._drafter.add_drafts(step, has_earlier, hooks)
        launched_at, is_contended = time.perf_counter(), self.runner.is_contended()
        try:
            if step:
                self._scheduler.mark_launched(step)
                self._executor.launch(step, hooks)
            if has_earlier:  # penalties and grammars need its tokens before the new step can be sampled
                self._conclude_oldest(output, hooks)
            if step:
                self._executor.sample_newest(hooks)
            if step and not self._may_stay_in_flight(step):
                self._conclude_oldest(output, hooks)
                self._record_time(step, planned_at, launched_at, is_contended)
        except ModelRaised as raised:
            self._recover(raised.__cause__, step, output)
        return output

    # Sequences

    def in_vocabulary(self, tokens: Collection[int]) -> bool:
        return min(tokens, default=0) >= 0 and max(tokens, default=0) < self.spec.config.vocabulary

    def check_images(self, tokens: abc.Sequence[int], images: abc.Sequence[PromptImage]) -> None:
        """Raise an `ImageError` unless the model can take these images, in the place of these tokens."""
        if self._splicing:
            self._splicing.check(tokens, images)
            self._splicing.check_steps(images, len(tokens), len(tokens), self.limits)
        elif images:
            raise ImageError(f"This model takes no images. {self.spec.vision.refusal}")

    def add_choice(
        self,
        prompt: Prompt,
        rules: SamplingRules,
        reported: range,
        choice: int = 0,
        output: Iterable[int] = (),
    ) -> Sequence:
        """Add one choice. `output` is what it has already generated on another worker.

        Steps return the tokens at the `reported` positions: those that are already known get their
        log-probabilities, and the rest are sampled.
        """
        tokens = self.token_history(prompt, self.spec.rope.regime(reported.start), output)
        return self._add(tokens, reported, Sampler(rules, prompt, choice, tokens.output))

    def add_prefill(self, prompt: Prompt, regime: Regime, is_background: bool = False) -> Sequence:
        """Compute only the prompt's KV. The sequence stays, with its blocks, until it is removed."""
        return self._add(self.token_history(prompt, regime), None, None, is_background)

    def continue_prefill(
        self, sequence: Sequence, index: int, tokens: list[int], sampler: Sampler, max_new_tokens: int
    ) -> None:
        """For a draft model: replace a prefill's tokens from `index` on, and sample a few after them."""
        pairs = zip(sequence.tokens.between(index, len(sequence.tokens)), tokens, strict=False)
        num_accepted = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        # A head computed even the accepted tokens from its own hidden states, and now gets the target's.
        unchanged = index if self.spec.is_mtp_head else index + num_accepted
        self._scheduler.roll_back(
            sequence, min(sequence.num_computed_tokens, unchanged, index + len(tokens) - 1)
        )
        sequence.replace_output(index, tokens, sampler, max_new_tokens)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence. It may have just ended by itself, in a step that has not returned yet."""
        if sequence.status == Status.ENDED:
            return
        if self._proposer:
            self._proposer.remove(sequence)
        if self._disk:
            self._disk.remove(sequence)
        self._scheduler.remove(sequence)

    def token_history(self, prompt: Prompt, regime: Regime, output: Iterable[int] = ()) -> TokenHistory:
        return TokenHistory(prompt, output, regime, self.fingerprint_digest, self.spec.cache.block_size)

    def num_cached_tokens(self, prompt: Prompt, regime: Regime) -> int:
        """Count the tokens that `add_prefill` would find in the prefix cache."""
        return self._new_tables(self.token_history(prompt, regime)).find_cached(len(prompt.tokens)).num_tokens

    def transfer_end(self, sequence: Sequence) -> int:
        """Return up to where another worker should compute a sequence's KV: whole blocks without logits."""
        size, start = sequence.block_size, sequence.num_computed_tokens
        end = sequence.num_cacheable_tokens // size * size
        return self._splicing.transfer_end(sequence.prompt, start, end, size) if self._splicing else end

    def lacks_embeddings(self, sequence: Sequence, end: int) -> bool:
        """Whether this engine would have to run its tower in order to compute the sequence up to `end`."""
        return self._images is not None and self._images.lacks_any(sequence, end)

    def yield_to_prefill_of(self, sequence: Sequence) -> None:
        """Slow the streams for a while, since the KV that this sequence awaits is computed on our cores."""
        self._scheduler.yield_to_prefill_of(sequence)

    def reset_prefix_cache(self) -> None:
        """Empty every cache of KV. Running sequences go on, but leave nothing in any of them."""
        self._pool.reset_prefix_cache()
        for sequence in self._scheduler.running:
            sequence.blocks.stop_publishing()
        if self._proposer:
            self._proposer.reset_prefix_cache()
        if self._images:
            self._images.reset()
        if self._disk:
            self._disk.reset()

    def stats(self) -> EngineStats:
        scheduler = self._scheduler
        return EngineStats(
            scheduler.num_steps, len(scheduler.running), scheduler.num_waiting, self._pool.num_in_use
        )

    def close(self) -> None:
        if self._images:
            self._images.close()
        if self._disk:
            self._disk.flush()

    def _new_tables(self, tokens: TokenHistory) -> BlockTables:
        return BlockTables(self._pool, self.spec.cache, self.limits.max_tokens, tokens)

    def _add(
        self,
        tokens: TokenHistory,
        reported: range | None,
        sampler: Sampler | None,
        is_background: bool = False,
    ) -> Sequence:
        if tokens.prompt.adapter and not self.adapter_layout:
            raise ValueError("This engine has no room for an adapter. Start it with --enable-lora.")
        tables = self._new_tables(tokens)
        sequence = Sequence(self._batch, tokens, tables, self.spec.rope, reported, sampler, is_background)
        self._scheduler.add(sequence)
        if tokens.prompt.images:
            try:
                self._place_images(sequence)
            except ImageError as error:
                self._refused.append(Failure(sequence, "invalid_request", str(error)))
        return sequence

    def _place_images(self, sequence: Sequence) -> None:
        prompt = sequence.prompt
        self.check_images(prompt.tokens, prompt.images)
        assert self._splicing
        if prompt.adapter and prompt.adapter.adapts_tower:
            raise ImageError(f"This adapter adapts the vision tower, and Baton cannot. {MERGE_ADVICE}")
        first_output, end = sequence.num_cacheable_tokens, sequence.num_target_tokens
        self._splicing.check_steps(prompt.images, first_output, end, self.limits)
        sequence.rope_shift = self._splicing.rope_shift(prompt, sequence.images_end)

    # The stages of a step

    def _admit(self, hooks: StepHooks) -> bool:
        admitted, preempted = self._scheduler.admit()
        if self._disk:
            admitted = self._disk.admit(admitted, preempted)
        for sequence in preempted:
            self.counters["preemptions"] += 1
            hooks.on_preempted(sequence)
        for sequence in admitted:
            self.counters["cached_tokens"] += sequence.num_computed_tokens
            hooks.on_admitted(sequence)
        return bool(admitted)

    def _encode_images(self, images: EncoderCache, output: StepOutput, hooks: StepHooks) -> dict[int, int]:
        """Keep the tower busy. Return the position at which each slot that waits for it must stop."""
        waits_at, failures = images.update(self._batch, hooks)
        for failure in failures:
            self._fail(failure, output)
        return waits_at

    def _may_stay_in_flight(self, step: ScheduledStep) -> bool:
        return self._overlaps and not step.drafts and not self._scheduler.isolation.is_active

    def _use_idle_time(self) -> bool:
        """Do a little of what can wait for an idle worker. Return whether there is more."""
        self.runner.on_idle()
        if self._proposer:
            self._proposer.on_idle()
        if (self._disk and self._disk.wait()) or (self._images and self._images.wait()):
            return True
        is_host_idle = not (self._scheduler.running or self.runner.is_contended())
        return is_host_idle and self.runner.prepare_blocks(self._pool.num_touched)

    def _conclude_oldest(self, output: StepOutput, hooks: StepHooks) -> None:
        step, result = self._executor.finish_oldest(hooks)
        self._scheduler.mark_concluded()
        tokens, finished, failed = step.apply(result)
        output.tokens += tokens
        self.counters["computed_tokens"] += (
            step.num_tokens - step.num_drafted_tokens + step.num_accepted_tokens
        )
        if step.drafts:
            self.counters["drafted_tokens"] += step.num_drafted_tokens
            self.counters["accepted_draft_tokens"] += step.num_accepted_tokens
        for sequence in finished:
            self.remove(sequence)
        for failure, had_draft in failed:
            if had_draft:  # a token that would never have been sampled may be to blame, and has spoilt the KV
                failure.sequence.takes_drafts = False
                self._scheduler.preempt(failure.sequence)
            else:
                self._fail(failure, output)
        for sequence in step.sequences_at_events if self.spec.rope.boundary else ():
            if sequence.holds_blocks and sequence.has_left_regime:
                self._change_regime(sequence)

    def _change_regime(self, sequence: Sequence) -> None:
        # Deeper layers attended under the old frequencies, so rotating the keys would not be enough.
        self._scheduler.preempt(sequence)
        sequence.enter_next_regime()
        self.counters["crossings"] += 1

    def _record_time(
        self, step: ScheduledStep, planned_at: float, launched_at: float, is_contended: bool
    ) -> None:
        """Learn from a step that ran by itself. The host's clock says nothing about an overlapped one."""
        if not step.is_decode_only:
            return
        now = time.perf_counter()
        if self._drafter and step.drafts:
            self._drafter.count_time(step, now - planned_at)
        self._cost_model.record(step.num_tokens, now - launched_at, is_contended)

    def _recover(self, error: BaseException | None, latest: ScheduledStep | None, output: StepOutput) -> None:
        """Take back the steps that had not been concluded when the model raised, and look for the cause."""
        steps = self._executor.abandon_all() + ([latest] if latest else [])
        chunk_ends = {sequence: end for step in steps for sequence, end in step.current_chunk_ends().items()}
        first, *others = {sequence for step in steps for sequence in step.sequences}
        if not others and first in chunk_ends and self._scheduler.isolation.is_suspect(first):
            # It raised alone. If a dummy step raises too, the device is to blame, which ends the worker.
            scratch_block = first.chunk_blocks.full[first.num_computed_tokens // first.block_size]
            self.runner.run([dummy_chunk(self.spec.cache, [0], scratch_block)], [SamplingRow()])
            self._fail(Failure.from_exception(first, error), output)
            return
        logger.warning("A step raised %.200r, and is computed again in parts", error)
        self._scheduler.isolation.suspect(chunk_ends)
        for sequence in chunk_ends:
            self._scheduler.roll_back(sequence, sequence.num_computed_tokens)

    def _fail(self, failure: Failure, output: StepOutput) -> None:
        self.remove(failure.sequence)  # the chunk that failed has not been published, and never is
        output.failures.append(failure)
