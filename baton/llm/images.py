"""The images of one call of `LLM`, which may also be Pillow's objects, arrays, or a file's bytes."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image

from baton_gateway.api.body import Body
from baton_gateway.images.collector import ImageCollector
from baton_gateway.images.decoding import ImageFile, check_size, refusing_damage, upright_rgb
from baton_gateway.images.layout import ImageSize
from baton_gateway.images.loader import ImageJob, ImageLoader, blaming
from baton_gateway.images.pictures import Picture
from baton_gateway.images.sources import ImageSource
from baton_gateway.images.vision import Vision
from baton_gateway.model import ServedModel
from baton_wire.images import ImageError

_OBJECT_KEYS = ("image_pil", "image")  # of a message's part: vLLM's, and transformers'


class CallImages:
    """Prompts that repeat an image share its pixels."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._loader = ImageLoader()
        self._objects: dict[str, object] = {}  # by the URL that stands for each
        self._pictures: dict[str, Picture] = {}  # of those objects

    def as_json(self, messages: Any) -> Any:
        """Copy messages, with a URL in place of each image that JSON cannot hold."""
        if isinstance(messages, list | tuple):
            return list(map(self.as_json, messages))
        if not isinstance(messages, Mapping):
            return messages
        if "content" in messages:
            return {**messages, "content": self.as_json(messages["content"])}
        for key in _OBJECT_KEYS:
            if messages.get("type", key) == key and (given := messages.get(key)) is not None:
                return {"type": "image", "url": self._url_of(given)}
        return messages

    def of_chat(self, body: Body) -> list[Picture]:
        if (vision := self._model.vision) is None:
            return []
        body.find_images(images := ImageCollector(vision))
        return self._load(images.sources, vision)

    def of_prompt(self, data: Any) -> list[Picture]:
        """Read a prompt's `multi_modal_data`."""
        if not isinstance(data, Mapping) or data.keys() - {"image"}:
            raise ValueError(
                'multi_modal_data must be a dict with only "image": one image, or a list of them.'
            )
        given = data.get("image")
        listed = given if isinstance(given, list | tuple) else [given]
        if given is None or not listed:
            return []
        if (vision := self._model.vision) is None:
            raise ValueError("This model takes text only. Leave multi_modal_data out.")
        images = ImageCollector(vision)
        for index, image in enumerate(listed):
            images.add(self._url_of(image), f"multi_modal_data['image'][{index}]")
        return self._load(images.sources, vision)

    def in_text(self, text: str, pictures: list[Picture]) -> str:
        """Write each picture's tokens in place of one placeholder."""
        if not (pictures and self._model.vision):
            return text
        first, *others = text.split(self._model.vision.processor.placeholder.token)
        self._check_count(len(others), pictures, self._model.vision)
        return first + "".join(each.layout.text + after for each, after in zip(pictures, others, strict=True))

    def in_tokens(self, tokens: list[int], pictures: list[Picture]) -> list[int]:
        """Do the same with token ids, unless a processor has expanded the placeholders already."""
        vision, tokenizer = self._model.vision, self._model.tokenizer
        num_tokens = sum(picture.layout.num_tokens for picture in pictures)
        if not (pictures and vision) or tokens.count(vision.image_token) == num_tokens:
            return tokens
        placeholder = tokenizer.added[vision.processor.placeholder.token]
        self._check_count(tokens.count(placeholder), pictures, vision)
        written = (tokenizer.encode(picture.layout.text, add_special_tokens=False) for picture in pictures)
        return [each for token in tokens for each in (next(written) if token == placeholder else [token])]

    def _check_count(self, num_placeholders: int, pictures: list[Picture], vision: Vision) -> None:
        if num_placeholders != len(pictures):
            token, before, after = vision.processor.placeholder
            raise ValueError(
                f"The prompt needs {before}{token}{after} once for each image. It has {num_placeholders} "
                f"of them, and multi_modal_data has {len(pictures)}."
            )

    def _url_of(self, image: object) -> str:
        if isinstance(image, str):
            return image
        self._objects[url := f"object:{id(image)}"] = image
        return url

    def _load(self, sources: list[ImageSource], vision: Vision) -> list[Picture]:
        for source in sources:
            if source.url in self._objects and source.url not in self._pictures:
                with blaming(source):
                    self._pictures[source.url] = Picture.of(_rgb(self._objects[source.url]), vision.processor)
        loaded = []
        if files := [source for source in sources if source.url not in self._objects]:
            with ThreadPoolExecutor(1) as thread:  # a notebook's own thread runs an event loop already
                loaded = thread.submit(asyncio.run, self._loader.load(ImageJob(files, vision))).result()
        return [self._pictures.get(source.url) or loaded.pop(0) for source in sources]


def _rgb(image: object) -> Image.Image:
    if isinstance(image, bytes):
        return ImageFile(image).decode()
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] in ((3,), (4,)):
        image = Image.fromarray(image)
    if not isinstance(image, Image.Image):
        raise ImageError(
            f"It is of type {type(image).__name__}. Give a PIL image, a file's bytes, a URL, or a uint8 "
            "array of the shape [height, width, 3]."
        )
    check_size(ImageSize(*image.size))
    with refusing_damage():  # Pillow reads a file only when its pixels are needed
        return upright_rgb(image.copy())
