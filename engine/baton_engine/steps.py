"""Takes a worker's steps. On a GPU, the host's work for one step is done while its neighbours compute.

While step n is in flight, step n + 1 is planned and queued behind it, as if every stream went on. The device
hands n's tokens to n + 1. When they reach the host, n is concluded and reported, and n + 1's
draws are made up from the true history. The row of a sequence that has ended meanwhile is ignored.

A draft follows the last token, so a step with drafts runs by itself. The scheduler lets the pipeline drain
for one only when the guesses are worth the time that the device then idles.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, cast

from baton_engine.engine import Engine, Outcome
from baton_engine.part import Part, share_out
from baton_engine.scheduler import Work
from baton_engine.sequence import State
from baton_kernels.backend import Launch, Overlapping
from baton_kernels.step import Draw, StepResult

logger = logging.getLogger(__name__)


class _Flight(NamedTuple):
    parts: list[Part]
    launch: Launch


class Steps:
    def __init__(
        self,
        engine: Engine,
        report: Callable[[Outcome], None],
        computing: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._engine = engine
        self._report = report
        self._computing = computing
        self._flight: _Flight | None = None
        self._suspects: list[Work] = []  # of steps that raised, until they have been computed again
        self._runner = cast("Overlapping", engine.runner) if engine.scheduler.overlaps else None

    def take(self, plan: list[Work]) -> bool:
        """Returns whether there was anything to do. After a step in flight, the plan may be left undone."""
        if self._suspects:
            self._suspects = [
                work
                for work in self._suspects
                if work.sequence.state is not State.ENDED and work.sequence.computed < work.end
            ]
        if self._runner and plan and not self._suspects and not any(work.draft for work in plan):
            self._overlap(self._runner, self._engine.parts(plan))
        elif self._runner and self._flight:
            self._overlap(self._runner, [])
        elif plan:
            self._report(self._engine.step(plan, self._computing()))
        else:
            return False
        return True

    def _overlap(self, runner: Overlapping, parts: list[Part]) -> None:
        earlier, self._flight = self._flight, None
        try:
            with self._computing():
                launch, result = self._hand_over(runner, earlier, parts)
        except Exception as error:
            self._give_up([*earlier.parts, *parts] if earlier else parts, error)
            return
        if earlier and result:
            self._conclude(earlier.parts, result)
        if launch is None:
            return
        try:
            with self._computing():
                _draw(launch, parts)
        except Exception as error:
            self._give_up(parts, error)
            return
        self._flight = _Flight(parts, launch)
        for part in parts:
            if part.is_current:
                part.work.sequence.take_off(part.work.end, part.work.outputs > 0)

    def _hand_over(
        self, runner: Overlapping, earlier: _Flight | None, parts: list[Part]
    ) -> tuple[Launch | None, StepResult | None]:
        """Queue the next step, and only then wait for the earlier one."""
        chunks = [self._engine.chunk(part, part.work.outputs) for part in parts]
        launch = runner.lay_out(chunks) if parts else None
        if launch:
            rows, sources = _unknown_tokens(earlier.parts if earlier else [], parts)
            launch.start(earlier.launch if earlier else None, rows, sources)
        return launch, earlier.launch.result() if earlier else None

    def _conclude(self, parts: list[Part], result: StepResult) -> None:
        for part in parts:
            if part.is_current:
                part.work.sequence.land()
        share_out(result, parts)
        self._engine.scheduler.stepped([], 0, False)  # the host's clock says nothing about its time
        self._report(self._engine.conclude(parts))

    def _give_up(self, parts: list[Part], error: Exception) -> None:
        """What was not concluded is computed again without overlap, which finds who is to blame."""
        logger.warning("A step raised %.200r, and is taken again", error)
        self._suspects = [part.work for part in parts if part.is_current]
        for work in self._suspects:
            work.sequence.land()
            if self._engine.spec.cache.state_blocks:  # either step may have moved the state on, in place
                self._engine.scheduler.drop_kv(work.sequence)


def _draw(launch: Launch, parts: list[Part]) -> None:
    draws: list[Draw] = []
    for part in parts:
        if is_current := part.is_current:
            part.prepare()
        if part.error or not is_current:  # its rows are in the step, and their picks are ignored
            part.draws = [Draw()] * part.work.outputs
        draws += part.draws
    launch.draw(draws)


def _unknown_tokens(earlier: list[Part], parts: list[Part]) -> tuple[list[int], list[int]]:
    """The rows whose tokens the earlier step draws, and which of its picks those are."""
    last_pick, pick = {}, -1
    for part in earlier:
        last_pick[part.work.sequence] = (pick := pick + part.work.outputs)
    row, rows, sources = 0, [], []
    for part in parts:
        sequence, start, end, _, _ = part.work
        if end > sequence.length:
            rows.append(row)
            sources.append(last_pick[sequence])
        row += end - start
    return rows, sources
