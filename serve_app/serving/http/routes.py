"""The HTTP routes."""

import logging
import time
from contextlib import AbstractContextManager
from dataclasses import asdict
from importlib.resources import files
from typing import Any, Protocol

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException

from serve_app import __version__, messages
from serve_app.errors import Fault, RequestError
from serve_app.protocols import classify, lookups, native, openai_shapes
from serve_app.protocols.body import parse_body
from serve_app.protocols.dialect import Dialect
from serve_app.protocols.exchanges import open_exchange
from serve_app.protocols.native import NATIVE
from serve_app.protocols.openai import OPENAI
from serve_app.serving.http.access import check_key, key_digest
from serve_app.serving.http.openapi import complete_document, documented
from serve_app.serving.http.responses import (
    Generation,
    deadline,
    error_response,
    json_response,
    request_id,
)
from serve_app.serving.observe.health import Health
from serve_app.serving.observe.logs import outcome_of
from serve_app.serving.observe.metrics import CONTENT_TYPE, RequestMetrics
from serve_app.serving.wire.job import Job
from serve_app.settings import Settings

logger = logging.getLogger(__name__)

_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:; frame-ancestors 'none'"
)


class Server(Protocol):
    """What the routes need of the Ingress."""

    settings: Settings
    metrics: RequestMetrics
    health: Health
    pending_rows: int

    def start(self, name: str, requests: list[messages.Request]) -> AbstractContextManager[Job]: ...

    async def scrape(self) -> bytes: ...

    async def ask(self, method: str, *arguments: object) -> Any: ...


def make_app(server: Server) -> FastAPI:
    digest = key_digest(server.settings)
    app = FastAPI(
        title="peft-serve",
        version=__version__,
        redoc_url=None,
        exception_handlers={RequestError: _refuse, HTTPException: _no_such_route},
    )

    async def authorize(request: Request) -> None:
        check_key(request.headers.get("authorization", ""), digest)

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
        return Response(await server.scrape(), headers={"content-type": CONTENT_TYPE})

    app.include_router(routes, dependencies=[Depends(authorize)])
    if not server.settings.handler:
        page = (
            files("serve_app.serving.http").joinpath("playground.html").read_text(encoding="utf-8")
        )

        @app.get("/playground", include_in_schema=False)
        async def playground() -> Response:
            return HTMLResponse(page, headers={"content-security-policy": _PAGE_POLICY})

    complete_document(app, needs_key=digest is not None)
    return app


def _model_routes(server: Server) -> APIRouter:
    routes, settings, started = APIRouter(), server.settings, int(time.time())

    def runs_rows(path: str, summary: str, **docs: Any) -> None:
        async def generate(request: Request) -> Response:
            exchange = open_exchange(path, await _payload(request, settings), settings)
            return Generation(exchange, _dialect(path), server.start, settings.limits.deadline_s)

        routes.post(path, summary=summary, **documented(_dialect(path), **docs))(generate)

    runs_rows(
        "/",
        "Generate one answer for each input, or classify it if `model` is a classifier",
        body=native.GenerateRequest,
        reply=list[native.Generated] | list[str] | list[list[classify.LabelScore]],
        event=native.StreamEvent,
    )
    runs_rows(
        "/generate",
        "Generate one answer",
        body=native.GenerateRequest,
        reply=native.Generated,
    )
    runs_rows(
        "/generate_stream",
        "Stream one answer",
        body=native.GenerateRequest,
        event=native.StreamEvent,
    )
    completion = {"reply": openai_shapes.Completion, "event": openai_shapes.Completion}
    runs_rows(
        "/v1/completions",
        "Complete prompts",
        body=openai_shapes.CompletionRequest,
        **completion,
    )
    runs_rows(
        "/v1/chat/completions",
        "Answer a chat",
        body=openai_shapes.ChatRequest,
        **completion,
    )
    runs_rows(
        "/classify", "Classify texts", body=classify.ClassifyRequest, reply=classify.ClassifyReply
    )

    tokens = list[lookups.TokenSpan] | lookups.TokenCount

    @routes.post("/tokenize", **documented(NATIVE, tokens, lookups.TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        exchange = lookups.TokenizeExchange(await _payload(request, settings))
        result = await _ask(server, "tokenize", exchange.request, exchange.add_special_tokens)
        return json_response(exchange.reply(result))

    @routes.post(
        "/detokenize", **documented(NATIVE, lookups.Detokenized, lookups.DetokenizeRequest)
    )
    async def detokenize(request: Request) -> Response:
        body = lookups.DetokenizeRequest.parse(await _payload(request, settings))
        return json_response({"prompt": await _ask(server, "detokenize", body.tokens, body.model)})

    @routes.get("/tokenizer_info", **documented(NATIVE, messages.TokenizerInfo))
    async def tokenizer_info(model: str | None = None) -> Response:
        return json_response(asdict(await _ask(server, "tokenizer_info", model)))

    @routes.get("/v1/models/{name:path}", **documented(OPENAI, lookups.ModelCard))
    async def one_model(name: str) -> Response:
        card = lookups.model_card(await _ask(server, "info"), started, name)
        if not (card["version"] or card["alias_of"]):
            card["version"] = await _ask(server, "folder_version", name)
        return json_response(card)

    @routes.get("/v1/models", **documented(OPENAI, lookups.ModelList))
    async def models() -> Response:
        return json_response(lookups.model_list(await _ask(server, "info"), started))

    @routes.get("/info", **documented(NATIVE, lookups.Info))
    async def info() -> Response:
        model = await _ask(server, "info")
        return json_response(asdict(lookups.server_info(model, settings, server.pending_rows)))

    return routes


def _handler_routes(server: Server) -> APIRouter:
    routes = APIRouter()

    @routes.post("/", **documented(NATIVE, Any, dict[str, Any]))
    async def call_the_handler(request: Request) -> Response:
        answer = await _ask(server, "handle", await _payload(request, server.settings))
        logger.info("Request %s: ok", request_id(request.scope))
        server.metrics.record("ok")
        return Response(answer, media_type="application/json")

    return routes


async def _ask(server: Server, method: str, *arguments: object) -> Any:
    async with deadline(server.settings.limits.deadline_s):
        return await server.ask(method, *arguments)


async def _payload(request: Request, settings: Settings) -> dict[str, Any]:
    limit, content = settings.limits.max_body_bytes, bytearray()
    async with deadline(settings.limits.deadline_s):
        async for chunk in request.stream():
            content += chunk
            if len(content) > limit:
                raise RequestError(f"The request body is over {limit} bytes.", Fault.TOO_LARGE)
    return parse_body(bytes(content), request.headers.get("content-type", ""))


def _dialect(path: str) -> Dialect:
    return OPENAI if path.startswith(("/v1/", "/classify")) else NATIVE


def _own_path(request: Request) -> str:
    path: str = request.scope["path"]
    return path.removeprefix(request.scope.get("root_path", ""))


async def _refuse(request: Request, error: RequestError) -> Response:
    logger.info("Request %s: %s", request_id(request.scope), outcome_of(error))
    return error_response(error, _dialect(_own_path(request)))


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    headers = error.headers or {}
    if allowed := headers.get("Allow"):
        refusal = RequestError(f"This route takes {allowed}.", Fault.WRONG_METHOD)
    else:
        refusal = RequestError("There is no such route. /docs lists them.", Fault.NO_ROUTE)
    response = error_response(refusal, _dialect(_own_path(request)))
    response.headers.update(headers)
    return response
