"""Loads a request's images without ever holding up the event loop, and remembers the latest ones.

A chat sends all its earlier images again with every turn, so each would otherwise be decoded many times.
"""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from baton_gateway.errors import invalid
from baton_gateway.images.decoding import ImageFile
from baton_gateway.images.layout import ImageLayout, ImageSize, Processor
from baton_gateway.images.pictures import Picture
from baton_gateway.images.sources import ImageSource, check_url, download, read_inline
from baton_gateway.images.vision import Vision
from baton_wire.images import ImageError

_CACHE_BYTES = 256 * 2**20
_ENTRY_BYTES = 4096  # besides its pixels and its text
_NUM_DECODERS = 2
_PARALLEL_FILES = 4  # of one request


def _allow(amount: int) -> None:
    """Set no limit."""


@dataclass
class ImageJob:
    """The images of one request, and what the caller allows them."""

    sources: Sequence[ImageSource]
    vision: Vision
    owner: str = ""  # only equal owners share decoded images, since a hit shows in the timing
    # Each of these two may refuse the request by raising an `ApiError`.
    check_tokens: Callable[[int], None] = _allow  # is told how many tokens the images have at least
    hold_memory: Callable[[int], None] = _allow  # is told how many bytes they take, before they take them
    _num_bytes: int = 0

    def add_bytes(self, change: int) -> None:
        self.hold_memory(self._num_bytes + change)
        self._num_bytes += change


@contextmanager
def blaming(source: ImageSource) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise invalid(source.param, f"Cannot use {source.param}. {error}", "invalid_image") from None


def _checked_file(given: str | bytes) -> tuple[ImageFile, bytes]:
    data = read_inline(given) if isinstance(given, str) else given
    return ImageFile(data), hashlib.sha256(data).digest()


def _layouts(file: ImageFile, processor: Processor) -> list[ImageLayout]:
    """Lay a file out both ways up. A PNG may say which is right only after its pixels."""
    return [processor.layout(size) for size in (file.size, ImageSize(file.size.height, file.size.width))]


def _scratch_bytes(file: ImageFile, layout: ImageLayout) -> int:
    """Bound the memory of decoding and resizing. A resize goes across first, and then down."""
    longest = max(map(max, layout.resizes))
    resizing = 4 * (file.size.area + max(file.size) * longest + 2 * longest**2)
    return max(file.decoding_bytes, resizing)


class ImageLoader:
    """Belongs to one event loop at a time."""

    def __init__(self) -> None:
        # Headers have their own threads, so that a refusal never waits for another request's large photo.
        self._checkers = ThreadPoolExecutor(2, "image-headers")
        self._decoders = ThreadPoolExecutor(_NUM_DECODERS, "image-pixels")
        self._free_decoders = asyncio.Semaphore(_NUM_DECODERS)
        self._cache: OrderedDict[Hashable, Picture] = OrderedDict()  # least recently used first
        self._cached_bytes = 0

    def close(self) -> None:
        for executor in (self._checkers, self._decoders):
            executor.shutdown(wait=False, cancel_futures=True)

    def trim_cache(self, max_bytes: int) -> None:
        while self._cached_bytes > max_bytes:
            self._cached_bytes -= _size_in_cache(self._cache.popitem(last=False)[1])

    async def load(self, job: ImageJob) -> list[Picture]:
        """Return a picture for each source. No file is decoded until all have passed their checks."""
        files = await self._check_files(job)
        layouts = [_layouts(file, job.vision.processor) for file, _ in files]
        job.check_tokens(sum(min(layout.num_tokens for layout in both) for both in layouts))
        job.add_bytes(sum(max(layout.num_bytes for layout in both) for both in layouts))
        keys = [(job.owner, job.vision.processor, digest) for _, digest in files]
        # Taken first, or a chat that outgrows the cache would evict each image just before it is needed.
        pictures = {key: self._cache[key] for key in keys if key in self._cache}
        for source, (file, _), (layout, _), key in zip(job.sources, files, layouts, keys, strict=True):
            if key not in pictures:
                with blaming(source):
                    pictures[key] = await self._decode(job, file, layout, key)
            self._remember(key, pictures[key])
        return [pictures[key] for key in keys]

    async def _check_files(self, job: ImageJob) -> list[tuple[ImageFile, bytes]]:
        for source in job.sources:
            if not source.is_inline:
                with blaming(source):
                    check_url(source.url, job.vision.domains)
        slots = asyncio.Semaphore(_PARALLEL_FILES)

        async def check(source: ImageSource) -> tuple[ImageFile, bytes]:
            async with slots:
                with blaming(source):
                    given: str | bytes = source.url
                    if not source.is_inline:  # an inline file counts as part of the request's body
                        given = await download(
                            source.url, job.vision.domains, lambda size: job.add_bytes(2 * size)
                        )
                    return await asyncio.wrap_future(self._checkers.submit(_checked_file, given))

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(check(source)) for source in job.sources]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _decode(self, job: ImageJob, file: ImageFile, layout: ImageLayout, key: Hashable) -> Picture:
        async with self._free_decoders:  # so that a request which only waits holds no scratch memory
            if picture := self._cache.get(key):
                return picture
            job.add_bytes(scratch := _scratch_bytes(file, layout))
            decoding = asyncio.get_running_loop().run_in_executor(
                self._decoders, lambda: Picture.of(file.decode(), job.vision.processor)
            )
            try:
                picture = await asyncio.shield(decoding)
            except asyncio.CancelledError:  # a thread cannot be stopped, so its memory has to stay counted
                await asyncio.gather(decoding, return_exceptions=True)
                raise
            job.add_bytes(-scratch)
            return picture

    def _remember(self, key: Hashable, picture: Picture) -> None:
        if key not in self._cache:
            self._cache[key] = picture
            self._cached_bytes += _size_in_cache(picture)
        self._cache.move_to_end(key)
        self.trim_cache(_CACHE_BYTES)


def _size_in_cache(picture: Picture) -> int:
    return picture.layout.num_bytes + len(picture.layout.text) + _ENTRY_BYTES
