"""The engines without Ray, in the shape of a Hugging Face endpoint's handler."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, Self

from serve_app.errors import RequestError, SettingsError
from serve_app.events import Update
from serve_app.protocols.exchanges import open_exchange
from serve_app.protocols.native import NativeExchange, StreamEvent
from serve_app.runtime.gpus import local_gpus
from serve_app.runtime.host import ModelHost
from serve_app.settings import parse_settings


class EndpointHandler:
    """Answers a payload as `POST route` would. Calls from several threads are batched together.

    `settings` are the keys of a Serve config's `args`. Every failure is raised, as a subclass of
    `serve_app.errors.PeftServeError`.
    """

    def __init__(self, path: str | os.PathLike[str] = "", **settings: Any) -> None:
        self.settings = parse_settings({"model": path or ".", **settings}).for_one_user()
        if self.settings.handler:
            raise SettingsError("`handler` needs the server. Here, import that file yourself.")
        self.host = ModelHost(self.settings, local_gpus(self.settings))

    def __call__(self, payload: Mapping[str, Any], route: str = "/") -> Any:
        exchange = open_exchange(route, payload, self.settings)
        if exchange.stream:
            raise RequestError("stream: use the handler's `stream` method.", field="stream")
        return exchange.reply(self.host.complete(exchange.requests))

    def stream(self, payload: Mapping[str, Any]) -> Iterator[StreamEvent]:
        """The events of `POST /generate_stream`. Closing the iterator stops the answer."""
        exchange = NativeExchange(payload, self.settings, "/generate_stream")
        with closing(self.host.stream(exchange.requests)) as outputs:
            for output in outputs:
                if isinstance(output, Update):
                    yield from exchange.events(0, output)

    def close(self) -> None:
        """Stop the engine's threads."""
        self.host.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
