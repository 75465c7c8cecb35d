"""Gemma 3: every image is stretched to one square."""

import msgspec
from PIL.Image import Resampling

from baton_gateway.images.layout import ImageLayout, ImageSize, Positive, Processor
from baton_gateway.text.image_marks import Placeholder


class _Sides(msgspec.Struct, frozen=True):
    width: Positive
    height: Positive


class _ModelConfig(msgspec.Struct, frozen=True):
    mm_tokens_per_image: Positive = 256


class Gemma3(Processor, frozen=True, kw_only=True):
    model: _ModelConfig
    resample: Resampling = Resampling.BILINEAR
    size: _Sides = _Sides(224, 224)
    image_token: str = "<image_soft_token>"
    boi_token: str = "<start_of_image>"
    eoi_token: str = "<end_of_image>"

    @property
    def placeholder(self) -> Placeholder:
        return Placeholder(self.boi_token)

    def layout(self, size: ImageSize) -> ImageLayout:
        num_tokens = self.model.mm_tokens_per_image
        text = f"\n\n{self.boi_token}{self.image_token * num_tokens}{self.eoi_token}\n\n"
        return ImageLayout(
            (ImageSize(self.size.width, self.size.height) if self.do_resize else size,), text, num_tokens
        )
