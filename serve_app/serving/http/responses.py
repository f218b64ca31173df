"""Write replies: errors in their dialect, and generations whole or as a stream."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractContextManager, asynccontextmanager
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from serve_app.errors import Fault, RequestError
from serve_app.messages import Request
from serve_app.protocols.dialect import Dialect, Exchange, to_event, to_json
from serve_app.serving.request_ids import safe_request_id
from serve_app.serving.wire.job import Job

_ERROR_HEADERS = {
    Fault.OVERLOADED: {"retry-after": "1"},
    Fault.UNAVAILABLE: {"retry-after": "5"},
    Fault.UNAUTHORIZED: {"www-authenticate": "Bearer"},
}
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
_LAST_WORD_S = 5


def json_response(
    value: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def error_response(error: RequestError, dialect: Dialect) -> Response:
    headers = _ERROR_HEADERS.get(error.fault)
    return json_response(dialect.error_body(error), dialect.status(error.fault), headers)


def request_id(scope: Scope) -> str:
    """Serve takes it from the client or makes one, and returns it as `x-request-id`."""
    return safe_request_id(Headers(scope=scope).get("x-request-id", "-"))


@asynccontextmanager
async def deadline(seconds: float, spent_s: float = 0) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds - spent_s):
            yield
    except TimeoutError:
        message = f"The request passed its deadline of {seconds:g} s."
        raise RequestError(message, Fault.DEADLINE) from None


class Generation(Response):
    """Runs the rows while it is being sent. Serve cancels it when the client goes away."""

    def __init__(
        self,
        exchange: Exchange,
        dialect: Dialect,
        start: Callable[[str, list[Request]], AbstractContextManager[Job]],
        deadline_s: float,
    ) -> None:
        super().__init__()
        self._exchange, self._dialect, self._start = exchange, dialect, start
        self._deadline_s = deadline_s
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._start(request_id(scope), self._exchange.requests) as job:
                async with deadline(self._deadline_s):
                    if self._exchange.stream:
                        await self._stream(job, send)
                    else:
                        await (await self._whole(job))(scope, receive, send)
        except RequestError as error:
            async with asyncio.timeout(_LAST_WORD_S):  # the client may have stopped reading
                if self._streaming:
                    await _send_events(send, [self._dialect.error_body(error)], last=True)
                else:
                    await error_response(error, self._dialect)(scope, receive, send)

    async def _whole(self, job: Job) -> Response:
        await job.wait_until(job.finished)
        results = job.results()
        tokens = sum(result.generated_tokens for result in results)
        headers = _describe(job) | {"x-generated-tokens": str(tokens)}
        return json_response(self._exchange.reply(results), headers=headers)

    async def _stream(self, job: Job, send: Send) -> None:
        is_last = False
        while not is_last:
            events, is_last = await next_events(job, self._exchange)
            if not self._streaming:
                self._streaming = True
                headers = Headers(_STREAM_HEADERS | _describe(job)).raw
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            await _send_events(send, events, is_last)


async def next_events(job: Job, exchange: Exchange) -> tuple[list[object], bool]:
    """Wait for a stream's next events. Also returns whether they are its last."""
    await job.wait_until(lambda: job.started() and job.has_news())
    events = [event for row, news in job.take_news() for event in exchange.events(row, news)]
    if is_last := job.finished():
        events += exchange.closing_events()
    return events, is_last


def _describe(job: Job) -> dict[str, str]:
    starts = [result.start for result in job.results()]
    # Several only if an alias moved, or a folder changed, between two rows of one request.
    answered = dict.fromkeys(
        (quote(s.model, safe="/@", errors="replace"), s.version) for s in starts
    )
    return {
        "x-adapter": ", ".join(name for name, _ in answered),
        "x-adapter-version": ", ".join(version for _, version in answered),
        "x-batch-size": str(job.group_size),
        "x-prompt-tokens": str(sum(start.prompt_tokens for start in starts)),
    }


async def _send_events(send: Send, events: Iterable[object], last: bool) -> None:
    body = "".join(map(to_event, events)).encode()
    await send({"type": "http.response.body", "body": body, "more_body": not last})
