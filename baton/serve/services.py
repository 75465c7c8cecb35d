"""`baton gateway`, `baton prefill` and `baton decode`. Each imports only the service that it runs."""

import argparse
from collections.abc import Sequence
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
from baton_wire.identity import Identity

if TYPE_CHECKING:
    from baton_engine.engine import Engine
    from baton_engine.loading.model_spec import Draft
    from baton_worker.endpoint import Endpoint


def gateway(arguments: argparse.Namespace) -> None:
    settings, transport = read(GatewaySettings, arguments), read(TransportSettings, arguments)
    folder = models.fetch_config(arguments.model, read(SourceSettings, arguments))

    from baton_gateway.main import run

    run(folder, arguments.model, arguments.prefill, arguments.decode, settings, transport)


def download(
    model: str,
    engine: EngineSettings,
    cards: Sequence[devices.Card],
    speculation: Speculation | None,
    gateway: GatewaySettings | None = None,
) -> tuple[Path, "Draft | None"]:
    """Download a model and its draft model. If they cannot run together, fail before fetching weights.

    With `gateway`, the tokenizer, the chat template and the sampling defaults must pass as well.
    """
    from baton_engine.loading import preflight
    from baton_engine.loading.model_spec import Draft

    draft = None
    if speculation:
        draft = Draft(
            models.fetch_config(speculation.model or model, speculation.applied_to(engine)), speculation
        )

    def check(folder: Path) -> None:
        preflight.check(folder, engine, cards, draft)
        if gateway:
            from baton_gateway.model import load_model

            load_model(folder, model, gateway)

    target = models.fetch_weights(model, engine, check)
    if speculation:
        models.fetch_weights(
            speculation.model or model,
            speculation.applied_to(engine),
            lambda _: preflight.check(target, engine, cards, draft),
        )
    return target, draft


def _start_worker(
    arguments: argparse.Namespace, speculation: Speculation | None = None
) -> tuple[Path, "Engine", "Endpoint"]:
    """Load the model and bind the socket. Returns only on rank 0: the other ranks enter the follower loop."""
    from baton_engine.loading import loader
    from baton_engine.loading.preflight import check
    from baton_worker.endpoint import Endpoint

    settings, transport = read(EngineSettings, arguments), read(TransportSettings, arguments)
    ranks.check(settings, transport)
    cards, is_follower = devices.worker_cards(settings), ranks.own_rank(settings) > 0
    folder, draft = download(arguments.model, settings, cards, None if is_follower else speculation)
    # Weights that are on disk already can be too large as well, and packing them would take minutes.
    settings = replace(settings, backend=check(folder, settings, cards, draft))
    if is_follower:
        loader.load(folder, *ranks.join(settings))
    endpoint = Endpoint(arguments.listen, transport, Identity.read(folder))
    return folder, loader.load(folder, *ranks.join(settings), draft=draft), endpoint


def prefill(arguments: argparse.Namespace) -> None:
    from baton_prefill.worker import PrefillWorker
    from baton_worker.main_loop import run_worker

    _, engine, endpoint = _start_worker(arguments)
    run_worker(PrefillWorker(engine, endpoint, read(TransportSettings, arguments)), endpoint)


def decode(arguments: argparse.Namespace) -> None:
    from baton_decode.grammar import GrammarCompiler
    from baton_decode.worker import DecodeWorker
    from baton_worker.main_loop import run_worker

    settings = read(DecodeSettings, arguments)
    folder, engine, endpoint = _start_worker(arguments, settings.speculation)
    grammars = GrammarCompiler(folder, engine.spec.config.vocabulary)
    run_worker(DecodeWorker(engine, endpoint, settings, grammars), endpoint)
