"""Idefics3 and SmolVLM: square tiles, each labelled with its row and column, and a thumbnail of the whole."""

import msgspec
from PIL.Image import Resampling

from baton_gateway.images.layout import Edge, ImageLayout, ImageSize, Positive, Processor, round_up

_MAX_SIDE = 4096


class _VisionConfig(msgspec.Struct, frozen=True):
    image_size: Positive = 224
    patch_size: Positive = 32


class _ModelConfig(msgspec.Struct, frozen=True):
    vision_config: _VisionConfig
    scale_factor: Positive = 2


class Idefics3(Processor, frozen=True, kw_only=True):
    model: _ModelConfig
    resample: Resampling = Resampling.LANCZOS
    size: Edge = Edge(4 * 364)
    max_image_size: Edge = Edge(364)  # of a tile
    do_image_splitting: bool = True
    image_token: str = "<image>"
    fake_image_token: str = "<fake_token_around_image>"
    global_image_token: str = "<global-img>"

    def layout(self, size: ImageSize) -> ImageLayout:
        side, tower = self.max_image_size.longest_edge, self.model.vision_config
        if self.do_resize:
            size = _with_long_side(size, self.size.longest_edge, short_multiple=2)
            if max(size) > _MAX_SIDE:
                size = _with_long_side(size, _MAX_SIDE)
        whole_tiles = ImageSize(side, side)
        if self.do_image_splitting:
            whole_tiles = _with_long_side(size, round_up(max(size), side), short_multiple=side)

        num_tokens = (tower.image_size // tower.patch_size // self.model.scale_factor) ** 2
        frame, tile = self.fake_image_token, self.image_token * num_tokens
        thumbnail = f"{frame}{self.global_image_token}{tile}{frame}"
        if whole_tiles == (side, side):
            return ImageLayout((size, whole_tiles), thumbnail, num_tokens)
        rows, columns = (range(1, length // side + 1) for length in (whole_tiles.height, whole_tiles.width))
        lines = ["".join(f"{frame}<row_{row}_col_{column}>{tile}" for column in columns) for row in rows]
        return ImageLayout((size, whole_tiles), "\n".join([*lines, "", thumbnail]), num_tokens, side)


def _with_long_side(size: ImageSize, long: int, short_multiple: int = 1) -> ImageSize:
    """Scale a size. Where the short side comes out whole, the order of these divisions decides its value."""
    aspect, is_wide = size.width / size.height, size.width >= size.height
    short = max(1, round_up(int(long / aspect if is_wide else long * aspect), short_multiple))
    return ImageSize(long, short) if is_wide else ImageSize(short, long)
