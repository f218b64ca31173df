"""The HTTP routes."""

import asyncio
import logging
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse
from fastapi.security import APIKeyHeader, HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from serve_app import __version__
from serve_app.errors import Fault, RequestError
from serve_app.protocols.anthropic import ANTHROPIC
from serve_app.protocols.dialect import Dialect
from serve_app.protocols.exchanges import ROW_ROUTES, RowRoute, open_exchange
from serve_app.protocols.native import NATIVE
from serve_app.protocols.openai import OPENAI
from serve_app.serving.http import playground
from serve_app.serving.http.access import check_origin, is_for_this_machine
from serve_app.serving.http.disconnects import reporting_disconnects
from serve_app.serving.http.lookup_routes import lookup_routes
from serve_app.serving.http.openapi import complete_document, documented
from serve_app.serving.http.responses import (
    EXPOSED_HEADERS,
    deadline,
    error_response,
    json_response,
    streamed_reply,
    whole_reply,
)
from serve_app.serving.http.server import (
    Server,
    key_of,
    read_form,
    read_payload,
    with_the_urls_model,
)
from serve_app.serving.http.trainer_routes import trainer_routes
from serve_app.serving.keys import needs_a_key
from serve_app.serving.observe.accounting import Account
from serve_app.serving.observe.logs import current_request_id, outcome_of
from serve_app.settings import Settings

logger = logging.getLogger(__name__)

_BEARER = HTTPBearer(scheme_name="key", auto_error=False)
_KEY_HEADER = APIKeyHeader(name="x-api-key", scheme_name="x-api-key", auto_error=False)


def make_app(server: Server) -> FastAPI:
    app: FastAPI = FastAPIOffline(  # so that /docs needs no CDN
        title="peft-serve",
        version=__version__,
        redoc_url=None,
        exception_handlers={RequestError: _refuse, HTTPException: _no_such_route},
    )

    _guard_against_web_pages(app, server.settings)
    app.add_middleware(reporting_disconnects)

    async def authorize(request: Request) -> None:
        bearer = await _BEARER(request)
        given = bearer.credentials if bearer else await _KEY_HEADER(request)
        request.state.key = server.keys.identify(given)

    @app.api_route("/health", methods=["HEAD"], include_in_schema=False)
    @app.get("/health", **documented(NATIVE, dict[str, int]))
    async def health() -> Response:
        """200 while any base has a replica, or has scaled to zero. It needs no key."""
        asked = (base.health.replicas() for base in server.bases.all)
        answers = await asyncio.gather(*asked, return_exceptions=True)
        errors = [each for each in answers if isinstance(each, BaseException)]
        if len(errors) == len(answers):
            raise errors[0]
        return json_response({"replicas": sum(each for each in answers if isinstance(each, int))})

    routes = _handler_routes(server) if server.settings.handler else _model_routes(server)

    described = documented(NATIVE)
    described["responses"][200]["content"] = {"text/plain": {"schema": {"type": "string"}}}

    @routes.get("/metrics", **described)
    async def metrics(request: Request) -> Response:
        """Every replica's metrics, for Prometheus. It does not wake the model."""
        text = await server.scrape(key_of(request))
        return Response(text, headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})

    in_the_document = (_BEARER, _KEY_HEADER) if needs_a_key(server.settings) else ()
    app.include_router(routes, dependencies=list(map(Depends, (authorize, *in_the_document))))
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
        name = current_request_id()
        with Account(
            name, server.books, request.url.path, key_of(request), request.headers
        ) as account:
            yield account

    return Depends(open_account)


def _model_routes(server: Server) -> APIRouter:
    routes = APIRouter()

    def runs_rows(path: str, route: RowRoute) -> None:
        async def generate(
            request: Request, account: Annotated[Account, _accounted(server)]
        ) -> Response:
            read = read_form if route.takes_a_form else read_payload
            payload = with_the_urls_model(request, await read(request, server.settings))
            base = await server.bases.for_payload(account.key, payload)
            exchange = open_exchange(path, payload, base.settings)
            deadline_s = base.settings.limits.deadline_s
            async with deadline(deadline_s, account.seconds):
                job = await server.start(account, base, exchange)
                limits = account.key.headers()
                if exchange.stream:
                    reply = await streamed_reply(job, exchange, route.dialect, account, deadline_s)
                else:
                    reply = await whole_reply(job, exchange)
            reply.headers.update(limits)
            return reply

        docs = documented(route.dialect, route.reply, route.body, route.event, route.takes_a_form)
        routes.post(path, summary=route.summary, **docs)(generate)

    for path, route in ROW_ROUTES.items():
        runs_rows(path, route)

    routes.include_router(trainer_routes(server))
    routes.include_router(lookup_routes(server))
    return routes


def _handler_routes(server: Server) -> APIRouter:
    routes = APIRouter()

    @routes.post("/", dependencies=[_accounted(server)], **documented(NATIVE, Any, dict[str, Any]))
    async def call_the_handler(request: Request) -> Response:
        payload = await read_payload(request, server.settings)
        answer = await server.bases.all[0].ask(key_of(request), "handle", payload)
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
    is_a_poll = request.url.path.endswith("/health")
    if not (is_a_poll or hasattr(request.state, "is_accounted")):
        logger.info("Request %s: %s", current_request_id(), outcome_of(error))
    response = error_response(error, _dialect(request))
    if error.fault is Fault.RATE_LIMITED:
        response.headers.update(key_of(request).headers())
    return response


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    headers = error.headers or {}
    if "Allow" in headers:
        refusal = RequestError(f"This route takes {headers['Allow']}.", Fault.WRONG_METHOD)
    else:
        refusal = RequestError("There is no such route. /docs lists them.", Fault.NO_ROUTE)
    response = error_response(refusal, _dialect(request))
    response.headers.update(headers)
    return response
