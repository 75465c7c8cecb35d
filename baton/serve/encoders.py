"""What the commands do for a MODEL that is an embedder or a reranker."""

import argparse
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from baton import model_flags
from baton.download.adapters import find_fine_tune
from baton.flags import flags_of, read
from baton_config.settings import StartupError, TransportSettings
from baton_engine.checkpoint import unapplied_files
from baton_engine.loading import restart
from baton_engine.pooling.settings import ENCODER_SETTINGS, PoolingSettings
from baton_engine.settings import EngineSettings, SourceSettings
from baton_gateway.settings import GatewaySettings

if TYPE_CHECKING:
    from baton_engine.pooling.task import TaskOptions
    from baton_gateway.pooling.model import PoolingModel

log = logging.getLogger(__name__)

EFFECTIVE_SETTINGS = ENCODER_SETTINGS | {
    "prefill_workers", "served_model_name", *(flag.field for flag in flags_of(PoolingSettings))
}  # fmt: skip


def _options(arguments: argparse.Namespace) -> "TaskOptions":
    from baton_engine.pooling.task import TaskOptions

    return TaskOptions.of(read(PoolingSettings, arguments))


def _source(arguments: argparse.Namespace) -> EngineSettings:
    return EngineSettings(**vars(read(SourceSettings, arguments)))


def find(arguments: argparse.Namespace) -> Path | None:
    """Return the folder of an encoder's config and tokenizer, or None if MODEL generates."""
    from baton.download import encoders

    if os.environ.get(restart.WEIGHTS):
        return None  # only a language model's weights are updated
    fine_tune = find_fine_tune(arguments.model, _source(arguments).revision)
    if fine_tune and fine_tune.base:
        return None
    source = replace(_source(arguments), applies_adapter=True)
    if folder := encoders.fetch_config_if_pooling(arguments.model, source, _options(arguments)):
        unapplied_files.refuse_adapter(folder)  # only a language model takes one
    return folder


def download(arguments: argparse.Namespace) -> Path:
    """Fetch the whole of a model that `find` has found."""
    from baton.download import encoders

    folder = encoders.fetch_if_pooling(arguments.model, read(EngineSettings, arguments), _options(arguments))
    assert folder
    return folder


def warn_of_idle_flags(arguments: argparse.Namespace, *groups: type) -> None:
    own = model_flags.given_for_one_model(
        arguments, [flag for flag in flags_of(*groups) if flag.field not in EFFECTIVE_SETTINGS]
    )
    for name in own:
        log.warning("%s has no effect on %s, which is an embedder or a reranker.", name, arguments.model)


def gateway_model(arguments: argparse.Namespace, folder: Path) -> "PoolingModel":
    from baton_gateway.pooling.model import PoolingModel

    if (settings := read(GatewaySettings, arguments)).lora_modules:
        raise StartupError(f"{arguments.model} is an embedder or a reranker, and takes no LoRA adapter.")
    return PoolingModel(
        folder, arguments.model, settings, _source(arguments), read(PoolingSettings, arguments)
    )


def run_worker(arguments: argparse.Namespace) -> None:
    from baton_engine.pooling import loader
    from baton_engine.pooling.spec import EncoderSpec
    from baton_prefill.encoder_worker import EncoderWorker
    from baton_worker import main_loop
    from baton_worker.endpoint import Endpoint

    settings, options, folder = read(EngineSettings, arguments), _options(arguments), download(arguments)
    identity = EncoderSpec.read(folder, settings, options).identity(folder)
    endpoint = Endpoint(arguments.listen, read(TransportSettings, arguments), identity)
    main_loop.run_worker(EncoderWorker(loader.load(folder, settings, options), endpoint), endpoint)
