"""Run a long series of jobs through a host, with its batch full and little held in memory."""

import queue
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from serve_app.errors import RequestError
from serve_app.events import Event, Failure, Notice, Output, Result, is_last
from serve_app.messages import RowSpec
from serve_app.runtime.host import ModelHost

Tag = TypeVar("Tag")

_LOOKAHEAD = 16  # batches that may finish behind one long answer before the batch drains


@dataclass
class _Job(Generic[Tag]):
    tag: Tag
    outputs: dict[str, list[Output]] = field(default_factory=dict)
    error: RequestError | None = None


def complete_in_order(
    host: ModelHost, jobs: Iterable[tuple[Tag, Sequence[RowSpec] | RequestError]], batch_rows: int
) -> Iterator[tuple[Tag, list[Result] | RequestError]]:
    """Each job's tag, with its results or its first error. A job may be an error already."""
    inbox: queue.SimpleQueue[list[Event]] = queue.SimpleQueue()
    held: deque[_Job[Tag]] = deque()
    running: dict[str, _Job[Tag]] = {}
    ahead = iter(jobs)
    try:
        while True:
            due: list[RowSpec] = []
            while len(running) < batch_rows and len(held) < _LOOKAHEAD * batch_rows:
                entry = next(ahead, None)
                if entry is None:
                    break
                tag, specs = entry
                job = _Job(tag)
                held.append(job)
                if isinstance(specs, RequestError):
                    job.error = specs
                    continue
                job.outputs = {spec.id: [] for spec in specs}
                running |= dict.fromkeys(job.outputs, job)
                due += (replace(spec, request_id=specs[0].id) for spec in specs)
            if due:
                host.submit(due, inbox.put)
            if not held:
                return
            if running.keys().isdisjoint(held[0].outputs):
                job = held.popleft()
                yield job.tag, job.error or Result.of_rows(job.outputs.values())
                continue
            for event in inbox.get():
                job = running[event.row_id]
                if is_last(event):
                    del running[event.row_id]
                if isinstance(event, Failure):
                    job.error = job.error or event.error
                elif not isinstance(event, Notice):
                    job.outputs[event.row_id].append(event)
    finally:
        host.cancel(running)
