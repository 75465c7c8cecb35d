"""`baton gateway`, `baton prefill` and `baton decode`. Each imports only the service that it runs."""

import argparse
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from baton.download import adapters, models
from baton.flags import read
from baton.serve import encoders, fine_tune, ranks
from baton_config.settings import StartupError, TransportSettings, UpdateSettings
from baton_decode.settings import DecodeSettings
from baton_engine.loading import devices, restart
from baton_engine.settings import EngineSettings, SourceSettings, Speculation
from baton_gateway.settings import GatewaySettings
from baton_wire.identity import Identity
from baton_wire.versions.store import Store

if TYPE_CHECKING:
    from baton.serve.model_source import WorkerModel
    from baton_engine.engine import Engine
    from baton_engine.loading.model_spec import Draft
    from baton_gateway.deployment import ModelSetup
    from baton_worker.endpoint import Endpoint

log = logging.getLogger(__name__)


def gateway(arguments: argparse.Namespace) -> None:
    settings, transport = read(GatewaySettings, arguments), read(TransportSettings, arguments)
    setups = list(map(_model_setup, arguments.models))

    from baton_gateway.main import run

    run(setups, settings, transport)


def _model_setup(arguments: argparse.Namespace) -> "ModelSetup":
    from baton_gateway.deployment import EncoderSetup, GeneratorSetup
    from baton_gateway.model import load_model
    from baton_gateway.versions.sources import VersionSetup

    settings = read(GatewaySettings, arguments)
    if not (arguments.prefill or arguments.decode):
        raise StartupError(
            f"{arguments.model} has no workers. These are required: --decode for a language model, and "
            "--prefill for an embedder or a reranker. Any but the first model's go after --for MODEL."
        )
    if folder := encoders.find(arguments):
        if not arguments.prefill:
            raise StartupError(f"{arguments.model} runs on prefill workers alone. Give them with --prefill.")
        if arguments.decode:
            log.warning("--decode has no effect on %s, which needs no decode worker.", arguments.model)
        return EncoderSetup(encoders.gateway_model(arguments, folder), arguments.prefill)
    if not arguments.decode:
        raise StartupError(f"{arguments.model} is a language model, so it needs workers under --decode.")
    paths, default_adapter = settings.adapter_paths, None
    names = settings.served_model_name or (arguments.model,)
    if adapter := fine_tune.replace_by_base(arguments):
        paths, default_adapter = dict.fromkeys(names, str(adapter.folder)) | paths, names[0]
        own_template = adapter.folder / "chat_template.jinja"  # the one that it was trained with
        template = settings.chat_template or (str(own_template) if own_template.is_file() else None)
        base_name = adapter.base or f"{names[0]}-base"
        settings = replace(settings, served_model_name=(base_name,), chat_template=template)
    source = replace(read(SourceSettings, arguments), applies_adapter="applies_adapter" in arguments)
    folder = models.fetch_config(arguments.model, source)
    allows_updates = read(UpdateSettings, arguments).allow_runtime_updates
    setup = VersionSetup(
        source.cache_folder, folder, allows_updates, adapters.fetch_adapter, paths, default_adapter
    )
    model = load_model(folder, arguments.model, settings)
    return GeneratorSetup(model, arguments.prefill, arguments.decode, setup)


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
) -> tuple[Path, "WorkerModel", "Endpoint"]:
    """Find the model and bind the socket. Returns only on rank 0: the other ranks enter the follower loop."""
    from baton.serve.model_source import WorkerModel
    from baton_engine.loading import loader
    from baton_engine.loading.preflight import check
    from baton_worker.endpoint import Endpoint

    copy = Store(read(SourceSettings, arguments).cache_folder).hold(os.environ.pop(restart.WEIGHTS, ""))
    if copy is None:
        fine_tune.replace_by_base(arguments)
    settings, transport = fine_tune.engine_settings(arguments), read(TransportSettings, arguments)
    cards, is_follower = devices.worker_cards(settings), ranks.own_rank(settings) > 0
    model = str(copy.folder) if copy else arguments.model
    folder, draft = download(model, settings, cards, None if is_follower else speculation)
    # Weights that are on disk already can be too large as well, and packing them would take minutes.
    settings = replace(settings, backend=check(folder, settings, cards, draft))
    if is_follower:
        loader.load(folder, *ranks.join(settings))
    endpoint = Endpoint(arguments.listen, transport, Identity.read(folder))
    return folder, WorkerModel(arguments, settings, copy or folder, draft), endpoint


def _runs_encoder(arguments: argparse.Namespace) -> bool:
    # A bad flag must fail before anything is downloaded.
    ranks.check(fine_tune.engine_settings(arguments), read(TransportSettings, arguments))
    return encoders.find(arguments) is not None


def prefill(arguments: argparse.Namespace) -> None:
    from baton_prefill.worker import PrefillWorker
    from baton_worker.main_loop import run_worker
    from baton_worker.versions.worker import VersionedWorker

    if _runs_encoder(arguments):
        encoders.run_worker(arguments)
        return
    _, model, endpoint = _start_worker(arguments)
    new_worker = partial(PrefillWorker, endpoint=endpoint, transport=read(TransportSettings, arguments))
    run_worker(VersionedWorker("prefill", model, endpoint, new_worker), endpoint)


def decode(arguments: argparse.Namespace) -> None:
    from baton_decode.grammar import GrammarCompiler
    from baton_decode.worker import DecodeWorker
    from baton_worker.main_loop import run_worker
    from baton_worker.versions.worker import VersionedWorker

    settings = read(DecodeSettings, arguments)
    if _runs_encoder(arguments):
        raise StartupError(
            f"{arguments.model} embeds or reranks, and has no decode worker. Run `baton prefill`."
        )
    folder, model, endpoint = _start_worker(arguments, settings.speculation)
    grammars = cache(partial(GrammarCompiler, folder))  # one for all the versions

    def new_worker(engine: "Engine") -> DecodeWorker:
        return DecodeWorker(engine, endpoint, settings, grammars(engine.spec.config.vocabulary))

    run_worker(VersionedWorker("decode", model, endpoint, new_worker), endpoint)
