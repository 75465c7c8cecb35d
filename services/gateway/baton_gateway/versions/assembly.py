"""Puts together the parts that serve one model's adapters and updates."""

import asyncio
import logging

from baton_config.settings import StartupError
from baton_gateway.fleet.roster import Roster
from baton_gateway.model import ServedModel
from baton_gateway.versions.choice import ModelChoice
from baton_gateway.versions.keeper import VersionKeeper
from baton_gateway.versions.sources import Sources, VersionSetup
from baton_gateway.versions.updater import Updater

log = logging.getLogger(__name__)


class ModelVersions:
    def __init__(self, model: ServedModel, roster: Roster, setup: VersionSetup, worker_wait: float) -> None:
        """Copy the adapters that the flags name. It blocks, so call it before the gateway serves."""
        sources = Sources(model, setup)
        self.allows_updates = setup.allows_updates
        self.keeper = VersionKeeper(roster, sources.store)
        self.choice = ModelChoice(model, self.keeper, setup, worker_wait)
        self.updater = Updater(self.keeper, sources, worker_wait)
        self._paths = dict(setup.adapters)
        for name, path in setup.adapters.items():
            if name in model.names:
                raise StartupError(
                    f"{name} names both the model and an adapter. Give the adapter another name."
                )
            copy, notices = sources.copy_adapter(path)
            self.keeper.initial_adapters[name] = copy.digest
            self.keeper.adopt(copy)
            for notice in notices:
                log.warning("%s: %s", path, notice)

    async def run(self) -> None:
        """Keep the workers in step until cancelled. Raises `StartupError` if they refuse a flag's adapter."""
        await asyncio.gather(self.keeper.run(), self.updater.check_initial_adapters(self._paths))
