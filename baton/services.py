"""`baton gateway`, `baton prefill` and `baton decode`. Each imports only the service that it runs."""

import argparse
from pathlib import Path

from baton import models
from baton.flags import read
from baton_decode.settings import DecodeSettings
from baton_engine.settings import EngineSettings, SourceSettings
from baton_gateway.settings import GatewaySettings
from baton_wire.settings import TransportSettings


def gateway(arguments: argparse.Namespace) -> None:
    settings, transport = read(GatewaySettings, arguments), read(TransportSettings, arguments)
    folder = models.without_weights(arguments.model, read(SourceSettings, arguments))

    from baton_gateway.main import run

    run(folder, arguments.model, arguments.prefill, arguments.decode, settings, transport)


def _runnable(model: str, engine: EngineSettings) -> Path:
    """Weights that are on disk already can be too large as well, and packing them would take minutes."""
    from baton_engine.preflight import check

    folder = models.with_weights(model, engine)
    check(folder, engine)
    return folder


def prefill(arguments: argparse.Namespace) -> None:
    engine, transport = read(EngineSettings, arguments), read(TransportSettings, arguments)
    folder = _runnable(arguments.model, engine)

    from baton_prefill.worker import run

    run(folder, arguments.listen, engine, transport)


def decode(arguments: argparse.Namespace) -> None:
    engine, transport = read(EngineSettings, arguments), read(TransportSettings, arguments)
    settings = read(DecodeSettings, arguments)
    folder = _runnable(arguments.model, engine)

    from baton_decode.worker import run

    run(folder, arguments.listen, engine, settings, transport)
