"""A small model that writes drafts. It draws with its target's noise and rules, so the two often agree.

Each sequence has a shadow here, under a scheduler of its own. A shadow's KV is only a cache: one that lacks
it catches up a chunk at each step, and the sequence goes on without drafts meanwhile.
"""

import logging
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from baton_engine.block_pool import BlockPool
from baton_engine.model_spec import ModelSpec
from baton_engine.sampling import Sampler
from baton_engine.scheduler import Limits, Scheduler
from baton_engine.scheduling.step_times import StepTimes
from baton_engine.sequence import Prompt, Sequence
from baton_engine.speculation import LONGEST_DRAFT, Lookup, Record
from baton_kernels.backend import Runner
from baton_kernels.step import Chunk, Draw

logger = logging.getLogger(__name__)

_MOST_CATCHING_UP = 16  # tokens, for each that the sequence may yet draw
_SMOOTHING = 0.1


class Order(NamedTuple):
    sequence: Sequence
    sampler: Sampler
    tokens: int


@dataclass(eq=False)
class _Shadow:
    sequence: Sequence
    draft: list[int] = field(default_factory=list)  # the latest, which follows the sequence's last token


@dataclass(eq=False)
class _Writing:
    shadow: _Shadow
    sampler: Sampler
    wanted: int


