"""Qwen3.5: an image keeps its size, to the nearest whole token, unless its area is out of bounds."""

import math

import msgspec

from baton_gateway.images.layout import ImageLayout, ImageSize, Positive, Processor
from baton_gateway.text.image_marks import Placeholder
from baton_wire.images import MAX_PATCHES


class _Areas(msgspec.Struct, frozen=True):
    """Despite their names, both count all of an image's pixels."""

    shortest_edge: Positive = 56 * 56
    longest_edge: Positive = 28 * 28 * 1280


class Qwen35(Processor, frozen=True, kw_only=True):
    size: _Areas = _Areas()
    min_pixels: Positive | None = None  # these two are older, and override `size`
    max_pixels: Positive | None = None
    patch_size: Positive = 14
    merge_size: Positive = 2
    image_token: str = "<|image_pad|>"
    vision_start_token: str = "<|vision_start|>"
    vision_end_token: str = "<|vision_end|>"

    @property
    def placeholder(self) -> Placeholder:
        return Placeholder(self.image_token, self.vision_start_token, self.vision_end_token)

    def layout(self, size: ImageSize) -> ImageLayout:
        token_side = self.patch_size * self.merge_size
        if self.do_resize:
            size = ImageSize(
                *(max(1, count) * token_side for count in self._tokens_per_side(size, token_side))
            )
        num_tokens = size.area // token_side**2
        return ImageLayout((size,), self.image_token * num_tokens, num_tokens)

    def _tokens_per_side(self, size: ImageSize, token_side: int) -> list[int]:
        # The published bound is more than a tower takes in a step, and a phone's photo must still fit.
        most = min(self.max_pixels or self.size.longest_edge, MAX_PATCHES * self.patch_size**2)
        least = self.min_pixels or self.size.shortest_edge
        nearest = [round(length / token_side) for length in size]
        if (area := math.prod(nearest) * token_side**2) > most:
            return [math.floor(length / math.sqrt(size.area / most) / token_side) for length in size]
        if area < least:
            return [math.ceil(length * math.sqrt(least / size.area) / token_side) for length in size]
        return nearest
