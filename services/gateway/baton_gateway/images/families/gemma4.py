"""Gemma 4: an image keeps its shape, and is scaled up or down until it fills a budget of tokens."""

import math
from typing import Literal

from baton_gateway.images.layout import ImageLayout, ImageSize, Positive, Processor


class Gemma4(Processor, frozen=True, kw_only=True):
    patch_size: Positive = 16
    pooling_kernel_size: Positive = 3
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280
    image_token: str = "<|image|>"
    boi_token: str = "<|image>"
    eoi_token: str = "<image|>"

    def layout(self, size: ImageSize) -> ImageLayout:
        token_side = self.patch_size * self.pooling_kernel_size
        if self.do_resize:
            scale = math.sqrt(self.max_soft_tokens * token_side**2 / size.area)
            counts = [math.floor(scale * length / token_side) for length in size]
            if 0 in counts:  # a strip, which becomes a single row or column of tokens
                counts = [min(max(size) // min(size), self.max_soft_tokens) if each else 1 for each in counts]
            size = ImageSize(*(count * token_side for count in counts))
        num_tokens = size.area // token_side**2
        return ImageLayout(
            (size,), self.boi_token + self.image_token * num_tokens + self.eoi_token, num_tokens
        )
