"""An image in a prompt, as the gateway or `LLM` hands it to an engine. Field names are on the wire."""

import hashlib
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

CHANNELS = 3
MAX_PATCHES = 16_384  # of one image, which sizes the buffers of a tower that takes any shape


class ImageError(ValueError):
    """A model cannot take an image. The message is for the user."""


@dataclass(frozen=True, slots=True)
class Image:
    """What a vision tower takes as one sequence: a resized picture, or one tile of it."""

    height: int
    width: int
    digest: str  # of the size and the pixels
    pixels: bytes = field(repr=False, compare=False)  # [height, width, 3] in RGB

    @classmethod
    def of(cls, height: int, width: int, pixels: bytes) -> Self:
        content = hashlib.sha256(struct.pack("<2Q", height, width))
        content.update(pixels)
        return cls(height, width, content.hexdigest(), pixels)


class ImageRun(NamedTuple):
    """Consecutive tokens of a prompt that stand for consecutive rows of an image's embeddings."""

    image: Image
    start: int  # the first token's index in the prompt
    first_row: int
    length: int


@dataclass(frozen=True, slots=True)
class PromptImage:
    """An image, and the placeholder tokens that its embeddings replace."""

    image: Image
    # Each is a (start, end) in the prompt. There is one, unless text tokens separate the image's rows.
    runs: tuple[tuple[int, int], ...]

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def end(self) -> int:
        return self.runs[-1][1]


def runs_between(images: Iterable[PromptImage], start: int, end: int) -> Iterator[ImageRun]:
    """List what the tokens from `start` to `end` hold of these images."""
    for placed in images:
        if placed.start < end and start < placed.end:
            first_row = 0
            for run_start, run_end in placed.runs:
                if (first := max(start, run_start)) < (last := min(end, run_end)):
                    yield ImageRun(placed.image, first, first_row + first - run_start, last - first)
                first_row += run_end - run_start


@dataclass(frozen=True, slots=True)
class ImageFormat:
    """The images that a model takes, and how many tokens they become."""

    token_id: int  # the placeholder
    token_side: int  # a token stands for a square of this many pixels a side
    max_tokens: int  # of one image
    fixed_side: int | None = None  # set if the tower takes only squares of this size

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """Return the rows and columns of an image's tokens, or refuse its size."""
        size, resize = f"{width} x {height} pixels", "Resize it as the model's image processor does."
        if (side := self.fixed_side) and (height, width) != (side, side):
            raise ImageError(f"The image is {size}, but this model takes {side} x {side}. {resize}")
        if not side and (min(height, width) <= 0 or height % self.token_side or width % self.token_side):
            raise ImageError(
                f"The image is {size}, but each side must be a multiple of {self.token_side}. {resize}"
            )
        rows, columns = height // self.token_side, width // self.token_side
        if rows * columns > self.max_tokens:
            raise ImageError(
                f"An image of {size} is {rows * columns:,} tokens, but this server takes "
                f"{self.max_tokens:,} for one image. Make the image smaller."
            )
        return rows, columns

    def check(self, tokens: Sequence[int], images: Iterable[PromptImage]) -> None:
        """Refuse images that do not fit the model or their tokens, which may be a prefix of the prompt."""
        end = 0
        for number, placed in enumerate(images, 1):
            image = placed.image
            rows, columns = self.grid(image.height, image.width)
            if len(image.pixels) != CHANNELS * image.height * image.width:
                raise ImageError(f"Image {number} does not have 3 bytes for each of its pixels.")
            if (given := sum(stop - start for start, stop in placed.runs)) != rows * columns:
                raise ImageError(f"Image {number} needs {rows * columns:,} tokens, but has {given:,}.")
            for start, stop in placed.runs:
                if not end <= start < stop or any(token != self.token_id for token in tokens[start:stop]):
                    raise ImageError(
                        f"Image {number} must lie after the one before it, on tokens of id {self.token_id}."
                    )
                end = stop
