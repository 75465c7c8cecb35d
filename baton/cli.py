"""The `baton` command: its subcommands, their arguments, and the entry point."""

import argparse
import difflib
import logging
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NoReturn

from baton import model_flags
from baton.batch.command import run_batch
from baton.cache import run_cache
from baton.flags import LastValueWins, add_flags, argument_type, flags_of, read, split_multiple_values
from baton.logs import LogSettings, start_logging
from baton.ping import run_ping
from baton.remote import RemoteError, RemoteSettings, server_url
from baton.serve import lifeline, services
from baton.serve.command import DEFAULT_MODEL, SERVE_GROUPS, ServeSettings, serve
from baton.status import run_status
from baton.verify.command import run_verify
from baton.vllm import command_line
from baton_config.settings import StartupError, TransportSettings, UpdateSettings, whole_number
from baton_config.version import VERSION
from baton_decode.settings import DecodeSettings
from baton_engine.loading.restart import ModelChangedError
from baton_engine.pooling.settings import PoolingSettings
from baton_engine.settings import EngineSettings, LoraSettings, SourceSettings
from baton_gateway.settings import GatewaySettings
from baton_wire.sockets import Address

log = logging.getLogger(__name__)

_BATCH_FLAGS = ("-i", "--input-file", "-o", "--output-file", "--keep-fingerprint")
_SEVERAL_MODELS = ("serve", "run-batch", "gateway")
_ONE_VALUE = "A flag takes one value here, and every MODEL comes before the flags."
_DEFAULT_URL = "http://127.0.0.1:8000"
_MODEL_HELP = "a hub id or a folder of a model or a LoRA adapter, FILE.gguf, or owner/name:Q4_K_M"
_EPILOG = "Each flag under a heading is also a variable: --log-level is BATON_LOG_LEVEL."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Exit with the message alone. argparse would bury it under the usage."""
        self.exit(2, f"{self.prog}: {message}\nSee `{self.prog} --help`.\n")


@cache
def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="baton", description="Serve a language model. Same request, same answer.")
    parser.add_argument("--version", action="version", version=f"baton {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    address = argument_type(Address.parse)

    def command(name: str, run: Callable[[argparse.Namespace], None], usage: str, summary: str) -> _Parser:
        child = commands.add_parser(
            name, help=summary, description=summary, usage=f"baton {name} {usage} [flags]",
            prog=f"baton {name}", epilog=_EPILOG, allow_abbrev=False,
        )  # fmt: skip
        child.register("action", None, LastValueWins)
        child.set_defaults(run=run)
        return child

    server = command("serve", serve, "[MODEL...]", "run a gateway and its workers on this host")
    server.add_argument("model", metavar="MODEL", nargs="?", help=f"{_MODEL_HELP} (default: {DEFAULT_MODEL})")
    batch = command(
        "run-batch", run_batch, "MODEL... -i IN -o OUT", "answer a file of requests, and resume if run again"
    )
    batch.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    batch.add_argument("-i", "--input-file", metavar="IN", type=Path, help="OpenAI's batch file")
    batch.add_argument("-o", "--output-file", metavar="OUT", type=Path, help="for the results")
    batch.add_argument(
        "--keep-fingerprint", metavar="FINGERPRINT", action="append", default=[],
        help="resume although OUT has rows with this other fingerprint; may be repeated",
    )  # fmt: skip
    for each in (server, batch):
        add_flags(each, "workers", ServeSettings)
        add_flags(each, "gateway", GatewaySettings)
        add_flags(each, "engine", EngineSettings)
        add_flags(each, "adapters and updates", LoraSettings, UpdateSettings)
        add_flags(each, "embedders and rerankers", PoolingSettings)
        add_flags(each, "decode", DecodeSettings)

    gateway = command(
        "gateway", services.gateway, "MODEL... --prefill ADDRESS... --decode ADDRESS...", "run the HTTP API"
    )
    gateway.add_argument("model", metavar="MODEL", help=f"{_MODEL_HELP}; safetensors are not needed")
    for role in ("prefill", "decode"):
        gateway.add_argument(
            f"--{role}", metavar="ADDRESS", type=address, nargs="+", action="extend", default=[],
            help=f"{role} workers; a name stands for every address behind it",
        )  # fmt: skip
    add_flags(gateway, "gateway", GatewaySettings, SourceSettings, UpdateSettings, PoolingSettings)
    for each in (server, batch, gateway):
        each.add_argument("other_models", metavar="MODEL...", nargs="*", help="more models, on the same port")
        each.add_argument(
            model_flags.FOR, metavar="MODEL", help="the flags after this are for MODEL, and not for the first"
        )

    prefill = command(
        "prefill", services.prefill, "MODEL", "run a worker that computes KV blocks, or embeds or reranks"
    )
    decode = command("decode", services.decode, "MODEL", "run a worker that generates tokens")
    for worker, default in ((prefill, "tcp://127.0.0.1:5601"), (decode, "tcp://127.0.0.1:5602")):
        worker.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
        worker.add_argument(
            "--listen", metavar="ADDRESS", type=address, default=default, help=f"(default: {default})"
        )
        add_flags(worker, "engine", EngineSettings)
        add_flags(worker, "adapters and updates", LoraSettings, UpdateSettings)
        add_flags(worker, "embedders and rerankers", PoolingSettings)
    add_flags(decode, "decode", DecodeSettings)

    for service in (server, batch, gateway, prefill, decode):
        add_flags(service, "transport and logs", TransportSettings, LogSettings)

    url = argument_type(server_url)
    status = command("status", run_status, "[URL]", "show a gateway's workers, and where they differ")
    status.add_argument(
        "url", metavar="URL", type=url, nargs="?", default=_DEFAULT_URL, help="(default: %(default)s)"
    )
    verify = command("verify", run_verify, "URL", "check any OpenAI-compatible server for six known faults")
    verify.add_argument("url", metavar="URL", type=url, help=f"such as {_DEFAULT_URL}")
    verify.add_argument("--model", help="which of the server's models (default: its first)")
    verify.add_argument(
        "--boundary", metavar="TOKENS", type=argument_type(whole_number(2, 2**20)), default=4096,
        help="length to cross: the model's original_max_position_embeddings (default: %(default)s)",
    )  # fmt: skip
    add_mode = partial(verify.add_mutually_exclusive_group().add_argument, metavar="FILE", type=Path)
    add_mode("--save", help="instead, write some of its answers to a file")
    add_mode("--against", help="instead, check that it gives those answers")
    for client in (status, verify):
        add_flags(client, "access and logs", RemoteSettings, LogSettings)

    ping = command("ping", run_ping, "ADDRESS", "exit with 0 if a worker has loaded its model and answers")
    ping.add_argument("address", metavar="ADDRESS", type=address, help="such as tcp://127.0.0.1:5602")
    add_flags(ping, "transport and logs", TransportSettings, LogSettings)

    pruning = command("cache", run_cache, "[prune]", "list what --cache-dir holds, or remove what is unused")
    pruning.add_argument("action", nargs="?", choices=["prune"], help="remove what no running worker uses")
    pruning.add_argument("--cache-dir", metavar="DIR", help="(default: BATON_CACHE_DIR, or ~/.cache/baton)")
    add_flags(pruning, "logs", LogSettings)
    return parser


def parse(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Parse a command line, which may be vLLM's. Also return notices about flags that have no effect.

    For the commands that take several models, `models` has the arguments of each.
    """
    command, *rest = words or ["--help"]
    if command not in _SEVERAL_MODELS:
        return _parse_one(command, rest)
    rest, sections = model_flags.split_sections(rest)
    leading, notices = _parse_one(command, rest)
    leading.model = DEFAULT_MODEL if leading.model is None else leading.model
    model_flags.check_names(names := [leading.model, *leading.other_models], sections)
    own, flags = [], list(flags_of(*SERVE_GROUPS))
    for name in names:
        arguments, more = _parse_one(command, [name, *sections.get(name, ())])
        if arguments.other_models:
            raise StartupError(f"Remove {shlex.join(arguments.other_models)}. {_ONE_VALUE}")
        own.append(arguments)
        notices += more
    models = model_flags.combine(leading, own, flags)
    models[0].models = models
    return models[0], list(dict.fromkeys(notices + model_flags.notices(leading, flags)))


