"""Answer another deployment's calls as the HTTP routes would, with Python values."""

import json
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from serve_app.errors import Fault, RequestError
from serve_app.events import Result
from serve_app.protocols.dialect import Exchange
from serve_app.protocols.exchanges import open_exchange
from serve_app.serving.http.responses import deadline, next_events
from serve_app.serving.http.server import Server
from serve_app.serving.observe.accounting import Account
from serve_app.serving.observe.logs import current_request_id
from serve_app.settings import Settings

Body = Mapping[str, Any]


async def reply(server: Server, payload: Body, route: str) -> object:
    with Account(current_request_id(), server.books, route) as account:
        base = await server.bases.for_payload(account.key, payload)
        if server.settings.handler and route == "/":
            return json.loads(await base.ask(account.key, "handle", payload))
        async with deadline(base.settings.limits.deadline_s):
            exchange = _exchange(base.settings, route, payload, streams=False)
            job = await server.start(account, base, exchange)
            await job.wait_until(job.finished)
        results = job.results()
        answer = exchange.reply(results)
    if isinstance(answer, list) and results[0].pooled:
        return [_signed(each, results[0]) for each in answer]
    if isinstance(answer, list):
        return [_signed(each, result) for each, result in zip(answer, results, strict=True)]
    return _signed(answer, results[0])


async def events(server: Server, payload: Body, route: str) -> AsyncGenerator[object, None]:
    asked = {**payload, "stream": True} if isinstance(payload, Mapping) else payload
    with Account(current_request_id(), server.books, route) as account:
        base = await server.bases.for_payload(account.key, payload)
        exchange = _exchange(base.settings, route, asked, streams=True)
        job = await server.start(account, base, exchange)
        is_last = False
        while not is_last:
            # A timeout must not span a `yield`, where it would cancel the caller's own code.
            async with deadline(base.settings.limits.deadline_s, account.seconds):
                news, is_last = await next_events(job, exchange)
            result = job.results()[0]
            for event in news:
                if event != "[DONE]":
                    yield _signed(event, result)


def _signed(value: object, result: Result) -> object:
    """The reply, with what the HTTP headers would say."""
    if not isinstance(value, dict):
        return value
    signed = value | {"adapter": result.start.model, "version": result.start.version}
    if value.get("generated_text") is not None:
        signed["finish_reason"] = result.finish
    return signed


def _exchange(settings: Settings, route: str, payload: Body, streams: bool) -> Exchange:
    if settings.handler:
        raise RequestError("A `handler` answers only `post`, on the route /.", Fault.NO_ROUTE)
    exchange = open_exchange(route, payload, settings)
    if exchange.stream != streams:
        other = "post" if streams else "stream"
        raise RequestError(f"stream: for this request, call `{other}`.", field="stream")
    return exchange
