"""One step of the engine: the chunks that it computes, its inputs for the model, and its effect on the batch.

Most chunks are one token of a stream, and are handled as arrays. A chunk is at an event if it belongs to a
prompt, has a draft, or begins or fills a block. Only such a chunk costs calls to its sequence.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import compress
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from baton_engine.batch import Batch
from baton_engine.kv.groups import Span
from baton_engine.sequence import Sequence
from baton_engine.vision.splicing import Splicing
from baton_kernels.step import Ints, SampledToken, SamplingRow, StepInputs, StepResult
from baton_kernels.weights import Floats
from baton_wire.images import Image
from baton_wire.messages import FailureCode, FinishReason

logger = logging.getLogger(__name__)

_IGNORED_ROW = SamplingRow()


@dataclass(slots=True)
class OutputToken:
    sequence: Sequence
    index: int  # in the whole sequence, so that of a scored prompt token is below the prompt's length
    sampled: SampledToken
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class Failure:
    sequence: Sequence
    code: FailureCode
    reason: str  # for the client

    @classmethod
    def from_exception(cls, sequence: Sequence, error: BaseException | None) -> "Failure":
        logger.error("%s: a step raised an exception", sequence.prompt.request, exc_info=error)
        reason = f"Computing this request raised {type(error).__name__}. The worker's log has the cause."
        return cls(sequence, "step_failed", reason)


@dataclass
class StepOutput:
    """What a call of `Engine.step` brought. A sequence that has finished or failed has left the engine."""

    tokens: list[OutputToken] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    idle_seconds: float = 0.0  # how long the caller may wait before the next call, unless new work arrives


class Conclusion(NamedTuple):
    tokens: list[OutputToken]
    finished: list[Sequence]
    failed: list[tuple[Failure, bool]]  # and whether the chunk had a draft


class ScheduledStep:
    """A chunk for each of some sequences. The arrays have an element for each chunk."""

    def __init__(
        self, batch: Batch, slots: Ints, ends: Ints, drafts: Mapping[int, list[int]] | None = None
    ) -> None:
        """`drafts` has the guessed tokens that follow a chunk, by the chunk's number."""
        self.slots = slots
        self.sequences: list[Sequence] = batch.sequences[slots].tolist()
        self.starts = batch.num_scheduled_tokens[slots]
        self.ends = ends
        self.drafts = dict(drafts or {})
        first_outputs = np.maximum(self.starts, batch.next_output_index[slots] - 1)
        self.num_outputs = np.maximum(0, ends - first_outputs)  # the last so many tokens get logits
        self.lengths = ends - self.starts
        for chunk, draft in self.drafts.items():
            self.lengths[chunk] += len(draft)
            self.num_outputs[chunk] += len(draft)
        self._output_row_ends = self.num_outputs.cumsum()
        self.num_tokens = int(self.lengths.sum())
        self.num_output_rows = int(self._output_row_ends[-1])
        self.num_drafted_tokens = sum(map(len, self.drafts.values()))
        self.num_accepted_tokens = 0
        self._failures: dict[int, Failure] = {}
        self._chunks_at_events: list[int] = []
        self._batch = batch
        self._epochs = batch.epoch[slots]

    @property
    def is_decode_only(self) -> bool:
        """Whether every chunk is one token of a stream, or that and a draft."""
        return self.num_tokens == self.num_output_rows == len(self.slots) + self.num_drafted_tokens

    @property
    def sequences_at_events(self) -> list[Sequence]:
        return [self.sequences[chunk] for chunk in self._chunks_at_events]

    def current_chunk_ends(self) -> dict[Sequence, int]:
        return dict(compress(zip(self.sequences, self.ends.tolist(), strict=True), self.is_current()))

    def is_current(self) -> NDArray[np.bool_]:
        """For each chunk, whether its sequence still holds the blocks that the step writes to."""
        is_current: NDArray[np.bool_] = self._batch.epoch[self.slots] == self._epochs
        return is_current

    def with_drafts(self, drafts: Mapping[Sequence, list[int]]) -> "ScheduledStep | None":
        """Return this step with drafts, and without the sequences that have left meanwhile."""
        is_current = self.is_current()
        sequences = enumerate(self._batch.sequences[self.slots[is_current]])
        by_chunk = {chunk: draft for chunk, sequence in sequences if (draft := drafts.get(sequence))}
        if not is_current.any():
            return None
        return ScheduledStep(self._batch, self.slots[is_current], self.ends[is_current], by_chunk)

    def prepare_inputs(self) -> StepInputs:
        """Gather the model's inputs, and mark the chunks as in flight."""
        batch, slots = self._batch, self.slots
        is_known = self.starts < batch.num_tokens[slots]
        tokens = np.where(is_known, batch.last_token[slots], ~batch.last_output_row[slots]).repeat(
            self.lengths
        )
        (at_events,) = (self.starts + self.lengths >= batch.next_event[slots]).nonzero()
        self._chunks_at_events = sorted({*at_events.tolist(), *self.drafts})
        first_rows = self.lengths.cumsum() - self.lengths
        for chunk in self._chunks_at_events:
            sequence, draft = self.sequences[chunk], self.drafts.get(chunk, [])
            span = Span(self.starts.item(chunk), self.ends.item(chunk), len(draft))
            sequence.prepare_chunk(span)
            if known := sequence.tokens.between(span.start, span.end) + draft:
                tokens[first_rows[chunk] : first_rows[chunk] + len(known)] = known
        batch.num_scheduled_tokens[slots] = self.ends
        batch.last_output_row[slots] = self._output_row_ends - 1
        blocks = [sequence.chunk_blocks for sequence in self.sequences]
        return StepInputs(tokens, self.lengths, self.starts, batch.rotation[slots], self.num_outputs, blocks)

    @cached_property
    def adapter_slots(self) -> Ints:
        """For each chunk, the slot of its LoRA adapter when the step was launched."""
        return self._batch.adapter_slot[self.slots]

    def with_images(
        self, inputs: StepInputs, splicing: Splicing, embeddings: Callable[[Sequence, Image], Floats]
    ) -> StepInputs:
        """Add the rows of the images in the step's chunks, and the rope positions that follow from images."""
        shifts, images, positions = self._batch.rope_shift[self.slots], {}, {}
        for chunk in (self.starts < self._batch.images_end[self.slots]).nonzero()[0].tolist():
            sequence, start = self.sequences[chunk], self.starts.item(chunk)
            end, first_row = start + self.lengths.item(chunk), self.lengths[:chunk].sum()
            own = splicing.chunk(sequence.prompt, start, end, partial(embeddings, sequence))
            shifts[chunk] = own.rope_shift
            if own.rows:
                images[chunk] = own.rows
            if own.rope_positions is not None:
                positions[chunk] = own.rope_positions
            for at, rows in own.rows:
                inputs.tokens[first_row + at : first_row + at + len(rows)] = splicing.stand_in_token
        return inputs._replace(rope_shifts=shifts, images=images, rope_positions=positions)

    def hidden_states(self) -> list[Floats]:
        """For an MTP head, gather the hidden state from which each of the step's tokens was sampled."""
        chunks = zip(self.sequences, self.starts.tolist(), self.ends.tolist(), strict=True)
        return [row for sequence, start, end in chunks for row in sequence.hidden_states_between(start, end)]

    @cached_property
    def output_indices(self) -> Ints:
        """For each output row, the index in its sequence of the token that it samples or scores."""
        offsets: Ints = self.starts + self.lengths + 1 - self._output_row_ends
        return offsets.repeat(self.num_outputs) + np.arange(self.num_output_rows)

    def sampling_rows(self, is_current: list[bool]) -> list[SamplingRow]:
        """Say how each output row is sampled. It touches no array of the batch, so it needs no lock."""
        rows: list[SamplingRow] = []
        at_events = set(self._chunks_at_events)
        for chunk, (sequence, num_outputs) in enumerate(
            zip(self.sequences, self.num_outputs.tolist(), strict=True)
        ):
            if chunk not in at_events and sequence.sampler and (row := sequence.sampler.constant_row):
                rows.append(row)
            elif num_outputs:
                own = self._sampling_rows_of(chunk) if is_current[chunk] else []
                rows += own + [_IGNORED_ROW] * (num_outputs - len(own))
        return rows

    def _sampling_rows_of(self, chunk: int) -> list[SamplingRow]:
        """The chunk's draft is cut where a stop token or the grammar rules it out."""
        sequence, end, draft = self.sequences[chunk], self.ends.item(chunk), self.drafts.get(chunk, [])
        assert sequence.sampler
        first_index = end + len(draft) + 1 - self.num_outputs.item(chunk)
        try:
            rows = [
                sequence.sampler.row_to_score(token)
                for token in sequence.tokens.between(first_index, end + 1)
            ]
            if end >= len(sequence.tokens):
                sampled = sequence.sampler.rows_to_sample(end, draft)
                del draft[len(sampled) - 1 :]
                rows += sampled
            if error := sequence.sampler.grammar_error:  # only its first line, since the rest quotes the text
                reason = f"The grammar broke down: {error.splitlines()[0]:.200}"
                self._failures[chunk] = Failure(sequence, "invalid_request", reason)
            return rows
        except Exception as error:
            self._failures[chunk] = Failure.from_exception(sequence, error)
            return []

    def apply(self, result: StepResult) -> Conclusion:
        """Advance the sequences by the step's result. Those that have left meanwhile are ignored."""
        self._note_values_not_finite(result)
        is_sound = self.is_current()
        failed = [
            (failure, chunk in self.drafts) for chunk, failure in self._failures.items() if is_sound[chunk]
        ]
        if failed:
            is_sound[list(self._failures)] = False
        is_kept = self._kept_rows(result, is_sound)
        slots, indices = self.slots.repeat(self.num_outputs)[is_kept], self.output_indices[is_kept]
        sampled = cast("list[SampledToken]", list(compress(result.sampled, is_kept.tolist())))

        # An output at index i means that i tokens are computed. For a repeated slot, the last value stays.
        batch = self._batch
        is_new = indices >= batch.num_tokens[slots]
        batch.num_computed_tokens[self.slots[is_sound]] = self.ends[is_sound]
        batch.num_computed_tokens[slots] = indices
        batch.next_output_index[slots] = indices + 1
        batch.num_tokens[slots[is_new]] = indices[is_new] + 1
        batch.last_token[slots] = [each.token for each in sampled]
        np.maximum(batch.num_scheduled_tokens, batch.num_computed_tokens, out=batch.num_scheduled_tokens)

        tokens = list(map(OutputToken, batch.sequences[slots].tolist(), indices.tolist(), sampled))
        for token, is_sampled in zip(tokens, is_new.tolist(), strict=True):
            if is_sampled and token.sequence.append(token.sampled.token):
                token.finish_reason = "stop"
            elif token.index + 1 == token.sequence.max_length:
                token.finish_reason = "length"
        if result.hidden_states is not None:
            for token, row in zip(tokens, result.hidden_states[is_kept], strict=True):
                token.sequence.hidden_states.append(row.copy())  # a view would keep the whole step's alive
        for chunk in self._chunks_at_events:
            if is_sound[chunk]:
                self.sequences[chunk].commit()
        return Conclusion(tokens, [token.sequence for token in tokens if token.finish_reason], failed)

    def _note_values_not_finite(self, result: StepResult) -> None:
        if any(result.broken) or not all(result.sampled):
            rows = [row for row, sampled in enumerate(result.sampled) if sampled is None]
            chunks = [*np.flatnonzero(result.broken), *np.searchsorted(self._output_row_ends, rows, "right")]
            reason = "The model produced NaN or infinity for this request."
            for chunk in map(int, chunks):
                self._failures.setdefault(chunk, Failure(self.sequences[chunk], "not_finite", reason))

    def _kept_rows(self, result: StepResult, is_sound: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """A draft token is accepted while it equals the token that was sampled in its place."""
        is_kept = is_sound.repeat(self.num_outputs)
        for chunk, draft in self.drafts.items():
            end = self._output_row_ends.item(chunk)
            row = end - self.num_outputs.item(chunk)
            for token in draft if is_sound[chunk] else ():
                if cast(SampledToken, result.sampled[row]).token != token:
                    break
                row += 1
                self.num_accepted_tokens += 1
            is_kept[row + 1 : end] = False
        return is_kept
