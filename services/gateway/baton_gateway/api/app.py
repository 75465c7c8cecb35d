"""The table of routes, and the handlers of those that generate nothing."""

from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from baton_config.version import VERSION
from baton_gateway.api import openapi
from baton_gateway.api.admission import AdmissionControl, shutting_down_error
from baton_gateway.api.anthropic.request import CountTokensBody, MessagesBody, count_tokens, prepare_message
from baton_gateway.api.fingerprints import FingerprintPins
from baton_gateway.api.middleware.cors import CorsPolicy
from baton_gateway.api.middleware.errors import format_errors
from baton_gateway.api.middleware.hosts import require_host
from baton_gateway.api.middleware.request_ids import echo_request_id
from baton_gateway.api.middleware.tenants import require_key, require_operator
from baton_gateway.api.openai.chat import ChatBody, prepare_chat
from baton_gateway.api.openai.completions import CompletionBody, prepare_completion
from baton_gateway.api.openai.responses import ResponsesBody, prepare_response
from baton_gateway.api.openapi import HttpRoute
from baton_gateway.api.pipeline import RequestPipeline, json_response
from baton_gateway.api.token_generation import TokensBody, prepare_tokens
from baton_gateway.api.tokenization import DetokenizeBody, TokenizeBody, detokenize, tokenize
from baton_gateway.api.updates import NCCL_ROUTES, UpdateRoutes, refuse_nccl_route
from baton_gateway.errors import ApiError
from baton_gateway.events import Events
from baton_gateway.fleet.dispatcher import Dispatcher
from baton_gateway.metrics.exposition import Metrics
from baton_gateway.model import ServedModel
from baton_gateway.page.document import Page
from baton_gateway.settings import GatewaySettings
from baton_gateway.versions.assembly import ModelVersions


