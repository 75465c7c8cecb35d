"""One choice of one prompt: its tokens, its blocks, its sampler and its slot in the batch."""

from collections import deque

from baton_engine.batch import ENDED_SLOT, Batch, Column, Status
from baton_engine.kv.block_tables import BlockTables, CacheHit
from baton_engine.kv.groups import Span
from baton_engine.models.rope import RopeRegimes
from baton_engine.sampling import Sampler
from baton_engine.tokens import TokenHistory
from baton_kernels.step import ChunkBlocks
from baton_kernels.weights import Floats

# A sequence is admitted only if all can then grow by this many blocks, or it would soon be preempted again.
HEADROOM_BLOCKS = 4
_MAX_HIDDEN_STATES = 32  # more than a step's tokens, so that an MTP head may sit out a few steps


class Sequence:
    status = Column()  # `Batch` describes these
    num_tokens = Column()
    num_computed_tokens = Column()
    num_scheduled_tokens = Column()
    max_computed_tokens = Column()
    next_output_index = Column()
    rotation = Column()
    adapter_slot = Column()
    images_end = Column()
    rope_shift = Column()
    next_event = Column()
    capacity = Column()
    headroom = Column()
    epoch = Column()
    last_step = Column()

    def __init__(
        self,
        batch: Batch,
        tokens: TokenHistory,
        blocks: BlockTables,
        rope: RopeRegimes,
        reported: range | None,
        sampler: Sampler | None,
        is_background: bool,
    ) -> None:
        """Of the `reported` tokens, those that are given are scored, and the rest are sampled.

        Without that range only the KV is computed, and the sequence stays until it is removed. A background
        sequence runs only when no other can.
        """
        self.batch = batch
        self.slot = batch.take_slot(self)
        self.tokens = tokens
        self.prompt = tokens.prompt
        self.output = tokens.output
        self.block_size = tokens.block_size
        self.blocks = blocks
        self.chunk_blocks = ChunkBlocks()  # of its latest chunk
        self.sampler = sampler
        # Those from which its latest tokens were sampled, if the graph has that output.
        self.hidden_states: deque[Floats] = deque(maxlen=_MAX_HIDDEN_STATES)
        self.max_length = reported.stop if reported else None
        self.is_background = is_background
        self.arrival = 0  # its place in the queue
        self.has_run = False
        self.takes_drafts = reported is not None
        self._rope = rope

        self.status, self.last_step = Status.WAITING, 0
        self.images_end, self.rope_shift = self.prompt.images[-1].end if self.prompt.images else 0, 0
        self.num_tokens = len(tokens)
        self.next_output_index = reported.start if reported else len(tokens) + 1
        self._reset_progress(0)
        self._apply_regime()
        # From here the same prompt, or the next turn of its chat, can resume.
        resumable = len(self.prompt.tokens) - (reported is not None)
        # Likewise another question about the same images, and the same question about others.
        images = [self.prompt.images[0].start, self.images_end] if self.prompt.images else []
        blocks.checkpoint_positions.update(at - at % self.block_size for at in (resumable, *images))

    @property
    def holds_blocks(self) -> bool:
        return self.status >= Status.RECEIVING

    @property
    def num_target_tokens(self) -> int:
        """The tokens that it has to compute, as in `Batch.num_target_tokens`."""
        return min(max(self.num_tokens, self.num_scheduled_tokens + 1), self.max_computed_tokens)

    @property
    def num_cacheable_tokens(self) -> int:
        """The leading tokens that need no logits, so that their KV may come from the cache or a transfer."""
        return self.next_output_index - 1

    @property
    def unscheduled_span(self) -> Span:
        return Span(self.num_scheduled_tokens, self.num_target_tokens)

    def max_blocks(self, with_headroom: bool = False) -> int:
        """Count the most blocks that it holds at its present length, or once it has grown by the headroom."""
        growth = HEADROOM_BLOCKS * self.block_size if with_headroom else 0
        return self.blocks.max_blocks(min(self.num_tokens + growth, self.max_computed_tokens))

    def resume(self, hit: CacheHit) -> None:
        """Take the cached blocks, and new ones for the rest of its tokens."""
        self.blocks.resume(hit)
        self._reset_progress(hit.num_tokens)
        self.allocate(self.unscheduled_span)

    def allocate(self, span: Span) -> None:
        self.blocks.allocate(span)
        self.capacity = self.blocks.capacity
        self.headroom = max(0, self.max_blocks(with_headroom=True) - self.blocks.num_blocks)

    def release_blocks(self) -> None:
        self.blocks.release_all()
        self._reset_progress(0)
        self.capacity = self.headroom = 0
        self.epoch += 1

    def prepare_chunk(self, span: Span) -> None:
        """Set `chunk_blocks` for a chunk at an event, and note where the next event is."""
        is_decoding = self.sampler is not None and span.end >= self.num_cacheable_tokens
        self.chunk_blocks, is_reusable = self.blocks.prepare_chunk(span, is_decoding)
        if is_reusable and span.draft_end - span.start == 1 and span.end >= self.num_tokens:
            block_end = span.start - span.start % self.block_size + self.block_size
            self.next_event = min(block_end, self.max_computed_tokens)
        else:
            self.next_event = 0

    def hidden_states_between(self, start: int, end: int) -> list[Floats]:
        first = len(self.tokens) - len(self.hidden_states)
        assert first <= start
        return [self.hidden_states[index - first] for index in range(start, end)]

    def append(self, token: int) -> bool:
        """Add a sampled token to the output, and return whether the sequence finishes with it."""
        assert self.sampler
        self.output.append(token)
        if not self.sampler.stops_after(token):
            return False
        self.pause()
        return self.max_length is not None  # a draft's shadow only pauses, as its output may be replaced

    def pause(self) -> None:
        """Sample no more tokens, unless `replace_output` asks for some."""
        self.max_computed_tokens = self.num_computed_tokens

    def commit(self) -> None:
        """Publish the blocks that its computed tokens have filled."""
        self.blocks.commit(self.num_computed_tokens, self.num_scheduled_tokens)

    def begin_receiving(self, end: int) -> bool:
        """Reserve blocks for KV up to `end` that is computed elsewhere. Return False if they do not fit."""
        if fits := self.blocks.allocate_to_receive(self.num_computed_tokens, end):
            self.status = Status.RECEIVING
        self.capacity = self.blocks.capacity  # the next admission gives it the blocks for a step again
        return fits

    def commit_received(self, end: int) -> None:
        self._reset_progress(end)
        self.commit()

    def end_receiving(self) -> None:
        self.blocks.release_all_but(self.num_computed_tokens)
        self.capacity, self.status = self.blocks.capacity, Status.RUNNING

    def roll_back(self, position: int) -> bool:
        """Discard the KV after this position. Return False if that takes releasing all its blocks."""
        if position < self.num_scheduled_tokens and not self.blocks.can_recompute_from(position):
            return False
        self._reset_progress(position)
        return True

    def replace_output(self, index: int, tokens: list[int], sampler: Sampler, max_new_tokens: int) -> None:
        """Replace its tokens from `index` on, and let it sample up to `max_new_tokens` after them."""
        self.tokens.truncate(index)
        self.output += tokens
        self.sampler = sampler
        self.num_tokens = self.next_output_index = length = len(self.tokens)
        self.max_computed_tokens = length + max_new_tokens - 1
        # A recurrent state cannot be rolled back, so the next replacement resumes from this checkpoint.
        self.blocks.checkpoint_positions.clear()
        self.blocks.checkpoint_positions.add(length - 1 - (length - 1) % self.block_size)

    @property
    def has_left_regime(self) -> bool:
        """Whether its next token belongs to another rope regime than its KV."""
        return self.max_length is not None and self._rope.regime(self.next_output_index) != self.tokens.regime

    def enter_next_regime(self) -> None:
        assert self.status == Status.WAITING
        self.tokens.change_regime(self._rope.regime(self.next_output_index))
        self._apply_regime()

    def end(self) -> None:
        self.batch.free_slot(self.slot)
        self.slot = ENDED_SLOT

    def _apply_regime(self) -> None:
        regime, boundary = self.tokens.regime, self._rope.boundary
        if self.max_length is None:
            self.max_computed_tokens = len(self.tokens)
        elif boundary and regime == "short":
            self.max_computed_tokens = min(self.max_length - 1, boundary)
        else:
            self.max_computed_tokens = self.max_length - 1
        self.rotation = self._rope.rotations.index(regime)

    def _reset_progress(self, position: int) -> None:
        self.num_computed_tokens = self.num_scheduled_tokens = position
        self.next_event = 0
