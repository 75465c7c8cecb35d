"""The calls that the engine makes to its worker during a step."""

from contextlib import AbstractContextManager, nullcontext

from baton_engine.sequence import Sequence


class StepHooks:
    """What a worker has to do in the middle of a step, because it cannot wait for the step's end."""

    def on_admitted(self, sequence: Sequence) -> None:
        """The sequence has its blocks, and what the caches had for it. Its KV may now be asked for."""

    def on_preempted(self, sequence: Sequence) -> None:
        """The sequence has lost its blocks to another."""

    def on_first_chunk(self, sequence: Sequence) -> None:
        """The step that is about to start is the first to compute this sequence."""

    def computing(self) -> AbstractContextManager[None]:
        """Wrap each slow part of a step. Inside, another thread may call any method but `Engine.step`."""
        return nullcontext()
