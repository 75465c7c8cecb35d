"""The routes by which an operator or a trainer changes what a running server serves."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Annotated, Any, ClassVar

from aiohttp import web
from msgspec import Meta

from baton_gateway.api.body import B, Body
from baton_gateway.api.directory import Directory
from baton_gateway.api.foreign_fields import NeutralValues
from baton_gateway.api.http_io import HttpIo, json_response
from baton_gateway.api.middleware.tenants import require_operator
from baton_gateway.api.openapi import HttpRoute
from baton_gateway.deployment import GeneratorDeployment
from baton_gateway.errors import ApiError, invalid, quoted

Name = Annotated[str, Meta(min_length=1, max_length=256)]
Location = Annotated[str, Meta(min_length=1, max_length=4096)]
Json = dict[str, Any]

# Trainers call these on a vLLM server to send it whole weights over NCCL, or to borrow its GPU.
NCCL_ROUTES = (
    "/init_weight_transfer_engine", "/start_weight_update", "/update_weights", "/finish_weight_update",
    "/init_communicator", "/update_named_param", "/close_communicator", "/collective_rpc", "/get_world_size",
    "/sleep", "/wake_up",
)  # fmt: skip


async def refuse_nccl_route(request: web.Request) -> web.Response:
    message = (
        f"Baton does not support {request.path}: it takes no weights over NCCL, and shares no GPU with a "
        "trainer. Train a LoRA adapter against --enable-lora, or use /update_weights_from_disk."
    )
    raise invalid(None, message, "unsupported_route")


class LoadAdapterBody(Body, kw_only=True):
    REFUSED: ClassVar[NeutralValues] = {"is_3d_lora_weight": (False,)}

    lora_name: Name
    lora_path: Location
    load_inplace: bool = False


class UnloadAdapterBody(Body, kw_only=True):
    IGNORED: ClassVar[frozenset[str]] = frozenset({"lora_int_id"})

    lora_name: Name


class UpdateWeightsBody(Body, kw_only=True):
    REFUSED: ClassVar[NeutralValues] = {
        "load_format": ("auto", "safetensors"),
        "abort_all_requests": (False,),
        "keep_pause": (False,),
    }
    IGNORED: ClassVar[frozenset[str]] = frozenset(
        {"flush_cache", "recapture_cuda_graph", "torch_empty_cache"}
    )

    model_path: Location


class UpdateRoutes:
    """Each acts on the language model that `model` names, in the body or the URL, or else on the first."""

    def __init__(self, directory: Directory, io: HttpIo) -> None:
        self._directory = directory
        self._io = io
        self._updates = {
            each: _Updates(each, directory) for each in directory if isinstance(each, GeneratorDeployment)
        }
        with_body, plain = self._route_with_body, self._route
        self.routes = [
            with_body("/v1/load_lora_adapter", "Load or replace an adapter", LoadAdapterBody, _Updates.load),
            with_body("/v1/unload_lora_adapter", "Unload an adapter", UnloadAdapterBody, _Updates.unload),
            with_body(
                "/update_weights_from_disk", "Serve a new checkpoint", UpdateWeightsBody, _Updates.update
            ),
            plain("/pause", "Hold new requests back", _Updates.pause, "POST"),
            plain("/resume", "Let held requests run", _Updates.resume, "POST"),
            plain("/is_paused", "Whether new requests are held back", _Updates.is_paused, "GET"),
            plain("/server_info", "The settings that trainers check", _Updates.server_info, "GET"),
        ]

    def _of(self, request: web.Request, name: str | None = None) -> "_Updates":
        return self._updates[self._directory.generator(name or request.query.get("model"))]

    def _route(
        self,
        path: str,
        summary: str,
        act: Callable[["_Updates", web.Request], Awaitable[web.Response]],
        method: str,
    ) -> HttpRoute:
        async def handler(request: web.Request) -> web.Response:
            return await act(self._of(request), request)

        return HttpRoute(path, summary, handler, method)

    def _route_with_body(
        self,
        path: str,
        summary: str,
        body_type: type[B],
        act: Callable[["_Updates", B], Coroutine[Any, Any, Json]],
    ) -> HttpRoute:
        async def handler(request: web.Request) -> web.Response:
            self._of(request).check_allowed(request)  # which is the same for every model
            body = await self._io.read(request, body_type)
            holder = self._directory.owner(body.lora_name) if isinstance(body, UnloadAdapterBody) else None
            updates = self._of(request, body.model or (holder.model.name if holder else None))
            return json_response(await updates.to_the_end(act(updates, body)))

        return HttpRoute(path, summary, handler, "POST", body_type)


class _Updates:
    def __init__(self, generator: GeneratorDeployment, directory: Directory) -> None:
        self._versions = generator.versions
        self._updater = generator.versions.updater
        self._base = generator.model
        self._dispatcher = generator.dispatcher
        self._generator = generator
        self._directory = directory
        self._tasks: set[asyncio.Task[Json]] = set()

    def check_allowed(self, request: web.Request) -> None:
        if not self._versions.allows_updates:
            message = f"{request.path} is closed. To open it, start the server with --allow-runtime-updates."
            raise ApiError(403, message, code="updates_not_allowed")
        require_operator(request)

    def to_the_end(self, update: Coroutine[Any, Any, Json]) -> Awaitable[Json]:
        """Run an update so that a client that hangs up does not stop it halfway."""
        self._tasks.add(task := asyncio.create_task(update))
        task.add_done_callback(self._tasks.discard)
        return asyncio.shield(task)

    def _success(self, name: str, message: str, notices: list[str]) -> Json:
        model = self._versions.choice.current(name)
        fingerprint = model and model.system_fingerprint(self._dispatcher.roster.served_fingerprint)
        return {"success": True, "message": " ".join([message, *notices]), "system_fingerprint": fingerprint}

    async def load(self, body: LoadAdapterBody) -> Json:
        if (name := body.lora_name) in self._base.names:
            raise invalid("lora_name", f"{quoted(name)} is the base model's name. Give the adapter another.")
        if self._directory.owner(name) not in (None, self._generator):
            raise invalid("lora_name", f"{quoted(name)} is another model's name. Give the adapter another.")
        notices = await self._updater.load_adapter(name, body.lora_path, in_place=body.load_inplace)
        return self._success(name, f"The adapter {quoted(name)} is loaded.", notices)

    async def unload(self, body: UnloadAdapterBody) -> Json:
        await self._updater.unload_adapter(body.lora_name)
        return {"success": True, "message": f"The adapter {quoted(body.lora_name)} is unloaded."}

    async def update(self, body: UpdateWeightsBody) -> Json:
        if self._base.settings.require_fingerprint:
            raise invalid(None, "New weights have a new fingerprint, which --require-fingerprint rules out.")
        notices = await self._updater.update_weights(body.model_path)
        return self._success(self._base.name, "New requests get the new weights.", notices)

    async def pause(self, request: web.Request) -> web.Response:
        """Running requests go on in vLLM's mode `keep` too, since each keeps the version that it began on."""
        self.check_allowed(request)
        waits = request.query.get("wait_for_inflight_requests", "").lower() in ("1", "true")
        if (mode := request.query.get("mode", "wait" if waits else "keep")) not in ("keep", "wait", "abort"):
            raise invalid("mode", f"mode must be keep, wait or abort, but it is {quoted(mode)}.")
        await self._updater.set_paused(True)
        if mode == "abort":
            error = ApiError(503, "The operator has paused the server.", code="paused")
            self._dispatcher.fail_all(error)
            self._versions.keeper.abort_unstarted(error)
        elif mode == "wait":
            await self._versions.choice.wait_for_running_requests()
        return json_response({"status": "paused" if self._dispatcher.roster.catalog.is_paused else "resumed"})

    async def resume(self, request: web.Request) -> web.Response:
        self.check_allowed(request)
        await self._updater.set_paused(False)
        return json_response({"status": "resumed"})

    async def is_paused(self, request: web.Request) -> web.Response:
        return json_response({"is_paused": self._dispatcher.roster.catalog.is_paused})

    async def server_info(self, request: web.Request) -> web.Response:
        """Describe the fleet as one vLLM engine, since an adapter reaches every worker."""
        capacity, roster = await self._dispatcher.wait_for_capacity(), self._dispatcher.roster
        workers = [worker for worker in roster.ready(roster.serving_role) if not roster.is_standby(worker)]
        if not (workers and (heartbeat := workers[0].heartbeat)):
            raise ApiError(503, "No decode worker is ready.", code="no_decode_worker")
        numerics, settings = heartbeat.fingerprint.numerics, self._base.settings
        lora = {
            "max_loras": min(worker.holdings.room.max_loras for worker in workers),
            "max_lora_rank": min(worker.holdings.room.max_lora_rank for worker in workers),
        }
        config = {
            "model_config": {
                "model": self._base.name,
                "dtype": f"torch.{numerics.dtype}",
                "quantization": None if numerics.quantization == "none" else numerics.quantization,
                "max_model_len": capacity.context_limit,
                "max_logprobs": settings.max_logprobs,
                "logprobs_mode": settings.logprobs_mode,
                "return_sampling_mask": settings.return_sampling_mask,
            },
            "lora_config": lora if lora["max_loras"] else None,
            "parallel_config": {"data_parallel_size": 1, "tensor_parallel_size": heartbeat.ranks},
            "weight_transfer_config": None,
        }
        return json_response({"vllm_config": config})
