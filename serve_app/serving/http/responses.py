"""Write replies: errors in their dialect, and generations whole or as a stream."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote

from fastapi.sse import format_sse_event
from starlette.responses import PlainTextResponse, Response, StreamingResponse

from serve_app.errors import Fault, RequestError
from serve_app.protocols.dialect import Dialect, Exchange, to_json
from serve_app.protocols.native import NativeExchange
from serve_app.serving.observe.accounting import Account
from serve_app.serving.wire.job import Job

_ERROR_HEADERS = {
    Fault.OVERLOADED: {"retry-after": "1"},
    Fault.UNAVAILABLE: {"retry-after": "5"},
    Fault.DEADLINE: {"x-should-retry": "false"},  # or OpenAI's client runs it twice more
    Fault.UNAUTHORIZED: {"www-authenticate": "Bearer"},
}
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
KEEP_ALIVE_S = 15  # proxies commonly close a connection that is silent for 60 s
EXPOSED_HEADERS = """x-adapter x-adapter-version x-batch-size x-prompt-tokens x-generated-tokens
x-finish-reason x-request-id retry-after x-ratelimit-limit-tokens x-ratelimit-remaining-tokens
x-ratelimit-reset-tokens""".split()
"""Those that an allowed web page may read."""


def json_response(
    value: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def error_response(error: RequestError, dialect: Dialect) -> Response:
    headers = _ERROR_HEADERS.get(error.fault)
    return json_response(dialect.error_body(error), dialect.status(error.fault), headers)


@asynccontextmanager
async def deadline(seconds: float, spent_s: float = 0) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds - spent_s):
            yield
    except TimeoutError:
        message = f"The request passed its deadline of {seconds:g} s."
        raise RequestError(message, Fault.DEADLINE) from None


async def whole_reply(job: Job, exchange: Exchange) -> Response:
    await job.wait_until(job.finished)
    results = job.results()
    headers = _describe(job)
    headers["x-generated-tokens"] = str(sum(len(result.updates) for result in results))
    if isinstance(exchange, NativeExchange) and results[0].finish:
        headers["x-finish-reason"] = ", ".join(str(result.finish) for result in results)
    if exchange.replies_in_text:
        return PlainTextResponse(exchange.reply(results), headers=headers)
    return json_response(exchange.reply(results), headers=headers)


async def streamed_reply(
    job: Job, exchange: Exchange, dialect: Dialect, account: Account, deadline_s: float
) -> Response:
    """It waits a while for each row's first token, so that a refusal still gets its own status."""
    first, is_only = await _events_or_silence(job, exchange)

    async def body() -> AsyncIterator[bytes]:
        yield _encoded(first, dialect)
        is_last = is_only
        try:
            while not is_last:
                async with deadline(deadline_s, account.seconds):
                    events, is_last = await _events_or_silence(job, exchange)
                yield _encoded(events, dialect)
        except RequestError as error:
            account.error = error
            yield _encoded([dialect.error_body(error), *exchange.failure_events(error)], dialect)

    described = {} if first is None else _describe(job)
    return StreamingResponse(body(), headers=_STREAM_HEADERS | described)


async def _events_or_silence(job: Job, exchange: Exchange) -> tuple[list[object] | None, bool]:
    """Tokens that make no event, as those of a call do, are silence too."""
    try:
        async with asyncio.timeout(KEEP_ALIVE_S):
            while True:
                events, is_last = await next_events(job, exchange)
                if events or is_last:
                    return events, is_last
    except TimeoutError:
        return None, False


async def next_events(job: Job, exchange: Exchange) -> tuple[list[object], bool]:
    """Wait for a stream's next events. Also returns whether they are its last."""
    await job.wait_until(lambda: job.started() and job.has_news())
    events = [event for row, news in job.take_news() for event in exchange.events(row, news)]
    is_last = job.finished()
    if is_last:
        events += exchange.closing_events()
    return events, is_last


def _describe(job: Job) -> dict[str, str]:
    starts = [result.start for result in job.results()]
    # Several only if replicas went on differing, as they can in a redeploy.
    answered = dict.fromkeys(
        (quote(s.model, safe="/@:", errors="replace"), s.version) for s in starts
    )
    return {
        "x-adapter": ", ".join(name for name, _ in answered),
        "x-adapter-version": ", ".join(version for _, version in answered),
        "x-batch-size": str(job.group_size),
        "x-prompt-tokens": str(sum(start.prompt_tokens for start in starts)),
    }


def _encoded(events: Iterable[Any] | None, dialect: Dialect) -> bytes:
    """A string is sent bare, as `[DONE]` must be. Silence is a comment, which clients skip."""
    if events is None:
        return format_sse_event(comment="waiting")
    return b"".join(
        format_sse_event(
            data_str=event if isinstance(event, str) else to_json(event),
            event=event["type"] if dialect.names_events else None,
        )
        for event in events
    )
