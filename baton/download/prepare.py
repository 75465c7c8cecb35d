"""`python -m baton.download.prepare MODEL...`: a private command that downloads and checks models.

Compose runs it before the services, so that a wrong MODEL stops `up`, and causes no restart loop.
"""

import argparse
import sys

from baton import cli
from baton.flags import read
from baton.logs import LogSettings, start_logging
from baton.serve import encoders, fine_tune, services
from baton_config.settings import StartupError
from baton_decode.settings import DecodeSettings
from baton_engine.loading import devices
from baton_engine.loading.preflight import check
from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings


def _prepare(arguments: argparse.Namespace) -> None:
    if encoders.find(arguments):
        encoders.gateway_model(arguments, encoders.download(arguments))
        return
    fine_tune.replace_by_base(arguments)
    engine = fine_tune.engine_settings(arguments)
    cards = devices.worker_cards(engine)
    speculation = read(DecodeSettings, arguments).speculation
    gateway = read(GatewaySettings, arguments)
    folder, draft = services.download(arguments.model, engine, cards, speculation, gateway)
    check(folder, engine, cards, draft)
    load_model(folder, arguments.model, gateway)


def main() -> None:
    try:
        arguments, _ = cli.parse(["serve", *sys.argv[1:]])
        start_logging("prepare", read(LogSettings, arguments))
        for each in arguments.models:
            _prepare(each)
    except StartupError as error:
        sys.exit(f"baton: {error}")


if __name__ == "__main__":
    main()
