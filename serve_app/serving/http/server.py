"""What the routes need of the Ingress, and how they read a request."""

from collections.abc import AsyncGenerator
from typing import Any, Protocol

from fastapi import Request
from starlette.formparsers import MultiPartException, MultiPartParser

from serve_app.errors import Fault, RequestError
from serve_app.files.audio import is_audio
from serve_app.protocols.body import parse_body, text_bytes
from serve_app.protocols.dialect import Exchange
from serve_app.serving.base import Base
from serve_app.serving.body_limits import declared_length
from serve_app.serving.http.responses import deadline
from serve_app.serving.keys import Key, Keyring
from serve_app.serving.observe.accounting import Account, Books
from serve_app.serving.routing import Bases
from serve_app.serving.wire.job import Job
from serve_app.settings import Settings

_MOST_FIELDS = 100


class Server(Protocol):
    settings: Settings
    books: Books
    bases: Bases
    keys: Keyring

    async def start(self, account: Account, base: Base, exchange: Exchange) -> Job: ...

    async def scrape(self, key: Key) -> bytes: ...


def key_of(request: Request) -> Key:
    """Of a request that has been authorized."""
    key: Key = request.state.key
    return key


async def read_for_a_base(server: Server, request: Request) -> tuple[dict[str, Any], Base]:
    payload = with_the_urls_model(request, await read_payload(request, server.settings))
    return payload, await server.bases.for_payload(key_of(request), payload)


async def read_payload(request: Request, settings: Settings) -> dict[str, Any]:
    """JSON, or a bare audio file whose parameters are in the URL."""
    body = await _read_body(request, settings)
    if is_audio(body):
        return {**request.query_params, "inputs": body}
    limit = settings.limits.text_bytes
    if len(body) > limit and text_bytes(body) > limit:
        raise RequestError(f"The request has over {limit} bytes of text.", Fault.TOO_LARGE)
    return parse_body(body)


def with_the_urls_model(request: Request, payload: dict[str, Any]) -> dict[str, Any]:
    """Some clients have no other place for it."""
    named = request.query_params.get("model")
    if named and payload.setdefault("model", named) != named:
        raise RequestError("model: the URL and the body name different ones.", field="model")
    return payload


async def read_form(request: Request, settings: Settings) -> dict[str, Any]:
    """A file becomes its bytes, and the values of a `name[]` a list."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise RequestError(
            "The body should be multipart/form-data, as `curl -F file=@a.wav` sends."
        )
    body = await _read_body(request, settings)

    async def at_once() -> AsyncGenerator[bytes, None]:
        yield body

    parser = MultiPartParser(request.headers, at_once(), max_files=1, max_fields=_MOST_FIELDS)
    parser.spool_max_size = len(body)  # so that no recording reaches the disk
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise RequestError(f"The form cannot be read: {str(error)[:200]}") from None
    fields: dict[str, Any] = {}
    for name, value in form.multi_items():
        content = value if isinstance(value, str) else await value.read()
        if name.endswith("[]"):
            fields.setdefault(name, []).append(content)
        elif fields.setdefault(name, content) != content:
            raise RequestError(f"{name[:80]} is given twice.", field=name[:80])
    return {name.removesuffix("[]"): value for name, value in fields.items() if value != ""}


async def _read_body(request: Request, settings: Settings) -> bytes:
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
    return bytes(content)
