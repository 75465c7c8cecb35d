"""What images change in a step of the language model: the rows that they replace, and M-RoPE's positions."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from baton_engine.scheduler.budget import StepLimits
from baton_engine.tokens import Prompt
from baton_kernels.step import ROPE_AXES, ImageRows, Ints
from baton_kernels.weights import Floats
from baton_wire.images import Image, ImageError, ImageFormat, PromptImage, runs_between


class ChunkImages(NamedTuple):
    rows: list[ImageRows]
    rope_shift: int
    rope_positions: Ints | None


class Splicing(NamedTuple):
    """How a language model takes images."""

    format: ImageFormat
    stand_in_token: int  # the id that an image's rows look up in Gemma 4's per-layer embeddings
    separates_rows: bool  # whether an image may have several runs of tokens
    has_mrope: bool
    sees_whole_images: bool  # if so, no chunk may end inside an image

    def check(self, tokens: Sequence[int], images: Sequence[PromptImage]) -> None:
        """Refuse images that the model cannot take, or that do not fit their tokens."""
        self.format.check(tokens, images)
        if not self.separates_rows and any(len(placed.runs) > 1 for placed in images):
            raise ImageError("This model needs all the tokens of an image in one run.")

    def check_steps(
        self, images: Sequence[PromptImage], first_output: int, end: int, limits: StepLimits
    ) -> None:
        """Refuse an image that must run in one step and cannot, if the tokens up to `end` are computed."""
        for placed in images if self.sees_whole_images else ():
            rule = "This model computes an image in one step"
            if placed.start < end < placed.end:
                raise ImageError(f"{rule}, so the prompt must go on after its last image.")
            if (length := placed.end - placed.start) > limits.max_tokens:
                raise ImageError(
                    f"{rule}. The image has {length:,} tokens, and a step has {limits.max_tokens:,}. "
                    f"Make the image smaller, or raise --max-num-batched-tokens to {length}."
                )
            if (scored := placed.end - max(placed.start, first_output)) > limits.max_outputs:
                raise ImageError(
                    f"{rule}. The image has {scored:,} tokens to score, and a step scores "
                    f"{limits.max_outputs:,}. Ask for no log-probabilities of the prompt, or raise "
                    f"--max-num-seqs to {scored}."
                )

    def transfer_end(self, prompt: Prompt, start: int, end: int, block_size: int) -> int:
        """Move the end of a range of KV that another worker would compute out of any image, if that pays.

        Otherwise both workers would run the tower on that image.
        """
        earlier = end
        while earlier > start and (image := prompt.image_cut_at(earlier)):
            if earlier < end and not self.sees_whole_images:
                return end  # between tiles there is rarely the end of a block, and a tile costs little
            earlier = image.start - image.start % block_size
        return max(start, earlier)

    def chunk(
        self, prompt: Prompt, start: int, end: int, embeddings: Callable[[Image], Floats]
    ) -> ChunkImages:
        """Gather what the tokens from `start` to `end` need of the prompt's images."""
        rows = [
            ImageRows(run.start - start, embeddings(run.image)[run.first_row : run.first_row + run.length])
            for run in runs_between(prompt.images, start, end)
        ]
        positions = self._rope_positions(prompt, start, end) if rows and self.has_mrope else None
        return ChunkImages(rows, self.rope_shift(prompt, start), positions)

    def rope_shift(self, prompt: Prompt, index: int) -> int:
        """Return the rope position of the text at this index, less the index."""
        if not self.has_mrope:
            return 0
        return sum(shift for placed, _, shift in self._grids(prompt) if placed.end <= index)

    def _grids(self, prompt: Prompt) -> Iterator[tuple[PromptImage, int, int]]:
        """Yield each image, its columns, and its shift: it takes as many positions as its longer side."""
        for placed in prompt.images:
            rows, columns = self.format.grid(placed.image.height, placed.image.width)
            yield placed, columns, max(rows, columns) - rows * columns

    def _rope_positions(self, prompt: Prompt, start: int, end: int) -> Ints:
        """An image's tokens all have the time of the first, and add their row and their column to it."""
        indices = np.arange(start, end)
        positions = np.tile(indices, (ROPE_AXES, 1))
        for placed, columns, shift in self._grids(prompt):
            is_inside = (placed.start <= indices) & (indices < placed.end)
            offsets = indices[is_inside] - placed.start
            positions[:, is_inside] += np.stack([0 * offsets, *np.divmod(offsets, columns)]) - offsets
            positions[:, indices >= placed.end] += shift
        return positions
