"""The table of routes, and the handlers of those that generate nothing."""

from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from baton_config.version import VERSION
from baton_gateway.api import openapi
from baton_gateway.api.admission import AdmissionControl, shutting_down_error
from baton_gateway.api.anthropic.request import CountTokensBody, MessagesBody, count_tokens, prepare_message
from baton_gateway.api.directory import Directory
from baton_gateway.api.http_io import HttpIo, json_response
from baton_gateway.api.middleware.cors import CorsPolicy
from baton_gateway.api.middleware.errors import format_errors
from baton_gateway.api.middleware.hosts import require_host
from baton_gateway.api.middleware.request_ids import echo_request_id
from baton_gateway.api.middleware.tenants import require_key, require_operator
from baton_gateway.api.openai.chat import ChatBody, prepare_chat
from baton_gateway.api.openai.completions import CompletionBody, prepare_completion
from baton_gateway.api.openai.decisions import DecisionsBody, prepare_decision
from baton_gateway.api.openai.responses import ResponsesBody, prepare_response
from baton_gateway.api.openapi import HttpRoute
from baton_gateway.api.pipeline import RequestPipeline
from baton_gateway.api.token_generation import TokensBody, prepare_tokens
from baton_gateway.api.tokenization import DetokenizeBody, TokenizeBody, detokenize, tokenize
from baton_gateway.api.updates import NCCL_ROUTES, UpdateRoutes, refuse_nccl_route
from baton_gateway.deployment import Deployment
from baton_gateway.errors import ApiError
from baton_gateway.metrics.exposition import Metrics
from baton_gateway.page.document import Page
from baton_gateway.pooling import tokenization as encoder_text
from baton_gateway.pooling.pipeline import PoolingPipeline
from baton_gateway.settings import GatewaySettings


class Api:
    def __init__(self, directory: Directory, settings: GatewaySettings, admission: AdmissionControl):
        self._directory = directory
        self._settings = settings
        self._admission = admission
        self._io = HttpIo(admission)
        self._pipeline = RequestPipeline(directory, admission, self._io)
        self._metrics = Metrics([each.metrics for each in directory])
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
            generating(
                "/v1/decisions", "Answer questions about an input", DecisionsBody, prepare_decision, "dec_"
            ),
            *PoolingPipeline(directory, admission, self._io).routes,
            self._pipeline.nested_route(
                "/inference/v1/generate",
                "Continue token ids",
                TokensBody,
                TokensBody.as_completion,
                prepare_tokens,
                "gen-",
            ),
            local("/v1/messages/count_tokens", "The length of its prompt", CountTokensBody, count_tokens),
            local(
                "/tokenize", "Text or messages to token ids", TokenizeBody, tokenize, encoder_text.tokenize
            ),
            local("/detokenize", "Token ids to text", DetokenizeBody, detokenize, encoder_text.detokenize),
            HttpRoute("/reset_prefix_cache", "Empty every worker's prefix cache", self._reset_cache, "POST"),
            *UpdateRoutes(directory, self._io).routes,
            HttpRoute("/v1/models", "The models and adapters, with their limits", self._list_models),
            HttpRoute("/v1/models/{model:.+}", "One model", self._retrieve_model),
            HttpRoute("/health", "200 once some model can serve, and 503 otherwise", self._health),
            HttpRoute("/status", "The workers, and counts of transfers and failovers", self._status),
            HttpRoute("/version", "The version of Baton", self._version),
            HttpRoute("/metrics", "Prometheus metrics", self._metrics.serve),
            HttpRoute("/", "A page with the fleet, plots and a chat box", self._page.serve),
            HttpRoute("/openapi.json", "This description", self._openapi),
        ]

    def application(self, on_loopback: bool) -> web.Application:
        settings, origins = self._settings, CorsPolicy(self._settings.allowed_origins)
        app = web.Application(middlewares=[format_errors(self._metrics)])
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
        app.on_cleanup.extend([self._pipeline.close, self._io.close])
        return app

    def _model_card(self, deployment: Deployment, name: str) -> dict[str, Any]:
        """Describe the model to OpenAI's clients and Anthropic's at once, since both use this route."""
        capacity, model = deployment.dispatcher.capacity, deployment.model
        context_limit = capacity.context_limit if capacity else None
        longest_input = context_limit and context_limit - (deployment.task == "generate")
        return {
            "id": name,
            "object": "model",
            "created": int(self._started.timestamp()),
            "owned_by": "baton",
            "max_model_len": context_limit,
            "parent": None if name in model.names else model.name,
            "task": deployment.task,
            "system_fingerprint": deployment.system_fingerprint(name),
            "type": "model",
            "display_name": name,
            "created_at": self._started.strftime("%Y-%m-%dT%H:%M:%SZ"),
            "lifecycle": "active",
            "max_input_tokens": longest_input,
            "max_tokens": longest_input if deployment.task == "generate" else None,
        }

    async def _list_models(self, request: web.Request) -> web.Response:
        cards = [self._model_card(each, name) for each in self._directory for name in each.names]
        page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return json_response({"object": "list", "data": cards} | page)

    async def _retrieve_model(self, request: web.Request) -> web.Response:
        name = request.match_info["model"]
        return json_response(self._model_card(self._directory.find(name), name))

    def _shutdown(self) -> ApiError | None:
        return shutting_down_error() if self._admission.draining else None

    def _asked_about(self, request: web.Request) -> list[Deployment]:
        """Return the deployment that the URL's `model` names, or else all of them."""
        name = request.query.get("model")
        return [self._directory.find(name)] if name else list(self._directory)

    async def _health(self, request: web.Request) -> web.Response:
        """One model is enough, or a load balancer would take the others away when that one fails."""
        if (name := request.query.get("model")) and not self._directory.owner(name):
            # This route needs no key, so it does not list the models.
            raise ApiError(404, "That model is not served here.", param="model", code="model_not_found")
        obstacles = [self._shutdown() or each.obstacle() for each in self._asked_about(request)]
        if all(obstacles) and obstacles[0]:
            raise obstacles[0]
        return json_response({"status": "ok"})

    async def _reset_cache(self, request: web.Request) -> web.Response:
        """A worker sees the reset before any later request, because both travel on one connection."""
        require_operator(request)
        for deployment in self._asked_about(request):
            for worker in deployment.roster:
                worker.reset_cache()
        return json_response({"success": True})

    async def _status(self, request: web.Request) -> web.Response:
        """The top level describes the first model, and `models` describes each in the same way."""
        models = [each.status(self._shutdown()) for each in self._directory]
        return json_response(models[0] | {"models": models})

    async def _version(self, request: web.Request) -> web.Response:
        return json_response({"version": VERSION})

    async def _openapi(self, request: web.Request) -> web.Response:
        return json_response(openapi.describe(self._routes))
