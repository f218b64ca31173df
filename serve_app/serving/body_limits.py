"""Keep Ray's proxy from buffering a body that the ingress is going to refuse.

All applications share the proxy, so each ingress leaves its own limit in Ray's key-value store.
"""

import asyncio
import math
from contextlib import suppress

import httpx2
from cachetools import TTLCache
from ray import serve
from ray.exceptions import RayError
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.serving import ray_private

_NAMESPACE = b"peft-serve-body-limits"
_NEVER_CUT_BYTES = 1_000_000  # so that a usual request costs no lookup
_TIMEOUT_S = 2
_REMEMBERED_S = 10


def publish_body_limit(limit: int) -> None:
    ray_private.store(_NAMESPACE, serve.get_replica_context().app_name, b"%d" % limit)


def declared_length(scope: Scope) -> int:
    length = Headers(scope=scope).get("content-length", "")
    return int(length) if length.isdecimal() else 0


class CutLongBodies:
    """A middleware for the proxy. The ingress sees that the body is too long, and answers 413."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._limits: TTLCache[str, float] = TTLCache(1000, _REMEMBERED_S)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        path = scope["path"]
        declared = declared_length(scope)
        received = 0
        is_cut = False

        async def receive_up_to_the_limit() -> Message:
            nonlocal received, is_cut
            message = await receive()
            while is_cut and message["type"] == "http.request":
                message = await receive()
            if message["type"] != "http.request":
                return message
            received += len(message.get("body", b""))
            length = max(declared, received)
            is_cut = length > _NEVER_CUT_BYTES and length > await self._limit_for(path)
            return {**message, "more_body": False} if is_cut else message

        await self._app(scope, receive_up_to_the_limit, send)

    async def _limit_for(self, path: str) -> float:
        """Infinite for another kind of application, and while Ray's head is away."""
        limit = self._limits.get(path)
        if limit is None:
            limit = math.inf
            with suppress(RayError, TimeoutError, ValueError):
                limit = await asyncio.wait_for(self._look_up(path), _TIMEOUT_S)
            self._limits[path] = limit
        return limit

    async def _look_up(self, path: str) -> float:
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(self._app)) as proxy:
            applications = (await proxy.get("http://localhost/-/routes")).json()
        prefixes = [each for each in applications if f"{path}/".startswith(f"{each.rstrip('/')}/")]
        name = applications[max(prefixes, key=len)]
        return float(await ray_private.stored(_NAMESPACE, name, _TIMEOUT_S) or math.inf)
