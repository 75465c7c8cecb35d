"""`baton serve`: a gateway and its workers on this host."""

import argparse
import json
import shlex
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from baton import model_flags
from baton.download.adapters import fetch_adapter
from baton.flags import forward_flags, read
from baton.logs import LogSettings
from baton.remote import Remote
from baton.serve import encoders, fine_tune, gpus, ranks, services
from baton.serve.children import Child
from baton.serve.ports import free_ports
from baton.serve.supervisor import SupervisedWorker, Supervisor, keep_ranks_running
from baton_config.settings import StartupError, TransportSettings, UpdateSettings, setting, whole_number
from baton_decode.settings import DecodeSettings
from baton_engine.loading import devices
from baton_engine.pooling.settings import PoolingSettings
from baton_engine.settings import EngineSettings, LoraSettings, SourceSettings, Speculation
from baton_gateway.settings import GatewaySettings
from baton_wire.sockets import Address

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_EXAMPLES: Mapping[str, tuple[str, Mapping[str, object]]] = {
    "generate": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}),
    "embed": ("/v1/embeddings", {"input": "Hello!"}),
    "rerank": ("/v1/rerank", {"query": "What is the capital of France?", "documents": ["Oslo.", "Paris."]}),
}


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


_SHARED_GROUPS = (PoolingSettings, UpdateSettings, TransportSettings, LogSettings)  # which every child gets
_GATEWAY_GROUPS = (GatewaySettings, SourceSettings, *_SHARED_GROUPS)
SERVE_GROUPS = (ServeSettings, GatewaySettings, EngineSettings, LoraSettings, DecodeSettings, *_SHARED_GROUPS)


class _LocalModel(NamedTuple):
    """A model that has been downloaded and checked, and the workers to start for it."""

    arguments: argparse.Namespace
    folder: Path
    gateway_folder: Path  # an adapter's, if MODEL is one
    workers: list[tuple[str, gpus.GpuAssignment]]  # each one's role, and its share of the GPUs

    @property
    def name(self) -> str:
        return read(GatewaySettings, self.arguments).served_model_name[0]


def serve(arguments: argparse.Namespace) -> None:
    settings, transport = read(GatewaySettings, arguments), read(TransportSettings, arguments)
    _check_flags(arguments.models, transport)
    is_follower = read(EngineSettings, arguments).node_rank > 0
    if not is_follower:
        _check_port(settings)
    models = _prepare_all(arguments.models)
    children, gateway_words = _start_workers(models, settings.port)
    if is_follower:
        keep_ranks_running(list(children.values()))
    _, secrets = forward_flags(arguments, *_GATEWAY_GROUPS)
    gateway = Child("gateway", ["gateway", *gateway_words], secrets)
    workers = [SupervisedWorker(child, address, transport) for address, child in children.items()]
    remote = Remote(_url(settings), next(iter(settings.api_key), None), timeout=2)
    served: list[Any] = []

    def is_serving() -> bool:
        served[:] = remote.status().get("models", ())
        num_ready = sum(worker["state"] == "ready" for model in served for worker in model["workers"])
        return num_ready == len(workers) and all(all(model["adapters"].values()) for model in served)

    names = [model.name for model in models]
    supervisor = Supervisor(gateway, workers, settings.drain_timeout, has_several_models=len(models) > 1)
    supervisor.run(is_serving, lambda: print(_welcome(names, served, settings), flush=True))


def _check_flags(models: Sequence[argparse.Namespace], transport: TransportSettings) -> None:
    """Fail on a bad value now, and not in a child after the download."""
    for each in models:
        read(DecodeSettings, each).speculation  # noqa: B018 (the property checks its flags)
        ranks.check(engine := read(EngineSettings, each), transport)
        if engine.nnodes > 1 and len(models) > 1:
            raise StartupError(
                "With --nnodes, `baton serve` takes one MODEL. Join models with `baton gateway`."
            )


def _start_workers(models: Sequence[_LocalModel], http_port: int) -> tuple[dict[Address, Child], list[str]]:
    """Start every model's workers. Also return the arguments of a gateway for them."""
    ports = [
        port for port in free_ports(sum(len(model.workers) for model in models) + 1) if port != http_port
    ]
    children: dict[Address, Child] = {}
    gateway_flags = []
    for model in models:
        engine = read(EngineSettings, model.arguments)
        flags, _ = forward_flags(model.arguments, *_GATEWAY_GROUPS)
        for role, assignment in model.workers:
            address = Address("127.0.0.1", ports[len(children)])
            if engine.nnodes > 1:
                assignment.flags.append(f"--master-port={engine.master_port + len(children)}")
            name = f"{role} worker" + (f" of {model.name}" if len(models) > 1 else "")
            children[address] = _start_worker(name, model, role, address, assignment)
            flags.append(f"--{role}={address}")
        gateway_flags.append((str(model.gateway_folder), flags))
    return children, model_flags.as_words(gateway_flags)


