"""One request's rows, from admission to their last events."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial

from serve_app.errors import Fault, RequestError
from serve_app.messages import Chat, Compiled, Event, Request, Result, Start, Update
from serve_app.serving.wire.link import Lost, ModelLink, replica_lost

RETRY_AFTER_S = 0.5

Enqueue = Callable[[Request], Awaitable[int]]
"""Hands a row to the batcher, and returns the size of its group."""


class Job:
    def __init__(
        self, name: str, requests: list[Request], link: ModelLink, enqueue: Enqueue, retries: int
    ) -> None:
        self.group_size = 0
        self.first_token_at = 0.0
        self.failed_start: Start | None = None
        self._name, self._requests, self._link, self._enqueue = name, requests, link, enqueue
        self._group = uuid.uuid4().hex
        self._compiled: set[int] = set()
        self._retries = [retries] * len(requests)
        self._ids = [""] * len(requests)
        self._updates: list[list[Update]] = [[] for _ in requests]
        self._taken = [0] * len(requests)
        self._error: RequestError | None = None
        self._changed = asyncio.Event()
        for index in range(len(requests)):
            self._start(index)

    def started(self) -> bool:
        """Once every row has a token, none can be refused any more."""
        return all(self._updates)

    def finished(self) -> bool:
        return all(updates and updates[-1].finish for updates in self._updates)

    def has_news(self) -> bool:
        return self._taken != [len(updates) for updates in self._updates]

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._error:
                raise self._error
            await self._changed.wait()
            self._changed.clear()

    def take_news(self) -> Iterator[tuple[int, Update]]:
        """Updates for the client. A row that has given any can no longer start again."""
        for index, updates in enumerate(self._updates):
            news, self._taken[index] = updates[self._taken[index] :], len(updates)
            yield from ((index, update) for update in news)

    def results(self) -> list[Result]:
        return [Result.of(updates) for updates in self._updates if updates]

    def close(self) -> None:
        self._link.abandon(self._ids)

    def _start(self, index: int, delay_s: float = 0) -> None:
        self._updates[index] = []
        self._ids[index] = f"{self._name}/{uuid.uuid4().hex[:16]}"
        request = replace(
            self._requests[index], id=self._ids[index], group=self._group, reports_compiling=True
        )
        self._compiled.discard(index)
        self._link.expect(request, partial(self._receive, index))
        self._link.spawn(self._submit(request, delay_s))

    async def _submit(self, request: Request, delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        self.group_size = max(await self._enqueue(request), self.group_size)

    def _receive(self, index: int, event: Event | Lost) -> None:
        if isinstance(event, Update):
            self._updates[index].append(event)
            self.first_token_at = self.first_token_at or time.monotonic()
        elif isinstance(event, Compiled):
            self._compiled.add(index)
        elif event is Lost.WITH_A_WITHDRAWN_CALL:
            self._start(index)
        elif event is Lost.WHILE_IT_RAN and self._was_compiling_a_grammar(index):
            message = (
                "The replica was lost while it read this request's grammar, so it is not retried."
            )
            self._fail(index, RequestError(message, Fault.GENERATION))
        else:
            error = replica_lost() if isinstance(event, Lost) else event.error
            if error.fault is Fault.UNAVAILABLE and self._retries[index] and not self._taken[index]:
                # A crash can also take the first reply with it, so such a row has one more try.
                self._retries[index] -= (
                    self._retries[index] if self._was_compiling_a_grammar(index) else 1
                )
                self._start(index, RETRY_AFTER_S)
            else:
                self.failed_start = self.failed_start or getattr(event, "start", None)
                self._fail(index, error)
        self._changed.set()

    def _fail(self, index: int, error: RequestError) -> None:
        which = f" (item {index})" if len(self._requests) > 1 else ""
        self._error = self._error or RequestError(error.message + which, error.fault, error.field)

    def _was_compiling_a_grammar(self, index: int) -> bool:
        """That is native code on a client's input. If it killed one replica, it would kill all."""
        request = self._requests[index]
        tools = request.prompt.tools if isinstance(request.prompt, Chat) else None
        return (
            bool(request.options.grammar or (tools and tools.required))
            and index not in self._compiled
        )
