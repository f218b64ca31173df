"""Which exchange reads the body of each route that runs rows."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from serve_app.errors import Fault, RequestError, listed
from serve_app.protocols.classify import ClassifyExchange
from serve_app.protocols.dialect import Exchange
from serve_app.protocols.native import NativeExchange
from serve_app.protocols.openai import ChatExchange, CompletionExchange
from serve_app.settings import Settings

_EXCHANGES: dict[str, Callable[[Mapping[str, Any], Settings], Exchange]] = {
    "/": NativeExchange,
    "/generate": partial(NativeExchange, route="/generate"),
    "/generate_stream": partial(NativeExchange, route="/generate_stream"),
    "/v1/completions": CompletionExchange,
    "/v1/chat/completions": ChatExchange,
    "/classify": ClassifyExchange,
}


def open_exchange(route: str, payload: Mapping[str, Any], settings: Settings) -> Exchange:
    if route not in _EXCHANGES:
        message = f"The route {route!r} is not one of {listed(_EXCHANGES, 10)}."
        raise RequestError(message, Fault.NO_ROUTE)
    return _EXCHANGES[route](payload, settings)
