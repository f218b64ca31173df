"""Tell the routes that a client has left in the one way that ASGI knows."""

from ray.exceptions import TaskCancelledError
from starlette.types import ASGIApp, Message, Receive, Scope, Send


def reporting_disconnects(app: ASGIApp) -> ASGIApp:
    """Serve cancels a request's calls when its client leaves, and `receive` is one of them.

    If that one ends first, its error would count as a failed generation.
    """

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_or_disconnect() -> Message:
            try:
                return await receive()
            except TaskCancelledError:
                return {"type": "http.disconnect"}

        await app(scope, receive_or_disconnect, send)

    return call
