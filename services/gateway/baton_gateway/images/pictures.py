"""A client's image once it is ready for the model, and its place among the tokens of a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Self

from PIL import Image

from baton_gateway.images.layout import ImageLayout, ImageSize, Processor
from baton_wire import images
from baton_wire.images import ImageError, PromptImage


@dataclass(frozen=True)
class Picture:
    layout: ImageLayout
    tiles: tuple[images.Image, ...]  # most families make just one

    @classmethod
    def of(cls, rgb: Image.Image, processor: Processor) -> Self:
        layout = processor.layout(ImageSize(*rgb.size))
        return cls(layout, layout.cut(rgb, processor.resample))


def locate(pictures: Sequence[Picture], prompt: Sequence[int], image_token: int) -> tuple[PromptImage, ...]:
    """Give the prompt's image tokens to the tiles, in order."""
    indices = [index for index, token in enumerate(prompt) if token == image_token]
    if len(indices) != (expected := sum(picture.layout.num_tokens for picture in pictures)):
        raise ImageError(f"The prompt has {len(indices):,} image tokens, but its images need {expected:,}.")
    remaining = iter(indices)
    return tuple(
        PromptImage(tile, _runs(list(islice(remaining, picture.layout.tokens_per_tile))))
        for picture in pictures
        for tile in picture.tiles
    )


def _runs(indices: list[int]) -> tuple[tuple[int, int], ...]:
    """Group ascending indices into (start, end) ranges."""
    groups = [list(group) for _, group in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    return tuple((group[0][1], group[-1][1] + 1) for group in groups)
