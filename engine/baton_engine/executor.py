"""Hands scheduled steps to the back end, and keeps those that are in flight until their results are read."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from baton_engine.hooks import StepHooks
from baton_engine.loaded_model import LoadedModel
from baton_engine.scheduler.adapter_slots import AdapterSlots
from baton_engine.step import ScheduledStep
from baton_engine.vision.encoder_cache import EncoderCache
from baton_kernels.backend import Launch
from baton_kernels.step import StepResult


class ModelRaised(Exception):
    """The runner raised the exception that is this one's cause."""


@contextmanager
def _running_model(hooks: StepHooks) -> Iterator[None]:
    try:
        with hooks.computing():
            yield
    except Exception as error:
        raise ModelRaised from error


def _adapter_slots_of(launched: Iterable[tuple[ScheduledStep, Launch]]) -> set[int]:
    return {slot for step, _ in launched for slot in step.adapter_slots.tolist()}


class Executor:
    """A step is launched, then sampled, and then finished. Each of the three may raise `ModelRaised`."""

    def __init__(self, model: LoadedModel, images: EncoderCache | None, counters: Counter[str]) -> None:
        self.in_flight: deque[tuple[ScheduledStep, Launch]] = deque()  # oldest first
        self.adapter_slots = AdapterSlots(model.num_adapter_slots, partial(_adapter_slots_of, self.in_flight))
        self._runner = model.runner
        self._is_mtp_head = model.spec.is_mtp_head
        self._has_adapters = model.adapter_layout is not None
        self._splicing = model.spec.splicing if images else None
        self._images = images
        self._counters = counters

    def launch(self, step: ScheduledStep, hooks: StepHooks) -> None:
        inputs = step.prepare_inputs()
        if self._is_mtp_head:
            inputs = inputs._replace(hidden_states=step.hidden_states())
        if self._has_adapters:
            inputs = inputs._replace(adapters=step.adapter_slots)
        if self._splicing and self._images:
            inputs = step.with_images(inputs, self._splicing, self._images.embeddings)
        for sequence in step.sequences_at_events:
            if not sequence.has_run:
                sequence.has_run = True
                hooks.on_first_chunk(sequence)
        earlier = self.in_flight[-1][1] if self.in_flight else None
        self._counters["overlapped_steps"] += earlier is not None
        with _running_model(hooks):
            if inputs.adapters is not None:
                self.adapter_slots.load(inputs.adapters, self._runner)
            launch = self._runner.launch(inputs, earlier)
        self.in_flight.append((step, launch))

    def sample_newest(self, hooks: StepHooks) -> None:
        step, launch = self.in_flight[-1]
        is_current = step.is_current().tolist()
        with _running_model(hooks):  # a grammar's masks can take long
            launch.sample(step.sampling_rows(is_current), step.output_indices)

    def finish_oldest(self, hooks: StepHooks) -> tuple[ScheduledStep, StepResult]:
        """Wait for the result of the oldest step in flight."""
        step, launch = self.in_flight[0]
        with _running_model(hooks):
            result = launch.result()
        self.in_flight.popleft()
        return step, result

    def abandon_all(self) -> list[ScheduledStep]:
        """Forget the steps in flight, and return them."""
        steps = [step for step, _ in self.in_flight]
        self.in_flight.clear()
        return steps
