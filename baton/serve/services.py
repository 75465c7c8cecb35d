"""`baton gateway`, `baton prefill` and `baton decode`. Each imports only the service that it runs."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from baton.download import models
from baton.flags import read
from baton.serve import ranks
from baton_config.settings import TransportSettings
from baton_decode.settings import DecodeSettings
from baton_engine.loading import devices
from baton_engine.settings import EngineSettings, SourceSettings, Speculation
from baton_gateway.settings import GatewaySettings

if TYPE_CHECKING:
    from baton_engine.engine import Engine
    from baton_engine.loading.model_spec import Draft


def gateway(arguments: argparse.Namespace) -> None:
    settings, transport = read(GatewaySettings, arguments), read(TransportSettings, arguments)
    folder = models.without_weights(arguments.model, read(SourceSettings, arguments))

    from baton_gateway.main import run

    run(folder, arguments.model, arguments.prefill, arguments.decode, settings, transport)


def download(
    model: str, engine: EngineSettings, cards: Sequence[devices.Card], speculation: Speculation | None
) -> tuple[Path, "Draft | None"]:
    """Fetch a model and its draft. If the two cannot run together, the weights of neither are fetched."""
    from baton_engine.loading.model_spec import Draft
    from baton_engine.loading.preflight import check

    if not speculation:
        return models.with_weights(model, engine, lambda folder: check(folder, engine, cards)), None
    draft_model, draft_settings = str(speculation.model), speculation.applied_to(engine)
    draft = Draft(models.without_weights(draft_model, draft_settings), speculation)
    target = models.with_weights(model, engine, lambda folder: check(folder, engine, cards, draft))
    models.with_weights(draft_model, draft_settings, lambda _: check(target, engine, cards, draft))
    return target, draft


def _loader(
    model: str, engine: EngineSettings, transport: TransportSettings, speculation: Speculation | None = None
) -> tuple[Path, Callable[[], "Engine"]]:
    """Only a worker's first rank gets an answer. The others follow it from here, until it ends."""
    from baton_engine.loading import loader
    from baton_engine.loading.preflight import check

    ranks.check(engine, transport)
    cards = devices.worker_cards(engine)
    folder, draft = download(model, engine, cards, None if ranks.own_rank(engine) else speculation)
    # Weights that are on disk already can be too large as well, and packing them would take minutes.
    engine = replace(engine, backend=check(folder, engine, cards, draft))
    if ranks.own_rank(engine):
        loader.load(folder, *ranks.join(engine))
    return folder, lambda: loader.load(folder, *ranks.join(engine), draft=draft)


def prefill(arguments: argparse.Namespace) -> None:
    engine, transport = read(EngineSettings, arguments), read(TransportSettings, arguments)
    folder, load = _loader(arguments.model, engine, transport)

    from baton_prefill.worker import run

    run(folder, arguments.listen, load, transport)


def decode(arguments: argparse.Namespace) -> None:
    engine, transport = read(EngineSettings, arguments), read(TransportSettings, arguments)
    settings = read(DecodeSettings, arguments)
    folder, load = _loader(arguments.model, engine, transport, settings.speculation)

    from baton_decode.worker import run

    run(folder, arguments.listen, load, settings, transport)