def _parse_one(command: str, rest: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    notices: list[str] = []
    if command in _SEVERAL_MODELS:
        rest = split_multiple_values(command_line.without_launcher(rest), flags_of(*SERVE_GROUPS))
    if command in ("serve", "run-batch"):
        other_flags = ("-h", "--help", *(_BATCH_FLAGS if command == "run-batch" else ()))
        rest, notices = command_line.translate(rest, flags_of(*SERVE_GROUPS), other_flags)
    arguments, extra = build_parser().parse_known_args([command, *rest])
    if extra:
        hint = "" if extra[0].startswith("-") else f" {_ONE_VALUE}"
        raise StartupError(f"Remove {shlex.join(extra)}.{hint} See `baton {arguments.command} --help`.")
    return arguments, list(dict.fromkeys(notices + getattr(arguments, "notices", [])))


def _warn_of_misspelt_variables() -> None:
    known = [flag.variable for flag in flags_of(*SERVE_GROUPS)]
    for name in os.environ.keys() - known:
        if name.startswith("BATON_") and (near := difflib.get_close_matches(name, known, 1, 0.85)):
            log.warning("%s means nothing to Baton. Did you mean %s?", name, near[0])


def main(words: Sequence[str] | None = None) -> None:
    lifeline.die_with_parent()
    # numpy's BLAS would start a spinning thread on each core, and Baton does not use it.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    try:
        arguments, notices = parse(sys.argv[1:] if words is None else words)
        start_logging(arguments.command, read(LogSettings, arguments))
        for notice in notices:
            log.warning(notice)
        _warn_of_misspelt_variables()
        arguments.run(arguments)
    except (StartupError, RemoteError) as error:
        lifeline.report_fault(str(error))
        sys.exit(lifeline.MODEL_CHANGED if isinstance(error, ModelChangedError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
