"""The routes by which an operator or a trainer changes what a running server serves."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Annotated, Any, ClassVar

from aiohttp import web
from msgspec import Meta

from baton_gateway.api.body import B, Body
from baton_gateway.api.foreign_fields import NeutralValues
from baton_gateway.api.middleware.tenants import require_operator
from baton_gateway.api.openapi import HttpRoute
from baton_gateway.api.pipeline import RequestPipeline, json_response
from baton_gateway.errors import ApiError, invalid, quoted
from baton_gateway.fleet.dispatcher import Dispatcher
from baton_gateway.versions.assembly import ModelVersions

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
    def __init__(self, versions: ModelVersions, dispatcher: Dispatcher, pipeline: RequestPipeline) -> None:
        self._versions = versions
        self._updater = versions.updater
        self._base = versions.choice.base
        self._dispatcher = dispatcher
        self._pipeline = pipeline
        self._tasks: set[asyncio.Task[Json]] = set()
        self.routes = [
            self._route("/v1/load_lora_adapter", "Load or replace an adapter", LoadAdapterBody, self._load),
            self._route("/v1/unload_lora_adapter", "Unload an adapter", UnloadAdapterBody, self._unload),
            self._route(
                "/update_weights_from_disk", "Serve a new checkpoint", UpdateWeightsBody, self._update
            ),
            HttpRoute("/pause", "Hold new requests back", self._pause, "POST"),
            HttpRoute("/resume", "Let held requests run", self._resume, "POST"),
            HttpRoute("/is_paused", "Whether new requests are held back", self._is_paused),
            HttpRoute("/server_info", "The settings that trainers check", self._server_info),
        ]

    def _route(
        self, path: str, summary: str, body_type: type[B], act: Callable[[B], Coroutine[Any, Any, Json]]
    ) -> HttpRoute:
        async def handler(request: web.Request) -> web.Response:
            self._check_allowed(request)
            return json_response(await self._to_the_end(act(await self._pipeline.read(request, body_type))))

        return HttpRoute(path, summary, handler, "POST", body_type)

    def _check_allowed(self, request: web.Request) -> None:
        if not self._versions.allows_updates:
            message = f"{request.path} is closed. To open it, start the server with --allow-runtime-updates."
            raise ApiError(403, message, code="updates_not_allowed")
        require_operator(request)

    def _to_the_end(self, update: Coroutine[Any, Any, Json]) -> Awaitable[Json]:
        """Run an update so that a client that hangs up does not stop it halfway."""
        self._tasks.add(task := asyncio.create_task(update))
        task.add_done_callback(self._tasks.discard)
        return asyncio.shield(task)

    def _success(self, name: str, message: str, notices: list[str]) -> Json:
        model = self._versions.choice.current(name) if self._versions.choice.is_known(name) else None
        fingerprint = model and model.system_fingerprint(self._dispatcher.roster.served_fingerprint)
        return {"success": True, "message": " ".join([message, *notices]), "system_fingerprint": fingerprint}

    async def _load(self, body: LoadAdapterBody) -> Json:
        if (name := body.lora_name) in self._base.names:
            raise invalid("lora_name", f"{quoted(name)} is the base model's name. Give the adapter another.")
        notices = await self._updater.load_adapter(name, body.lora_path, in_place=body.load_inplace)
        return self._success(name, f"The adapter {quoted(name)} is loaded.", notices)

    async def _unload(self, body: UnloadAdapterBody) -> Json:
        await self._updater.unload_adapter(body.lora_name)
        return {"success": True, "message": f"The adapter {quoted(body.lora_name)} is unloaded."}

    async def _update(self, body: UpdateWeightsBody) -> Json:
        if self._base.settings.require_fingerprint:
            raise invalid(None, "New weights have a new fingerprint, which --require-fingerprint rules out.")
        notices = await self._updater.update_weights(body.model_path)
        return self._success(self._base.name, "New requests get the new weights.", notices)

    async def _pause(self, request: web.Request) -> web.Response:
        """Running requests go on in vLLM's mode `keep` too, since each keeps the version that it began on."""
        self._check_allowed(request)
        waits = request.query.get("wait_for_inflight_requests", "").lower() in ("1", "true")
        if (mode := request.query.get("mode", "wait" if waits else "keep")) not in ("keep", "wait", "abort"):
            raise invalid("mode", f"mode must be keep, wait or abort, but it is {quoted(mode)}.")
        await self._updater.set_paused(True)
        if mode == "abort":
            self._dispatcher.fail_all(ApiError(503, "The operator has paused the server.", code="paused"))
        while mode == "wait" and self._versions.keeper.has_running_requests:
            await self._versions.keeper.changed()
        return json_response({"status": "paused"})

    async def _resume(self, request: web.Request) -> web.Response:
        self._check_allowed(request)
        await self._updater.set_paused(False)
        return json_response({"status": "resumed"})

    async def _is_paused(self, request: web.Request) -> web.Response:
        return json_response({"is_paused": self._dispatcher.roster.catalog.is_paused})

    async def _server_info(self, request: web.Request) -> web.Response:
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