class DraftModel:
    def __init__(
        self, spec: ModelSpec, runner: Runner, limits: Limits, target: ModelSpec, longest: int | None
    ) -> None:
        cost = spec.outline.weight_bytes() / target.outline.weight_bytes()
        self.record = Record(prior_cost=cost, longest=min(longest or LONGEST_DRAFT, LONGEST_DRAFT), cost=cost)
        pool, times = BlockPool(spec.blocks), StepTimes(runner.balanced_rows)
        self.scheduler = Scheduler(pool, limits, times, spec.cache.tables)
        self.runner = runner
        self._spec = spec
        self._limits = limits
        self._vocabulary = target.config.vocabulary  # one tokenizer, but either table may be padded
        self._shadows: dict[Sequence, _Shadow] = {}
        self._ended: deque[Sequence] = deque()
        self._must_reset = False

    def forget(self, sequence: Sequence) -> None:
        """Another thread may call this while drafts are written."""
        self._ended.append(sequence)

    def reset_prefix_cache(self) -> None:
        """Empty the pool's cache before the next draft. Another thread may call this meanwhile."""
        self._must_reset = True

    def tidy(self) -> None:
        if self._must_reset:
            self._must_reset = False
            self.scheduler.pool.forget()
        while self._ended:
            if shadow := self._shadows.pop(self._ended.popleft(), None):
                self.scheduler.remove(shadow.sequence)

    def write(self, orders: list[Order], usual_seconds: float | None) -> list[list[int]]:
        """A draft for each order, which may be shorter. `usual_seconds` is the target's step without them."""
        self.tidy()
        try:
            writings = {shadow.sequence: _Writing(shadow, order.sampler.fork(), order.tokens)
                        for order in orders if (shadow := self._follow(order.sequence))}  # fmt: skip
            self._write(writings, usual_seconds)
            return [own.draft[:] if (own := self._shadows.get(order.sequence)) else [] for order in orders]
        except Exception:
            logger.warning("The draft model failed, so these requests go on without it", exc_info=True)
            for order in orders:
                self._give_up(order.sequence)
            return [[] for _ in orders]
        finally:
            self.runner.rest()

    def _give_up(self, sequence: Sequence) -> None:
        sequence.drafter = Lookup()
        if shadow := self._shadows.pop(sequence, None):
            self.scheduler.remove(shadow.sequence)

    def _follow(self, sequence: Sequence) -> _Shadow | None:
        """Gives its shadow the tokens that have been drawn since the last draft."""
        assert sequence.final is not None
        spec, shadow = self._spec, self._shadows.get(sequence)
        new = sequence.tokens(shadow.sequence.length if shadow else 0, sequence.length)
        final = min(sequence.final, spec.context_limit)
        if (
            not 0 < len(new) <= _MOST_CATCHING_UP * (final - sequence.length)
            or max(new) >= spec.config.vocabulary
        ):
            self._give_up(sequence)
            return None
        if shadow is None:
            prompt = Prompt(
                new, sequence.prompt.request, sequence.prompt.salt, "draft", spec.cache.block_size
            )
            shadow = self._shadows[sequence] = _Shadow(
                Sequence(prompt, spec.rope.regime(final), len(new), final)
            )
            self.scheduler.add(shadow.sequence)
            return shadow
        own, reach = shadow.sequence, shadow.sequence.length
        for token in new:
            own.append(token)
        own.cursor = own.length
        if own.computed == reach and own.tail is None:  # it has computed all of its draft but the last token
            pairs = zip(shadow.draft[:-1], new[:-1], strict=False)
            kept = next(
                (at for at, (a, b) in enumerate(pairs) if a != b), min(len(shadow.draft), len(new)) - 1
            )
            self.scheduler.advance(own, reach + max(0, kept))
        shadow.draft = []
        return shadow

    def _write(self, writings: dict[Sequence, _Writing], usual_seconds: float | None) -> None:
        scheduler = self.scheduler
        scheduler.admit()
        if not (plan := scheduler.plan()):
            return
        chunks, active = [], []
        for own, start, end, outputs, _ in plan:
            if writing := writings.get(own) if outputs else None:
                writing.wanted = min(
                    writing.wanted, 1 + self._limits.rows - (end - start)
                )  # its windows' reach
                active.append(writing)
            chunks.append(self._chunk(own, own.tokens(start, end), start, end, 1 if writing else 0))
        started, steps = time.perf_counter(), 0
        active = self._draw(chunks, active)
        scheduler.stepped([], 0, False)
        for own, _, end, _, _ in plan:
            scheduler.advance(own, end)
        if sum(len(chunk.tokens) for chunk in chunks) <= (LONGEST_DRAFT + 1) * len(writings):
            steps += 1
        else:  # catching up says nothing about the next draft's cost
            started = time.perf_counter()
        while active := [writing for writing in active if self._has_room(writing)]:
            active = self._draw([self._next_chunk(writing.shadow) for writing in active], active)
            steps += 1
        for work in plan:
            if work.sequence.tail:
                scheduler.trim(work.sequence)
        if steps and usual_seconds:
            cost = min((time.perf_counter() - started) / steps / usual_seconds, 2 * self.record.cost)
            self.record.cost += _SMOOTHING * (cost - self.record.cost)

    def _has_room(self, writing: _Writing) -> bool:
        own, drafted = writing.shadow.sequence, len(writing.shadow.draft)
        end, rows = own.length + drafted, drafted * self.scheduler.running if own.tail else 0
        return drafted < writing.wanted and rows <= self._limits.rows and self.scheduler.lend(own, end) == end

    def _next_chunk(self, shadow: _Shadow) -> Chunk:
        """A recurrent state stays where the sequence is, so there each step runs the whole draft so far."""
        own = shadow.sequence
        done = 0 if own.tail else len(shadow.draft) - 1
        return self._chunk(own, shadow.draft[done:], own.length + done, own.length + done, 1)

    def _chunk(self, own: Sequence, tokens: list[int], start: int, end: int, outputs: int) -> Chunk:
        chunk = Chunk(tokens, start, own.blocks, list(self._spec.rope.rotations).index(own.regime), outputs)
        if own.tail is None:
            return chunk
        windows, state, saves = own.tail.for_chunk(start, end, start + len(tokens))
        return chunk._replace(windows=windows, state=state, saves=saves)

    def _draw(self, chunks: list[Chunk], writings: list[_Writing]) -> list[_Writing]:
        """Adds a token to each draft, and returns those that can go on."""
        picks = self.runner.run(chunks, [self._next_draw(writing) for writing in writings]).picks
        going_on = []
        for writing, pick in zip(writings, picks, strict=True):
            if pick is not None and pick.token < self._vocabulary:
                writing.shadow.draft.append(pick.token)
                if not (writing.sampler.stops_after(pick.token) or writing.sampler.error):
                    going_on.append(writing)
        return going_on

    def _next_draw(self, writing: _Writing) -> Draw:
        (draw,) = writing.sampler.draws(writing.shadow.sequence.length + len(writing.shadow.draft))
        mask_bytes = -(-self._spec.config.vocabulary // 8) if draw.allowed else 0
        return draw._replace(logprobs=None, allowed=draw.allowed.ljust(mask_bytes, b"\0"))
