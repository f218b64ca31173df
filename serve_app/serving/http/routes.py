"""The HTTP routes."""

import logging
import time
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from serve_app import __version__, messages
from serve_app.errors import Fault, RequestError
from serve_app.files.image_urls import with_images_fetched
from serve_app.protocols import lookups
from serve_app.protocols.anthropic import ANTHROPIC, MessagesExchange, MessagesRequest
from serve_app.protocols.dialect import Dialect
from serve_app.protocols.exchanges import ROW_ROUTES, RowRoute, open_exchange
from serve_app.protocols.native import NATIVE
from serve_app.protocols.openai import OPENAI
from serve_app.serving.http import playground
from serve_app.serving.http.access import check_key, check_origin, is_for_this_machine, key_digest
from serve_app.serving.http.disconnects import reporting_disconnects
from serve_app.serving.http.openapi import complete_document, documented
from serve_app.serving.http.responses import (
    EXPOSED_HEADERS,
    deadline,
    error_response,
    json_response,
    streamed_reply,
    whole_reply,
)
from serve_app.serving.http.server import Server, read_form, read_payload
from serve_app.serving.http.trainer_routes import trainer_routes
from serve_app.serving.observe.accounting import Account
from serve_app.serving.observe.logs import current_request_id, outcome_of
from serve_app.settings import Settings

logger = logging.getLogger(__name__)

_BEARER = HTTPBearer(scheme_name="key", auto_error=False)
_KEY_HEADER = APIKeyHeader(name="x-api-key", scheme_name="x-api-key", auto_error=False)


def make_app(server: Server) -> FastAPI:
    digest = key_digest(server.settings)
    app = FastAPI(
        title="peft-serve",
        version=__version__,
        redoc_url=None,
        exception_handlers={RequestError: _refuse, HTTPException: _no_such_route},
    )

    _guard_against_web_pages(app, server.settings)
    app.add_middleware(reporting_disconnects)

    async def authorize(
        bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)],
        anthropics: Annotated[str | None, Depends(_KEY_HEADER)],
    ) -> None:
        check_key(bearer.credentials if bearer else anthropics, digest)

    @app.api_route("/health", methods=["HEAD"], include_in_schema=False)
    @app.get("/health", **documented(NATIVE, dict[str, int]))
    async def health() -> Response:
        """200 while a model replica runs, or the model has scaled to zero. It needs no key."""
        return json_response({"replicas": await server.health.replicas()})

    routes = _handler_routes(server) if server.settings.handler else _model_routes(server)

    described = documented(NATIVE)
    described["responses"][200]["content"] = {"text/plain": {"schema": {"type": "string"}}}

    @routes.get("/metrics", **described)
    async def metrics() -> Response:
        """Every replica's metrics, for Prometheus. It does not wake the model."""
        return Response(await server.scrape(), headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})

    app.include_router(routes, dependencies=[Depends(authorize)] if digest else [])
    if not server.settings.handler:
        page = playground.page()

        @app.get("/playground", include_in_schema=False)
        async def the_playground() -> Response:
            return HTMLResponse(page, headers={"content-security-policy": playground.POLICY})

    complete_document(app)
    return app


def _guard_against_web_pages(app: FastAPI, settings: Settings) -> None:
    is_local = is_for_this_machine(settings)

    def guard(inner: ASGIApp) -> ASGIApp:
        async def call(scope: Scope, receive: Receive, send: Send) -> None:
            answer = inner
            if scope["type"] == "http":
                request = Request(scope)
                try:
                    check_origin(request.headers, settings.allowed_origins, is_local)
                except RequestError as error:
                    answer = await _refuse(request, error)
            await answer(scope, receive, send)

        return call

    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=EXPOSED_HEADERS,
        )
    app.add_middleware(guard)


def _accounted(server: Server) -> Any:
    """A dependency that lasts until the reply is sent. Serve cancels it if the client leaves."""

    async def open_account(request: Request) -> AsyncIterator[Account]:
        request.state.is_accounted = True
        with Account(current_request_id(), server.metrics) as account:
            yield account

    return Depends(open_account)


