"""Loads the images of an HTTP request, within its share of the gateway's memory."""

from concurrent.futures import ThreadPoolExecutor

from baton_gateway.api.admission import AdmissionControl, Ticket
from baton_gateway.api.body import Body
from baton_gateway.api.http_io import run_on
from baton_gateway.api.prompts import too_long_error
from baton_gateway.fleet.dispatcher import Capacity
from baton_gateway.images.collector import ImageCollector
from baton_gateway.images.loader import ImageJob, ImageLoader
from baton_gateway.images.pictures import Picture
from baton_gateway.images.vision import Vision
from baton_wire.metadata import digest

_BYTES_PER_BODY_BYTE = 4  # the body as it came, its text, and its files before and after base64


class RequestImages:
    def __init__(self, admission: AdmissionControl):
        self._admission = admission
        self._loader = ImageLoader()
        admission.lend_spare_memory(self._loader.trim_cache)

    def close(self) -> None:
        self._loader.close()

    async def load(
        self,
        body: Body,
        vision: Vision | None,
        ticket: Ticket,
        tenant: str,
        executor: ThreadPoolExecutor | None,
        capacity: Capacity | None = None,
    ) -> list[Picture]:
        """`executor` reads a large body. With a `capacity`, images that cannot fit are not even decoded."""
        if vision is None:
            return []
        images = ImageCollector(vision)
        await run_on(executor, lambda: body.find_images(images))
        if not images.sources:
            return []

        def check_tokens(count: int) -> None:
            if capacity and count >= capacity.context_limit:
                raise too_long_error(images.sources[-1].param, f"at least {count}", capacity)

        def hold_memory(num_bytes: int) -> None:
            self._admission.hold_memory(ticket, ticket.body_size * _BYTES_PER_BODY_BYTE + num_bytes)

        # The cache keeps the owner with each image, and a tenant's headers may be long.
        for_text, owner = ticket.memory, digest([tenant, getattr(body, "cache_salt", "")])
        pictures = await self._loader.load(ImageJob(images.sources, vision, owner, check_tokens, hold_memory))
        self._admission.hold_memory(ticket, for_text + sum(each.layout.num_bytes for each in pictures))
        return pictures
