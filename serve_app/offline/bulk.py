"""Run a long series of jobs through a host, with its batch full and little held in memory."""

import queue
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from serve_app.errors import RequestError
from serve_app.messages import Event, Failure, Request, Result, Update, is_last
from serve_app.runtime.host import ModelHost

Tag = TypeVar("Tag")

_LOOKAHEAD = 16  # batches that may finish behind one long answer before the batch drains


@dataclass
class _Job(Generic[Tag]):
    tag: Tag
    updates: dict[str, list[Update]] = field(default_factory=dict)
    error: RequestError | None = None


def complete_in_order(
    host: ModelHost, jobs: Iterable[tuple[Tag, Sequence[Request] | RequestError]], batch_rows: int
) -> Iterator[tuple[Tag, list[Result] | RequestError]]:
    """Each job's tag, with its results or its first error. A job may be an error already."""
    inbox: queue.SimpleQueue[list[Event]] = queue.SimpleQueue()
    held: deque[_Job[Tag]] = deque()
    running: dict[str, _Job[Tag]] = {}
    ahead, sink = iter(jobs), inbox.put
    try:
        while True:
            due: list[Request] = []
            while len(running) < batch_rows and len(held) < _LOOKAHEAD * batch_rows:
                if (entry := next(ahead, None)) is None:
                    break
                tag, requests = entry
                held.append(job := _Job(tag))
                if isinstance(requests, RequestError):
                    job.error = requests
                    continue
                job.updates = {request.id: [] for request in requests}
                running |= dict.fromkeys(job.updates, job)
                # So that a job's rows all get one side of a weighted alias.
                due += (replace(each, user=each.user or requests[0].id) for each in requests)
            if due:
                host.submit(due, sink)
            if not held:
                return
            if running.keys().isdisjoint(held[0].updates):
                job = held.popleft()
                yield job.tag, job.error or [Result.of(each) for each in job.updates.values()]
                continue
            for event in inbox.get():
                job = (running.pop if is_last(event) else running.__getitem__)(event.request_id)
                if isinstance(event, Failure):
                    job.error = job.error or event.error
                elif isinstance(event, Update):
                    job.updates[event.request_id].append(event)
    finally:
        host.cancel(running)
