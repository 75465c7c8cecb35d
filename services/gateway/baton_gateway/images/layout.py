"""How an image of a given size is resized, cut into tiles and written in a prompt."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import msgspec
from PIL import Image
from PIL.Image import Resampling

from baton_gateway.text.image_marks import Placeholder
from baton_wire import images

Positive = Annotated[int, msgspec.Meta(ge=1)]


class ImageSize(NamedTuple):
    """In pixels, and in Pillow's order."""

    width: int
    height: int

    @property
    def area(self) -> int:
        return self.width * self.height


@dataclass(frozen=True)
class ImageLayout:
    resizes: tuple[ImageSize, ...]  # made one after the other
    text: str  # the image in a prompt: an image token for each row of its embeddings, and what frames them
    tokens_per_tile: int
    tile_side: int | None = None  # if set, the result is cut into such squares, and a thumbnail follows them

    @property
    def num_tiles(self) -> int:
        return self.resizes[-1].area // self.tile_side**2 + 1 if self.tile_side else 1

    @property
    def num_tokens(self) -> int:
        return self.num_tiles * self.tokens_per_tile

    @property
    def num_bytes(self) -> int:
        """The size of all the tiles' pixels."""
        return images.CHANNELS * (self.resizes[-1].area + (self.tile_side or 0) ** 2)

    def cut(self, picture: Image.Image, resample: Resampling) -> tuple[images.Image, ...]:
        """Resize a picture in RGB, and return its tiles from left to right and then down."""
        for size in self.resizes:
            if picture.size != size:
                picture = picture.resize(size, resample)
        if (side := self.tile_side) is None:
            return (_hashed(picture),)
        corners = [(x, y) for y in range(0, picture.height, side) for x in range(0, picture.width, side)]
        tiles = [_hashed(picture.crop((x, y, x + side, y + side))) for x, y in corners]
        return (*tiles, _hashed(picture.resize((side, side), resample)))


def _hashed(tile: Image.Image) -> images.Image:
    return images.Image.of(tile.height, tile.width, tile.tobytes())


class Edge(msgspec.Struct, frozen=True):
    """A bound on a size, as a processor's settings give it."""

    longest_edge: Positive


class Processor(msgspec.Struct, frozen=True, kw_only=True):
    """A family's processor. Fields have transformers' names and defaults, and `model` is config.json."""

    resample: Resampling = Resampling.BICUBIC
    do_resize: bool = True
    image_token: str  # stands for one row of an image's embeddings

    @property
    def placeholder(self) -> Placeholder:
        return Placeholder(self.image_token)

    def layout(self, size: ImageSize) -> ImageLayout:
        raise NotImplementedError


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
