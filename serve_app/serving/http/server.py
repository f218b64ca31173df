"""What the routes need of the Ingress, and how they read a request."""

from typing import Any, Protocol

from fastapi import Request

from serve_app import messages
from serve_app.errors import Fault, RequestError
from serve_app.protocols.body import parse_body, text_bytes
from serve_app.serving.body_limits import declared_length
from serve_app.serving.http.responses import deadline
from serve_app.serving.observe.accounting import Account
from serve_app.serving.observe.health import Health
from serve_app.serving.observe.metrics import RequestMetrics
from serve_app.serving.pauses import Pauses
from serve_app.serving.wire.job import Job
from serve_app.settings import Settings


class Server(Protocol):
    settings: Settings
    metrics: RequestMetrics
    health: Health
    pauses: Pauses | None
    """None unless `load_roots` has turned on the routes that change anything."""
    pending_rows: int

    @property
    def is_paused(self) -> bool: ...

    async def start(self, account: Account, rows: list[messages.RowSpec]) -> Job: ...

    async def scrape(self) -> bytes: ...

    async def ask(self, method: str, *arguments: object) -> Any: ...


async def read_payload(request: Request, settings: Settings) -> dict[str, Any]:
    """FastAPI's `max_body_size` would replace the dialect's error with plain text."""
    limit = settings.limits.max_body_bytes
    too_large = RequestError(f"The request body is over {limit} bytes.", Fault.TOO_LARGE)
    if declared_length(request.scope) > limit:
        raise too_large
    content = bytearray()
    async with deadline(settings.limits.deadline_s):
        async for chunk in request.stream():
            content += chunk
            if len(content) > limit:
                raise too_large
    body = bytes(content)
    limit = settings.limits.text_bytes
    if len(body) > limit and text_bytes(body) > limit:
        raise RequestError(f"The request has over {limit} bytes of text.", Fault.TOO_LARGE)
    return parse_body(body)