def _model_routes(server: Server) -> APIRouter:
    routes = APIRouter()
    settings = server.settings
    deadline_s = settings.limits.deadline_s
    started = int(time.time())

    def runs_rows(path: str, route: RowRoute) -> None:
        async def generate(
            request: Request, account: Annotated[Account, _accounted(server)]
        ) -> Response:
            read = read_form if route.takes_a_form else read_payload
            exchange = open_exchange(path, await read(request, settings), settings)
            async with deadline(deadline_s, account.seconds):
                job = await server.start(account, exchange.requests)
                if exchange.stream:
                    return await streamed_reply(job, exchange, route.dialect, account, deadline_s)
                return await whole_reply(job, exchange)

        docs = documented(route.dialect, route.reply, route.body, route.event, route.takes_a_form)
        routes.post(path, summary=route.summary, **docs)(generate)

    for path, route in ROW_ROUTES.items():
        runs_rows(path, route)

    routes.include_router(trainer_routes(server))
    tokens = list[lookups.TokenSpan] | lookups.TokenCount

    @routes.post("/tokenize", **documented(NATIVE, tokens, lookups.TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        exchange = lookups.TokenizeExchange(await read_payload(request, settings), settings)
        [row] = await with_images_fetched([exchange.row], settings)
        result = await server.ask("tokenizers.tokenize", row, exchange.add_special_tokens)
        return json_response(exchange.reply(result))

    counting = documented(ANTHROPIC, dict[str, int], MessagesRequest)

    @routes.post("/v1/messages/count_tokens", **counting)
    async def count_tokens(request: Request) -> Response:
        exchange = MessagesExchange(await read_payload(request, settings), settings)
        [row] = await with_images_fetched(exchange.requests, settings)
        result = await server.ask("tokenizers.tokenize", row, False)
        return json_response({"input_tokens": len(result.tokens)})

    @routes.post(
        "/detokenize", **documented(NATIVE, lookups.Detokenized, lookups.DetokenizeRequest)
    )
    async def detokenize(request: Request) -> Response:
        body = lookups.DetokenizeRequest.parse(await read_payload(request, settings), settings)
        text = await server.ask("tokenizers.detokenize", body.tokens, body.model)
        return json_response({"prompt": text})

    @routes.get("/tokenizer_info", **documented(NATIVE, messages.TokenizerInfo))
    async def tokenizer_info(model: str | None = None) -> Response:
        return json_response(asdict(await server.ask("tokenizers.info", model)))

    @routes.get("/v1/models/{name:path}", **documented(OPENAI, lookups.ModelCard))
    async def one_model(name: str) -> Response:
        card = lookups.model_card(await server.ask("info"), started, name)
        if not (card["version"] or card["alias_of"]):
            card["version"] = await server.ask("catalog.content_version", name)
        return json_response(card)

    @routes.get("/v1/models", **documented(OPENAI, lookups.ModelList))
    async def models() -> Response:
        return json_response(lookups.model_list(await server.ask("info"), started))

    @routes.get("/info", **documented(NATIVE, lookups.Info))
    async def info() -> Response:
        model = await server.ask("info")
        return json_response(
            asdict(lookups.server_info(model, settings, server.pending_rows, server.is_paused))
        )

    return routes


def _handler_routes(server: Server) -> APIRouter:
    routes = APIRouter()

    @routes.post("/", dependencies=[_accounted(server)], **documented(NATIVE, Any, dict[str, Any]))
    async def call_the_handler(request: Request) -> Response:
        answer = await server.ask("handle", await read_payload(request, server.settings))
        return Response(answer, media_type="application/json")

    return routes


def _dialect(request: Request) -> Dialect:
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    if path in ROW_ROUTES:
        return ROW_ROUTES[path].dialect
    if path.startswith("/v1/messages"):
        return ANTHROPIC
    return OPENAI if path.startswith("/v1/") or path.endswith("_lora_adapter") else NATIVE


async def _refuse(request: Request, error: RequestError) -> Response:
    if not hasattr(request.state, "is_accounted"):
        logger.info("Request %s: %s", current_request_id(), outcome_of(error))
    return error_response(error, _dialect(request))


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    headers = error.headers or {}
    if "Allow" in headers:
        refusal = RequestError(f"This route takes {headers['Allow']}.", Fault.WRONG_METHOD)
    else:
        refusal = RequestError("There is no such route. /docs lists them.", Fault.NO_ROUTE)
    response = error_response(refusal, _dialect(request))
    response.headers.update(headers)
    return response
