"""Gathers the images of a request while its messages are read."""

from baton_gateway.errors import invalid
from baton_gateway.images.sources import ImageSource
from baton_gateway.images.vision import Vision
from baton_gateway.text.image_marks import mark


class ImageCollector:
    """Reading the same messages again, with a new collector, gives each image the same mark."""

    def __init__(self, vision: Vision):
        self.sources: list[ImageSource] = []
        self._limit = vision.max_images

    def add(self, url: str, param: str) -> str:
        """Return the mark that stands for this image in its message's text."""
        if len(self.sources) == self._limit:
            raise invalid(
                param,
                f"{param} is image {self._limit + 1:,} of the request, but --limit-mm-per-prompt allows "
                f"{self._limit:,}. Leave earlier images out, or raise that.",
                "too_many_images",
            )
        self.sources.append(ImageSource(url, param))
        return mark(len(self.sources) - 1)
