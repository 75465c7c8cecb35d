"""Mistral 3: an image shrinks to fit a square, and a token ends each row of its tokens."""

import math

import msgspec

from baton_gateway.images.layout import Edge, ImageLayout, ImageSize, Positive, Processor, round_up


class _VisionConfig(msgspec.Struct, frozen=True):
    patch_size: Positive = 16


class _ModelConfig(msgspec.Struct, frozen=True):
    vision_config: _VisionConfig
    spatial_merge_size: Positive = 2


class Mistral3(Processor, frozen=True, kw_only=True):
    model: _ModelConfig
    size: Edge = Edge(1024)
    do_center_crop: bool = False
    image_token: str = "[IMG]"
    image_break_token: str = "[IMG_BREAK]"
    image_end_token: str = "[IMG_END]"

    def __post_init__(self) -> None:
        if self.do_center_crop:
            raise ValueError("Baton does not support do_center_crop")

    def layout(self, size: ImageSize) -> ImageLayout:
        token_side = self.model.vision_config.patch_size * self.model.spatial_merge_size
        if self.do_resize:
            excess = max(1, max(size) / self.size.longest_edge)
            size = ImageSize(*(round_up(max(1, math.floor(length / excess)), token_side) for length in size))
        columns, rows = (length // token_side for length in size)
        text = self.image_break_token.join([self.image_token * columns] * rows) + self.image_end_token
        return ImageLayout((size,), text, rows * columns)
