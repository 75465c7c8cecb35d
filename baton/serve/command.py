"""`baton serve`: a gateway and its workers on this host."""

import argparse
import json
import shlex
import socket
from dataclasses import dataclass, replace
from pathlib import Path

from baton.download.adapters import fetch_adapter
from baton.flags import forward_flags, read
from baton.logs import LogSettings
from baton.remote import Remote
from baton.serve import fine_tune, gpus, ranks, services
from baton.serve.children import Child
from baton.serve.ports import free_ports
from baton.serve.supervisor import SupervisedWorker, Supervisor, keep_ranks_running
from baton_config.settings import StartupError, TransportSettings, UpdateSettings, setting, whole_number
from baton_decode.settings import DecodeSettings
from baton_engine.loading import devices
from baton_engine.settings import EngineSettings, LoraSettings, SourceSettings, Speculation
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


_SHARED_GROUPS = (UpdateSettings, TransportSettings, LogSettings)  # which every child gets
SERVE_GROUPS = (ServeSettings, GatewaySettings, EngineSettings, LoraSettings, DecodeSettings, *_SHARED_GROUPS)


def serve(arguments: argparse.Namespace) -> None:
    counts, settings = read(ServeSettings, arguments), read(GatewaySettings, arguments)
    engine, transport = read(EngineSettings, arguments), read(TransportSettings, arguments)
    speculation = read(DecodeSettings, arguments).speculation  # now, so that a bad value fails at once
    ranks.check(engine, transport)
    if not engine.node_rank:
        _check_port(settings)
    arguments.model = DEFAULT_MODEL if arguments.model is None else arguments.model
    names = settings.served_model_name or (arguments.model,)
    adapter = fine_tune.replace_by_base(arguments)
    if settings.lora_modules:
        arguments.enable_lora = True
        for path in () if engine.node_rank else settings.adapter_paths.values():
            fetch_adapter(path)  # so that a wrong one fails before the model is downloaded
    engine = fine_tune.engine_settings(arguments)
    speculation = None if engine.node_rank else speculation
    folder, backend, cards = _prepare(arguments.model, engine, counts, speculation, settings)
    arguments.backend = backend  # forwarded, so that no worker chooses for itself, even after a restart
    roles = counts.roles(cards, engine.local_ranks)
    arguments.workers_per_host = engine.workers_per_host or len(roles)

    def start(role: str, words: list[str], own: gpus.GpuAssignment, *groups: type) -> Child:
        flags, secrets = forward_flags(arguments, *groups, *_SHARED_GROUPS)
        # A worker's own share of a GPU and its own port replace the values given for the whole server.
        replaced = {flag.partition("=")[0] for flag in own.flags}
        flags = [flag for flag in flags if flag.partition("=")[0] not in replaced]
        name = role if role == "gateway" else f"{role} worker"
        model = adapter.folder if adapter and role == "gateway" else folder
        return Child(name, [role, str(model), *words, *flags, *own.flags], secrets | own.variables)

    ports = [port for port in free_ports(len(roles) + 1) if port != settings.port]
    assignments = gpus.assign_gpus(len(roles), cards, engine.gpu_memory_utilization, engine.local_ranks)
    arguments.served_model_name = [json.dumps(names)]  # the gateway gets a folder, and not MODEL as typed
    children, gateway_words = {}, []
    for number, (role, assignment) in enumerate(zip(roles, assignments, strict=True)):
        address = Address("127.0.0.1", ports[number])
        groups = (EngineSettings, LoraSettings, *((DecodeSettings,) if role == "decode" else ()))
        if engine.nnodes > 1:
            assignment.flags.append(f"--master-port={engine.master_port + number}")
        children[address] = start(role, [f"--listen={address}"], assignment, *groups)
        gateway_words.append(f"--{role}={address}")
    if engine.node_rank:
        keep_ranks_running(list(children.values()))
    gateway = start("gateway", gateway_words, gpus.GpuAssignment([], {}), GatewaySettings, SourceSettings)
    workers = [SupervisedWorker(child, address, transport) for address, child in children.items()]
    remote = Remote(_url(settings), next(iter(settings.api_key), None), timeout=2)

    def is_serving() -> bool:
        status = remote.status()
        num_ready = sum(each["state"] == "ready" for each in status.get("workers", ()))
        return num_ready == len(workers) and all(status["adapters"].values())

    Supervisor(gateway, workers, settings.drain_timeout).run(
        is_serving,
        lambda heartbeat: print(_welcome(names[0], settings, heartbeat), flush=True),
    )


def _prepare(
    model: str,
    engine: EngineSettings,
    counts: ServeSettings,
    speculation: Speculation | None,
    gateway: GatewaySettings,
) -> tuple[Path, str, int]:
    """Download the model. Return its folder, the back end for all the workers, and how many GPUs to use."""
    from baton_engine.loading.preflight import check

    visible = devices.find_cards(engine, in_child=True)
    workers = len(counts.roles(len(visible), engine.local_ranks))
    cards = visible[: min(workers, max(1, len(visible) // engine.local_ranks)) * engine.local_ranks]
    share = gpus.min_memory_share(workers, len(cards), engine.gpu_memory_utilization, engine.local_ranks)
    engine = replace(
        engine, gpu_memory_utilization=share, workers_per_host=engine.workers_per_host or workers
    )
    folder, draft = services.download(
        model, engine, cards, speculation, None if engine.node_rank else gateway
    )
    if not cards:
        return folder, "cpu" if engine.backend == "auto" else engine.backend, 0
    backend = check(folder, engine, cards, draft)
    return folder, backend, len(visible) if backend == "triton" else 0


def _check_port(settings: GatewaySettings) -> None:
    """Fail on a port in use before the download, and before its server could be mistaken for this one."""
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
