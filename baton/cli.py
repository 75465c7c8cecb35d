"""The command line: which commands there are, and what each takes."""

import argparse
import difflib
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from baton import lifeline, services
from baton.flags import add_flags, argument_type, flags_of, read
from baton.logs import LogSettings, start_logging
from baton_decode.settings import DecodeSettings
from baton_engine.settings import EngineSettings
from baton_gateway.settings import GatewaySettings
from baton_wire.settings import StartupError, TransportSettings
from baton_wire.sockets import Address

log = logging.getLogger(__name__)

_MODEL_HELP = "a hub id or a folder"
_VARIABLES = "Each flag under a heading is also a variable: --log-level is BATON_LOG_LEVEL."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Leave out the usage, which would bury the message."""
        self.exit(2, f"{self.prog}: {message}\nSee `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="baton", description="Serve a language model. Same request, same answer.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    address = argument_type(Address.parse)

    def command(name: str, run: Callable[[argparse.Namespace], None], usage: str, summary: str) -> _Parser:
        child = commands.add_parser(
            name, help=summary, description=summary, usage=f"baton {name} {usage} [flags]",
            prog=f"baton {name}", epilog=_VARIABLES, allow_abbrev=False,
        )  # fmt: skip
        child.set_defaults(run=run)
        return child

    gateway = command(
        "gateway", services.gateway, "MODEL --prefill ADDRESS... --decode ADDRESS...", "run the HTTP API"
    )
    gateway.add_argument("model", metavar="MODEL", help=f"{_MODEL_HELP}; its weights are not needed")
    for role in ("prefill", "decode"):
        gateway.add_argument(
            f"--{role}", metavar="ADDRESS", type=address, nargs="+", action="extend", default=[],
            required=role == "decode", help=f"{role} workers; a name stands for every address behind it",
        )  # fmt: skip
    add_flags(gateway, "gateway", GatewaySettings)

    prefill = command("prefill", services.prefill, "MODEL", "run a worker that turns prompts into KV blocks")
    decode = command("decode", services.decode, "MODEL", "run a worker that generates tokens")
    for worker, default in ((prefill, "tcp://127.0.0.1:5601"), (decode, "tcp://127.0.0.1:5602")):
        worker.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
        worker.add_argument(
            "--listen", metavar="ADDRESS", type=address, default=default, help=f"(default: {default})"
        )
        add_flags(worker, "engine", EngineSettings)
    add_flags(decode, "decode", DecodeSettings)

    for service in (gateway, prefill, decode):
        add_flags(service, "transport and logs", TransportSettings, LogSettings)
    return parser


def _warn_of_misspelt_variables() -> None:
    groups = (GatewaySettings, EngineSettings, DecodeSettings, TransportSettings, LogSettings)
    known = [flag.variable for flag in flags_of(*groups)]
    for name in os.environ.keys() - known:
        if name.startswith("BATON_") and (near := difflib.get_close_matches(name, known, 1, 0.85)):
            log.warning("%s means nothing to Baton. Did you mean %s?", name, near[0])


def main(words: Sequence[str] | None = None) -> None:
    lifeline.die_with_parent()
    # numpy's BLAS would start a spinning thread a core, and nothing here uses it.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    try:
        arguments = build_parser().parse_args(words)
        start_logging(arguments.command, read(LogSettings, arguments))
        _warn_of_misspelt_variables()
        arguments.run(arguments)
    except StartupError as error:
        lifeline.report_fault(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
