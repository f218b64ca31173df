"""One request's rows, from admission to their last events."""

import asyncio
import time
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from serve_app.errors import Fault, RequestError
from serve_app.events import (
    Compiled,
    Event,
    Held,
    Output,
    Pooled,
    Result,
    Start,
    Update,
    is_last,
)
from serve_app.messages import RowSpec
from serve_app.serving.wire.link import RETRY_AFTER_S, Lost, ModelLink, replica_lost
from serve_app.serving.wire.queue import Place

_MOST_RESTARTS = 2  # in a redeploy, replicas may differ for minutes

Enqueue = Callable[[RowSpec], Awaitable[int]]
"""Hands a row to the batcher, and returns the size of its group."""


@dataclass(eq=False)
class _Progress:
    spec: RowSpec
    retries_left: int
    outputs: list[Output] = field(default_factory=list)
    taken: int = 0
    """How many of `outputs` the client has been given."""
    has_compiled: bool = False
    start: Start | None = None
    tokens: int = 0
    """What its latest try has used. A hook may still be holding that text."""

    def forget(self) -> None:
        self.outputs = []
        self.has_compiled = False
        self.start = None
        self.tokens = 0

    @property
    def may_be_compiling(self) -> bool:
        """A client's grammar could crash the replica that compiles it, and then each next one."""
        return self.spec.has_a_grammar and not self.has_compiled


class Job:
    def __init__(
        self,
        name: str,
        specs: list[RowSpec],
        link: ModelLink,
        enqueue: Enqueue,
        place: Place,
        retries: int,
    ) -> None:
        self.group_size = 0
        self.first_token_at = 0.0
        self._failed_start: Start | None = None
        self._name = name
        self._link = link
        self._enqueue = enqueue
        request_id = uuid.uuid4().hex
        specs = [replace(spec, request_id=request_id, reports_compiling=True) for spec in specs]
        self._rows = [_Progress(spec, retries) for spec in specs]
        self._place = place
        self._unsent: deque[_Progress] = deque()
        self._versions: set[str] = set()
        self._restarts_left = _MOST_RESTARTS
        self._error: RequestError | None = None
        self._changed = asyncio.Event()

    def start(self) -> None:
        self._place.empty()
        self._unsent = deque(self._rows)
        for row in self._rows:
            row.forget()
        self._send_more()

    def started(self) -> bool:
        """Whether each row that was sent has a token, and so cannot be refused any more."""
        return all(row.outputs for row in self._rows[: len(self._rows) - len(self._unsent)])

    def finished(self) -> bool:
        return all(row.outputs and is_last(row.outputs[-1]) for row in self._rows)

    def has_news(self) -> bool:
        return any(row.taken < len(row.outputs) for row in self._rows)

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._error:
                raise self._error
            await self._changed.wait()
            self._changed.clear()

    def take_news(self) -> Iterator[tuple[int, Update]]:
        """Updates for the client. A row that has given any can no longer start again."""
        for index, row in enumerate(self._rows):
            news = row.outputs[row.taken :]
            row.taken = len(row.outputs)
            yield from ((index, update) for update in news if isinstance(update, Update))

    def results(self) -> list[Result]:
        return Result.of_rows(row.outputs for row in self._rows)

    def first_start(self) -> Start | None:
        return next((row.start for row in self._rows if row.start), self._failed_start)

    def tokens_used(self, rows_per_prompt: int) -> tuple[int, int]:
        """Those of the prompts and of the answers, as `usage` counts them. No retry adds any."""
        prompts = {}
        for index, row in enumerate(self._rows):
            if row.start:
                prompts[index // rows_per_prompt] = row.start.prompt_tokens
        return sum(prompts.values()), sum(row.tokens for row in self._rows)

    def close(self) -> None:
        self._link.abandon(row.spec.id for row in self._rows)

    def _send_more(self) -> None:
        """A request with many rows sends them as its share of the queue allows."""
        while self._unsent and self._place.take():
            self._send(self._unsent.popleft())

    def _send(self, row: _Progress, delay_s: float = 0) -> None:
        """Each try has an id of its own, so that a late event of the last one is not mistaken."""
        row.spec = replace(row.spec, id=f"{self._name}/{uuid.uuid4().hex[:16]}")
        row.forget()
        self._link.expect(row.spec, partial(self._receive, row))
        self._link.spawn(self._join_a_group(row.spec, delay_s))

    async def _join_a_group(self, spec: RowSpec, delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        self.group_size = max(await self._enqueue(spec), self.group_size)

    def _receive(self, row: _Progress, event: Event | Lost) -> None:
        if isinstance(event, Update | Pooled):
            row.outputs.append(event)
            row.start = row.start or event.start
            if isinstance(event, Update):
                row.tokens = max(row.tokens, len(row.outputs))
            self.first_token_at = self.first_token_at or time.monotonic()
            if is_last(event):
                self._place.give_back()
                self._send_more()
            if event.start:
                self._keep_to_one_version(event.start.version)
        elif isinstance(event, Held):
            row.start = row.start or event.start
            row.tokens = event.tokens
        elif isinstance(event, Compiled):
            row.has_compiled = True
        elif event is Lost.WITH_A_WITHDRAWN_CALL:
            self._send(row)
        elif event is Lost.DECLINED:  # it was not tried, so it keeps its retries
            self._send(row, RETRY_AFTER_S)
        elif event is Lost.WHILE_IT_RAN and row.may_be_compiling:
            message = (
                "The replica was lost while it read this request's grammar, so it is not retried."
            )
            self._fail(row, RequestError(message, Fault.GENERATION))
        elif isinstance(event, Lost):
            self._retry_or_fail(row, replica_lost())
        else:
            self._retry_or_fail(row, event.error, event.start)
        self._changed.set()

    def _keep_to_one_version(self, version: str) -> None:
        """If the adapter changed between two rows, all start again, unless a stream has begun."""
        self._versions.add(version)
        may_restart = len(self._versions) > 1 and self._restarts_left and not self._error
        if may_restart and not any(row.taken for row in self._rows):
            self._versions.clear()
            self._restarts_left -= 1
            self.close()
            self.start()

    def _retry_or_fail(
        self, row: _Progress, error: RequestError, start: Start | None = None
    ) -> None:
        if error.fault is not Fault.UNAVAILABLE or row.taken or not row.retries_left:
            self._failed_start = self._failed_start or start
            self._fail(row, error)
            return
        row.retries_left -= 1
        if row.may_be_compiling:  # and so it is retried at most once
            row.retries_left = 0
        self._send(row, RETRY_AFTER_S)

    def _fail(self, row: _Progress, error: RequestError) -> None:
        which = f" (item {self._rows.index(row)})" if len(self._rows) > 1 else ""
        self._error = self._error or RequestError(
            error.message + which, error.fault, error.field, error.code
        )