class Api:
    def __init__(
        self,
        model: ServedModel,
        settings: GatewaySettings,
        dispatcher: Dispatcher,
        admission: AdmissionControl,
        events: Events,
        metrics: Metrics,
        versions: ModelVersions,
    ):
        self._model = model
        self._models = versions.choice
        self._settings = settings
        self._dispatcher = dispatcher
        self._admission = admission
        self._events = events
        self._roster = dispatcher.roster
        self._pins = FingerprintPins(model, self._roster)
        self._pipeline = RequestPipeline(versions.choice, dispatcher, admission, self._pins)
        self._page = Page()
        self._started = datetime.now(UTC)
        generating, local = self._pipeline.generation_route, self._pipeline.local_route
        self._routes = [
            generating("/v1/chat/completions", "Continue a chat", ChatBody, prepare_chat, "chatcmpl-"),
            generating("/v1/completions", "Continue a text", CompletionBody, prepare_completion, "cmpl-"),
            generating(
                "/v1/responses", "Respond, without stored state", ResponsesBody, prepare_response, "resp_"
            ),
            generating(
                "/v1/messages", "Continue a chat, in Anthropic's API", MessagesBody, prepare_message, "msg_"
            ),
            self._pipeline.nested_route(
                "/inference/v1/generate",
                "Continue token ids",
                TokensBody,
                TokensBody.as_completion,
                prepare_tokens,
                "gen-",
            ),
            local("/v1/messages/count_tokens", "The length of its prompt", CountTokensBody, count_tokens),
            local("/tokenize", "Text or messages to token ids", TokenizeBody, tokenize),
            local("/detokenize", "Token ids to text", DetokenizeBody, detokenize),
            HttpRoute("/reset_prefix_cache", "Empty every worker's prefix cache", self._reset_cache, "POST"),
            *UpdateRoutes(versions, dispatcher, self._pipeline).routes,
            HttpRoute("/v1/models", "The model and its adapters, with their limits", self._list_models),
            HttpRoute("/v1/models/{model:.+}", "One model", self._retrieve_model),
            HttpRoute("/health", "200 once a request can be served, and 503 otherwise", self._health),
            HttpRoute("/status", "The workers, and counts of transfers and failovers", self._status),
            HttpRoute("/version", "The version of Baton", self._version),
            HttpRoute("/metrics", "Prometheus metrics", metrics.serve),
            HttpRoute("/", "A page with the fleet, plots and a chat box", self._page.serve),
            HttpRoute("/openapi.json", "This description", self._openapi),
        ]

    def application(self, on_loopback: bool) -> web.Application:
        settings, origins = self._settings, CorsPolicy(self._settings.allowed_origins)
        app = web.Application(middlewares=[format_errors(self._events)])
        # A key already stops DNS rebinding, and a server that is open to the network has many names.
        if settings.allowed_hosts or (on_loopback and not settings.api_key):
            app.middlewares.append(require_host([settings.host.lower(), *settings.allowed_hosts]))
        app.middlewares.append(origins.middleware)  # before the key check: a preflight carries no key
        if settings.api_key:
            require_key(app, settings.api_key, settings.metrics_key, self._page)
        app.add_routes(web.route(route.method, route.path, route.handler) for route in self._routes)
        app.add_routes(
            web.route("*", path + end, refuse_nccl_route) for path in NCCL_ROUTES for end in ("", "/")
        )
        app.on_response_prepare.extend([origins.add_headers, echo_request_id])
        app.on_cleanup.append(self._pipeline.close)
        return app

    def _model_card(self, name: str) -> dict[str, Any]:
        """Describe the model to OpenAI's clients and Anthropic's at once, since both use this route."""
        capacity = self._dispatcher.capacity
        context_limit = capacity.context_limit if capacity else None
        return {
            "id": name,
            "object": "model",
            "created": int(self._started.timestamp()),
            "owned_by": "baton",
            "max_model_len": context_limit,
            "parent": None if name in self._model.names else self._model.name,
            "system_fingerprint": self._fingerprint_of(name),
            "type": "model",
            "display_name": name,
            "created_at": self._started.strftime("%Y-%m-%dT%H:%M:%SZ"),
            "lifecycle": "active",
            "max_input_tokens": context_limit and context_limit - 1,
            "max_tokens": context_limit and context_limit - 1,
        }

    def _fingerprint_of(self, name: str) -> str | None:
        model, served = self._models.current(name), self._roster.served_fingerprint
        return model.system_fingerprint(served) if model and served else None

    async def _list_models(self, request: web.Request) -> web.Response:
        names = self._models.names
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return json_response({"object": "list", "data": list(map(self._model_card, names))} | page)

    async def _retrieve_model(self, request: web.Request) -> web.Response:
        self._models.check_name(name := request.match_info["model"])
        return json_response(self._model_card(name))

    def _obstacle(self) -> ApiError | None:
        """Say why a new request cannot be served now."""
        if self._admission.draining:
            return shutting_down_error()
        if not self._roster.ready("decode"):
            return ApiError(503, "No decode worker is ready.", code="no_decode_worker")
        try:
            self._pins.worker_fingerprint(None)
        except ApiError as error:
            return ApiError(503, error.message, code=error.code)
        return None

    async def _health(self, request: web.Request) -> web.Response:
        if obstacle := self._obstacle():
            raise obstacle
        return json_response({"status": "ok"})

    async def _reset_cache(self, request: web.Request) -> web.Response:
        """A worker sees the reset before any later request, because both travel on one connection."""
        require_operator(request)
        for worker in self._roster:
            worker.reset_cache()
        return json_response({"success": True})

    async def _status(self, request: web.Request) -> web.Response:
        obstacle = self._obstacle()
        served = None if obstacle else self._pins.worker_fingerprint(None) or self._roster.served_fingerprint
        summary = {
            "state": "draining" if self._admission.draining else "unavailable" if obstacle else "serving",
            "reason": obstacle and obstacle.message,
            "system_fingerprint": served and self._model.system_fingerprint(served),
            "adapters": {
                name: self._fingerprint_of(name)
                for name in self._models.names
                if name not in self._model.names
            },
            "paused": self._roster.catalog.is_paused,
        }
        return json_response(summary | self._roster.status() | self._events.counts)

    async def _version(self, request: web.Request) -> web.Response:
        return json_response({"version": VERSION})

    async def _openapi(self, request: web.Request) -> web.Response:
        return json_response(openapi.describe(self._routes))
