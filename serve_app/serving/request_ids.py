"""Make a client's `x-request-id` safe before Ray's proxy decodes it and logs it."""

import re

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from serve_app.serving.body_limits import CutLongBodies
from serve_app.serving.quiet import quieten

_HEADER = b"x-request-id"


def safe_request_id(text: str) -> str:
    return re.sub(r"[^\w.:/=+@-]", "_", text[:128], flags=re.ASCII)


def proxy_middlewares() -> list[Middleware]:
    """Ray's proxy calls this when `controller_options` names it."""
    quieten()
    return [Middleware(_with_safe_request_ids), Middleware(CutLongBodies)]


def _with_safe_request_ids(app: ASGIApp) -> ASGIApp:
    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        scope["headers"] = [
            (name, safe_request_id(value.decode("latin-1")).encode() if name == _HEADER else value)
            for name, value in scope.get("headers", ())
        ]
        await app(scope, receive, send)

    return call
