"""`baton serve`: a gateway and its workers on this host."""

import argparse
import json
import shlex
import socket
from dataclasses import dataclass, replace
from pathlib import Path

from baton.flags import forward_flags, read
from baton.logs import LogSettings
from baton.remote import Remote, RemoteError
from baton.serve import gpus, ranks, services
from baton.serve.children import Child
from baton.serve.ports import free_ports
from baton.serve.supervisor import Supervisor, Worker, keep_running
from baton_config.settings import StartupError, TransportSettings, setting, whole_number
from baton_decode.settings import DecodeSettings
from baton_engine.loading import devices
from baton_engine.settings import EngineSettings, Speculation
from baton_gateway.settings import GatewaySettings
from baton_wire.messages import Heartbeat
from baton_wire.sockets import Address

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True)
class ServeSettings:
    prefill_workers: int | None = setting(
        None,
        "prefill processes; with none, decode prefills by itself (default: 1, or 0 if it would share a GPU)",
        parse=whole_number(0, 64),
    )
    decode_workers: int = setting(1, "decode processes", parse=whole_number(1, 64))

    def roles(self, cards: int, local_ranks: int) -> list[str]:
        prefills = self.prefill_workers
        if prefills is None:
            prefills = gpus.default_prefill_workers(self.decode_workers, cards, local_ranks)
        return ["prefill"] * prefills + ["decode"] * self.decode_workers


SERVE_GROUPS = (
    ServeSettings,
    GatewaySettings,
    EngineSettings,
    DecodeSettings,
    TransportSettings,
    LogSettings,
)


def serve(arguments: argparse.Namespace) -> None:
    counts, settings = read(ServeSettings, arguments), read(GatewaySettings, arguments)
    engine, transport = read(EngineSettings, arguments), read(TransportSettings, arguments)
    speculation = read(DecodeSettings, arguments).speculation  # a bad value should not wait for a download
    ranks.check(engine, transport)
    if not engine.node_rank:
        _check_port(settings)
    model = DEFAULT_MODEL if arguments.model is None else arguments.model
    name = settings.served_model_name or model
    folder, backend, cards = _prepare(model, engine, counts, None if engine.node_rank else speculation)
    arguments.backend = backend  # handed on, so that no worker chooses for itself, even when it is restarted
    roles = counts.roles(cards, engine.local_ranks)

    def start(role: str, words: list[str], seat: gpus.Seat, *groups: type) -> Child:
        flags, secrets = forward_flags(arguments, *groups, TransportSettings, LogSettings)
        # A seat's share of a GPU and its port replace the values that were given for the whole server.
        own = {flag.partition("=")[0] for flag in seat.flags}
        flags = [flag for flag in flags if flag.partition("=")[0] not in own]
        name = role if role == "gateway" else f"{role} worker"
        return Child(name, [role, *words, *flags, *seat.flags], secrets | seat.variables)

    ports = [port for port in free_ports(len(roles) + 1) if port != settings.port]
    places = [(role, Address("127.0.0.1", port)) for role, port in zip(roles, ports, strict=False)]
    wiring = [f"--{role}={address}" for role, address in places]
    seats = gpus.seats(len(roles), cards, engine.gpu_memory_utilization, engine.local_ranks)
    children = []
    for number, ((role, address), seat) in enumerate(zip(places, seats, strict=True)):
        groups = (EngineSettings, DecodeSettings) if role == "decode" else (EngineSettings,)
        if engine.nnodes > 1:
            seat.flags.append(f"--master-port={engine.master_port + number}")
        children.append(start(role, [str(folder), f"--listen={address}"], seat, *groups))
    if engine.node_rank:
        keep_running(children)
        return
    gateway = start(
        "gateway", [str(folder), f"--served-model-name={name}", *wiring], gpus.Seat([], {}), GatewaySettings
    )
    workers = [
        Worker(child, address, transport) for child, (_, address) in zip(children, places, strict=True)
    ]

    remote = Remote(_url(settings), next(iter(settings.api_key), None), timeout=2)
    Supervisor(gateway, workers, settings.drain_timeout).run(
        lambda: _has_all_workers(remote, len(workers)),
        lambda heartbeat: print(_welcome(name, settings, heartbeat), flush=True),
    )


def _prepare(
    model: str, engine: EngineSettings, counts: ServeSettings, speculation: Speculation | None
) -> tuple[Path, str, int]:
    """Fetch the model. Returns its folder, the back end of all the workers, and how many GPUs they have."""
    from baton_engine.loading.preflight import check

    visible = devices.find_cards(engine, in_child=True)
    workers = len(counts.roles(len(visible), engine.local_ranks))
    cards = visible[: min(workers, max(1, len(visible) // engine.local_ranks)) * engine.local_ranks]
    share = gpus.least_share(workers, len(cards), engine.gpu_memory_utilization, engine.local_ranks)
    engine = replace(engine, gpu_memory_utilization=share)
    folder, draft = services.download(model, engine, cards, speculation)
    if not cards:
        return folder, "cpu" if engine.backend == "auto" else engine.backend, 0
    backend = check(folder, engine, cards, draft)
    return folder, backend, len(visible) if backend == "triton" else 0


def _check_port(settings: GatewaySettings) -> None:
    """Find out before the download, and before another server there could be taken for this one."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        socket.create_server((settings.host, settings.port), family=family).close()
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StartupError(
            f"Cannot serve on {settings.host} port {settings.port}: {cause}. Change --port or --host."
        ) from None


def _url(settings: GatewaySettings) -> str:
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    return f"http://[{host}]:{settings.port}" if ":" in host else f"http://{host}:{settings.port}"


def _has_all_workers(remote: Remote, count: int) -> bool:
    try:
        return [worker["state"] for worker in remote.call("/status")["workers"]].count("ready") == count
    except RemoteError:
        return False


def _welcome(name: str, settings: GatewaySettings, heartbeat: Heartbeat) -> str:
    url = _url(settings)
    body = json.dumps({"model": name, "messages": [{"role": "user", "content": "Hello!"}]})
    key = ' -H "Authorization: Bearer $YOUR_KEY"' if settings.api_key else ""
    return (
        f"\nServing {name} at {url}/v1\n"
        f"The context holds {heartbeat.context_limit:,} tokens. Ctrl-C stops it. Try:\n\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(body)}\n"
    )