def _start_worker(
    name: str, model: _LocalModel, role: str, address: Address, own: gpus.GpuAssignment
) -> Child:
    groups = (EngineSettings, LoraSettings, *((DecodeSettings,) if role == "decode" else ()))
    flags, secrets = forward_flags(model.arguments, *groups, *_SHARED_GROUPS)
    # A worker's own share of a GPU and its own port replace the values given for the whole model.
    replaced = {flag.partition("=")[0] for flag in own.flags}
    flags = [flag for flag in flags if flag.partition("=")[0] not in replaced]
    unset = dict.fromkeys(getattr(model.arguments, "hidden_variables", ()), "")
    words = [role, str(model.folder), f"--listen={address}", *flags, *own.flags]
    return Child(name, words, unset | secrets | own.variables)


def _prepare_all(models: Sequence[argparse.Namespace]) -> list[_LocalModel]:
    """Find every model before any weights are downloaded, so that a wrong name fails at once."""
    generators = [each for each in models if not encoders.find(each)]
    num_cpu_workers = sum(len(read(ServeSettings, each).roles(0, 1)) for each in generators)
    for each in models:  # the gateway gets folders, and not each MODEL as typed
        each.served_model_name = [json.dumps(read(GatewaySettings, each).served_model_name or [each.model])]
    for each in generators if len(generators) > 1 else ():
        engine = read(EngineSettings, each)
        each.workers_per_host = engine.workers_per_host or num_cpu_workers
        if each.gpu_memory_utilization is None:
            each.gpu_memory_utilization = f"{engine.gpu_memory_utilization / len(generators):.6f}"
    return [
        _prepare_generator(each) if any(each is other for other in generators) else _prepare_encoder(each)
        for each in models
    ]


def _prepare_encoder(arguments: argparse.Namespace) -> _LocalModel:
    encoders.warn_of_idle_flags(arguments, *SERVE_GROUPS)
    if (count := read(ServeSettings, arguments).prefill_workers) == 0:
        raise StartupError(f"{arguments.model} runs on prefill workers, so --prefill-workers cannot be 0.")
    encoders.gateway_model(arguments, folder := encoders.download(arguments))
    return _LocalModel(arguments, folder, folder, [("prefill", gpus.GpuAssignment([], {}))] * (count or 1))


def _prepare_generator(arguments: argparse.Namespace) -> _LocalModel:
    counts, settings = read(ServeSettings, arguments), read(GatewaySettings, arguments)
    is_follower = read(EngineSettings, arguments).node_rank > 0
    adapter = fine_tune.replace_by_base(arguments)
    if settings.lora_modules:
        arguments.enable_lora = True
        for path in () if is_follower else settings.adapter_paths.values():
            fetch_adapter(path)  # so that a wrong one fails before the model is downloaded
    engine = fine_tune.engine_settings(arguments)
    speculation = None if is_follower else read(DecodeSettings, arguments).speculation
    folder, backend, cards = _download(arguments.model, engine, counts, speculation, settings)
    arguments.backend = backend  # forwarded, so that no worker chooses for itself, even after a restart
    roles = counts.roles(cards, engine.local_ranks)
    arguments.workers_per_host = engine.workers_per_host or len(roles)
    assignments = gpus.assign_gpus(len(roles), cards, engine.gpu_memory_utilization, engine.local_ranks)
    workers = list(zip(roles, assignments, strict=True))
    return _LocalModel(arguments, folder, adapter.folder if adapter else folder, workers)


def _download(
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


def _welcome(names: Sequence[str], models: Sequence[Any], settings: GatewaySettings) -> str:
    """Describe the server. `models` are the entries of its `/status`."""
    url, key = _url(settings), ' -H "Authorization: Bearer $YOUR_KEY"' if settings.api_key else ""
    lines, examples = [""], []
    for name, model in zip(names, models, strict=True):
        path, fields = _EXAMPLES[model["task"]]
        lines.append(f"Serving {name} at {url}/v1")
        lines.append(f"The context holds {model['workers'][-1]['context_limit']:,} tokens.")
        examples.append(
            f"  curl {url}{path} -H 'Content-Type: application/json'{key} \\\n"
            f"    -d {shlex.quote(json.dumps({'model': name, **fields}))}\n"
        )
    return "\n".join(lines) + " Ctrl-C stops it. Try:\n\n" + "\n".join(examples)
