"""A deployment is one served model with its own workers, fingerprint and metrics. A gateway has several."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from baton_gateway.api.fingerprints import FingerprintPins, without_date
from baton_gateway.errors import ApiError
from baton_gateway.events import Events
from baton_gateway.fleet.dispatcher import Dispatcher
from baton_gateway.fleet.rollout import Rollout
from baton_gateway.fleet.roster import Resolver, Roster
from baton_gateway.fleet.worker import OpenLink
from baton_gateway.metrics.exposition import ModelMetrics
from baton_gateway.model import ServedModel
from baton_gateway.pooling.dispatcher import EncoderDispatcher
from baton_gateway.pooling.events import EncoderEvents
from baton_gateway.pooling.model import PoolingModel
from baton_gateway.versions.assembly import ModelVersions
from baton_gateway.versions.sources import VersionSetup
from baton_wire.messages import HEARTBEAT_SECONDS, Role
from baton_wire.sockets import Address

if TYPE_CHECKING:
    from baton_gateway.tracing import Tracing

log = logging.getLogger(__name__)

Task = Literal["generate", "embed", "rerank"]


@dataclass(frozen=True)
class GeneratorSetup:
    model: ServedModel
    prefill: Sequence[Address]
    decode: Sequence[Address]
    versions: VersionSetup


@dataclass(frozen=True)
class EncoderSetup:
    model: PoolingModel
    prefill: Sequence[Address]


ModelSetup = GeneratorSetup | EncoderSetup


class Deployment(ABC):
    task: Task
    events: Events
    dispatcher: Dispatcher | EncoderDispatcher

    def __init__(
        self,
        model: ServedModel | PoolingModel,
        workers: Mapping[Role, Sequence[Address]],
        open_link: OpenLink,
        resolver: Resolver,
    ) -> None:
        def is_required(fingerprint: str) -> bool:
            return model.system_fingerprint(fingerprint) == required

        required = without_date(model.settings.require_fingerprint)
        rollout = Rollout(model.settings.worker_wait / 2, is_required if required else None)
        self.model = model
        self.roster = Roster(workers, model.identity, open_link, rollout, resolver)
        self.pins = FingerprintPins(model, self.roster)
        self.metrics = ModelMetrics(model.name, self.roster)
        self.tracing: Tracing | None = None
        if endpoint := model.settings.otlp_traces_endpoint:
            from baton_gateway import tracing

            self.tracing = tracing.Tracing(endpoint, model.name)

    @property
    @abstractmethod
    def names(self) -> Sequence[str]:
        """All that a request's `model` may be, the default first."""

    @abstractmethod
    def system_fingerprint(self, name: str) -> str | None:
        """Return what a new request for one of `names` would carry, if that is known yet."""

    async def run(self) -> None:
        """Follow the workers until cancelled."""
        await asyncio.gather(self.roster.run(self.dispatcher), self._report_fingerprint())

    async def _report_fingerprint(self) -> None:
        """Keep the log and the metrics up to date with the value that `--require-fingerprint` takes."""
        reported = None
        while True:
            if (current := self.system_fingerprint(self.model.name)) and current != reported:
                log.info("The answers of %s carry the system_fingerprint %s", self.model.name, current)
                self.metrics.show_fingerprint(reported := current)
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def obstacle(self) -> ApiError | None:
        """Say why the workers cannot serve a new request now."""
        if not self.roster.ready(role := self.roster.serving_role):
            return ApiError(503, f"No {role} worker is ready.", code=f"no_{role}_worker")
        try:
            self.pins.worker_fingerprint(None)
        except ApiError as error:
            return ApiError(503, error.message, code=error.code)
        return None

    def status(self, shutdown: ApiError | None) -> dict[str, Any]:
        obstacle = shutdown or self.obstacle()
        served = None if obstacle else self.pins.worker_fingerprint(None) or self.roster.served_fingerprint
        summary = {
            "name": self.model.name,
            "task": self.task,
            "state": "draining" if shutdown else "unavailable" if obstacle else "serving",
            "reason": obstacle and obstacle.message,
            "system_fingerprint": served and self.model.system_fingerprint(served),
            "adapters": {
                name: self.system_fingerprint(name) for name in self.names if name not in self.model.names
            },
            "paused": self.roster.catalog.is_paused,
        }
        return summary | self.roster.status() | self.events.counts


class GeneratorDeployment(Deployment):
    """A language model, with its adapters."""

    model: ServedModel
    dispatcher: Dispatcher

    def __init__(self, setup: GeneratorSetup, open_link: OpenLink, resolver: Resolver) -> None:
        super().__init__(setup.model, {"prefill": setup.prefill, "decode": setup.decode}, open_link, resolver)
        worker_wait = setup.model.settings.worker_wait
        self.task = "generate"
        self.events = Events(self.metrics.traffic, self.tracing)
        self.versions = ModelVersions(setup.model, self.roster, setup.versions, worker_wait)
        self.dispatcher = Dispatcher(self.roster, self.events, self.versions.keeper, worker_wait)

    @property
    def names(self) -> Sequence[str]:
        return self.versions.choice.names

    def system_fingerprint(self, name: str) -> str | None:
        model, served = self.versions.choice.current(name), self.roster.served_fingerprint
        return model.system_fingerprint(served) if model and served else None

    async def run(self) -> None:
        await asyncio.gather(super().run(), self.versions.run())


class EncoderDeployment(Deployment):
    """An embedder or a reranker. Its prefill workers answer, so it has no decode workers."""

    model: PoolingModel
    events: EncoderEvents
    dispatcher: EncoderDispatcher

    def __init__(self, setup: EncoderSetup, open_link: OpenLink, resolver: Resolver) -> None:
        super().__init__(setup.model, {"prefill": setup.prefill}, open_link, resolver)
        self.task = "rerank" if setup.model.is_reranker else "embed"
        self.events = EncoderEvents(self.metrics.traffic, self.tracing)
        self.dispatcher = EncoderDispatcher(self.roster, self.events, setup.model.settings.worker_wait)

    @property
    def names(self) -> Sequence[str]:
        return self.model.names

    def system_fingerprint(self, name: str) -> str | None:
        served = self.roster.served_fingerprint
        return served and self.model.system_fingerprint(served)


def deploy(setup: ModelSetup, open_link: OpenLink, resolver: Resolver) -> Deployment:
    if isinstance(setup, GeneratorSetup):
        return GeneratorDeployment(setup, open_link, resolver)
    return EncoderDeployment(setup, open_link, resolver)
