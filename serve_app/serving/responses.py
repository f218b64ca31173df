"""Write replies: errors in their dialect, and generations whole or as a stream."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractContextManager, asynccontextmanager

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from serve_app.errors import Fault, RequestError
from serve_app.messages import Request
from serve_app.protocols.dialect import Dialect, Exchange, to_event, to_json
from serve_app.serving.job import Job
from serve_app.serving.logs import outcome_of
from serve_app.serving.metrics import RequestMetrics
from serve_app.serving.request_ids import safe_request_id

logger = logging.getLogger(__name__)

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
async def deadline(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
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
        metrics: RequestMetrics,
    ) -> None:
        super().__init__()
        self._exchange, self._dialect, self._start = exchange, dialect, start
        self._deadline_s, self._metrics = deadline_s, metrics
        self._job: Job | None = None
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name, began, outcome = request_id(scope), time.monotonic(), "disconnected"
        reason = None
        try:
            async with deadline(self._deadline_s):
                with self._start(name, self._exchange.requests) as self._job:
                    if self._exchange.stream:
                        await self._stream(self._job, send)
                    else:
                        await (await self._whole(self._job))(scope, receive, send)
            outcome = "ok"
        except RequestError as error:
            outcome, reason = error.fault.value, outcome_of(error)
            async with asyncio.timeout(_LAST_WORD_S):  # the client may have stopped reading
                if self._streaming:
                    await _send_events(send, [self._dialect.error_body(error)], last=True)
                else:
                    await error_response(error, self._dialect)(scope, receive, send)
        finally:
            self._record(name, outcome, reason or outcome, began)

    async def _whole(self, job: Job) -> Response:
        await job.wait_until(job.finished)
        results = job.results()
        headers = _describe(job) | {"x-generated-tokens": str(sum(len(r.updates) for r in results))}
        return json_response(self._exchange.reply(results), headers=headers)

    async def _stream(self, job: Job, send: Send) -> None:
        await job.wait_until(job.started)
        headers = Headers(_STREAM_HEADERS | _describe(job)).raw
        start = {"type": "http.response.start", "status": 200, "headers": headers}
        finished = False
        while not finished:
            await job.wait_until(job.has_news)
            events = [e for row, news in job.take_news() for e in self._exchange.events(row, news)]
            if finished := job.finished():
                events += self._exchange.closing_events()
            if not self._streaming:
                self._streaming = True
                await send(start)
            await _send_events(send, events, last=finished)

    def _record(self, name: str, outcome: str, described: str, began: float) -> None:
        results, seconds = self._job.results() if self._job else [], time.monotonic() - began
        first = self._job.first_token_at - began if self._job else 0
        self._metrics.record(outcome, results, first, seconds)
        model = results[0].start.model if results else None
        tokens = sum(len(result.updates) for result in results)
        logger.info(
            "Request %s: %s, %r, %d tokens, %.2f s", name, described, model, tokens, seconds
        )


def _describe(job: Job) -> dict[str, str]:
    prompts = sum(result.start.prompt_tokens for result in job.results())
    return {"x-batch-size": str(job.group_size), "x-prompt-tokens": str(prompts)}


async def _send_events(send: Send, events: Iterable[object], last: bool) -> None:
    body = "".join(map(to_event, events)).encode()
    await send({"type": "http.response.body", "body": body, "more_body": not last})
