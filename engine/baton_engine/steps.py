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
        self._has_raised = False
        self._runner = cast("Overlapping", engine.runner) if engine.scheduler.overlaps else None

    def take(self, plan: list[Work]) -> bool:
        """Returns whether there was anything to do. After a step in flight, the plan may be left undone."""
        if self._runner and plan and not self._has_raised and not any(work.draft for work in plan):
            self._overlap(self._runner, self._engine.parts(plan))
        elif self._runner and self._flight:
            self._overlap(self._runner, [])
        elif plan:
            self._has_raised = False
            self._report(self._engine.step(plan, self._computing()))
        else:
            return False
        return True

    def _overlap(self, runner: Overlapping, parts: list[Part]) -> None:
        earlier, self._flight = self._flight, None
        with self._computing():
            launch, result = self._hand_over(runner, earlier, parts)
        if earlier:
            for part in earlier.parts:
                if part.is_current:
                    part.work.sequence.land()
        if earlier and result:
            share_out(result, earlier.parts)
            self._engine.scheduler.stepped([], 0, False)  # the host's clock says nothing about its time
            self._report(self._engine.conclude(earlier.parts))
        if launch:
            with self._computing():
                self._draw(launch, parts)
        if launch and not self._has_raised:
            self._flight = _Flight(parts, launch)
            for part in parts:
                if part.is_current:
                    part.work.sequence.take_off(part.work.end, part.work.outputs > 0)

    def _hand_over(
        self, runner: Overlapping, earlier: _Flight | None, parts: list[Part]
    ) -> tuple[Launch | None, StepResult | None]:
        """Queue the next step, and only then wait for the earlier one."""
        try:
            chunks = [self._engine.chunk(part, part.work.outputs) for part in parts]
            launch = runner.lay_out(chunks) if parts else None
            if launch:
                rows, sources = _unknown_tokens(earlier.parts if earlier else [], parts)
                launch.start(earlier.launch if earlier else None, rows, sources)
            result = earlier.launch.result() if earlier else None
        except Exception as error:
            self._give_up(error)
            return None, None
        return launch, result

    def _draw(self, launch: Launch, parts: list[Part]) -> None:
        try:
            for part in parts:
                if part.is_current:
                    part.prepare()
                else:
                    part.draws = [Draw()] * part.work.outputs
            launch.draw([draw for part in parts for draw in part.draws])
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        """What was not concluded is computed again, in a step by itself, which finds who is to blame."""
        logger.warning("A step raised %.200r, and is taken again", error)
        self._has_raised = True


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
