"""The rows that a host holds, each from `submit` until its last event."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from serve_app.engine.interface import Engine
from serve_app.engine.tasks.row import Row
from serve_app.events import Event, Failure, Notice, Pooled, Update, is_last
from serve_app.messages import RowSpec
from serve_app.runtime.catalog.row_adapters import RowAdapters
from serve_app.runtime.loaded import LoadedAdapter
from serve_app.runtime.parts import Parts, whole_id
from serve_app.runtime.sharing import Scopes

Sink = Callable[[list[Event]], None]
"""Gets all of one step's events at once, on another thread. It must not block."""
StartRows = Callable[[Engine, list[Row]], None]
"""Hands rows that are ready to their engine."""


@dataclass
class Ticket:
    spec: RowSpec
    sink: Sink
    loaded: LoadedAdapter | None = None
    load_s: float = 0
    rows: list[Row] = field(default_factory=list)
    parts: Parts | None = None
    """If it runs as several rows."""
    cancelled: bool = False
    updates: list[Update] = field(default_factory=list)


class Tickets:
    """Any thread may use it."""

    def __init__(self, adapters: RowAdapters, scopes: Scopes, start: StartRows) -> None:
        self.start = start
        self.adapters = adapters
        self._scopes = scopes
        self._open: dict[str, Ticket] = {}
        self._lock = threading.Lock()

    def count(self) -> int:
        """The rows that they keep an engine busy with. Each beam and each window is one."""
        with self._lock:
            return sum(max(1, _open_rows(ticket)) for ticket in self._open.values())

    def specs(self) -> list[RowSpec]:
        with self._lock:
            return [ticket.spec for ticket in self._open.values()]

    def open(self, specs: Sequence[RowSpec], sink: Sink) -> list[Ticket]:
        tickets = [Ticket(spec, sink) for spec in specs]
        with self._lock:
            self._open |= {ticket.spec.id: ticket for ticket in tickets}
        return tickets

    def attach(self, ticket: Ticket, rows: list[Row]) -> None:
        with self._lock:
            ticket.rows += rows
            if ticket.cancelled:
                _cancel(ticket)

    def cancel(self, row_ids: Iterable[str]) -> None:
        with self._lock:
            for ticket in filter(None, map(self._open.get, row_ids)):
                _cancel(ticket)

    def deliver(self, events: list[Event]) -> None:
        whole_events = [each for event in events for each in self._of_the_whole_row(event)]
        by_sink: defaultdict[Sink, list[Event]] = defaultdict(list)
        with self._lock:
            for event in whole_events:
                ticket = self._open.get(event.row_id)
                if ticket is None:
                    continue
                by_sink[ticket.sink].append(
                    _timed(event, ticket) if ticket.spec.is_traced else event
                )
                if isinstance(event, Update):
                    ticket.updates.append(event)
                if is_last(event):
                    self._close(ticket, is_answered=isinstance(event, Update))
        for sink, its_events in by_sink.items():
            sink(its_events)

    def _of_the_whole_row(self, event: Event) -> Sequence[Event]:
        ticket = None if event.row_id in self._open else self._open.get(whole_id(event.row_id))
        if not (ticket and ticket.parts and ticket.loaded):
            return [event]
        if isinstance(event, Failure | Notice):
            return [replace(event, row_id=ticket.spec.id)]
        try:
            following = ticket.parts.take(event)
        except Exception as error:
            return [replace(ticket.rows[0].fail(error), row_id=ticket.spec.id)]
        rows = [each for each in following if isinstance(each, Row)]
        if rows:
            self.attach(ticket, rows)
            self.start(ticket.loaded.engine, rows)
        return [each for each in following if not isinstance(each, Row)]

    def _close(self, ticket: Ticket, is_answered: bool) -> None:
        del self._open[ticket.spec.id]
        if ticket.loaded:
            self.adapters.release(ticket.loaded)
        if ticket.parts:
            _cancel(ticket)  # one part's failure ends the others
        elif is_answered and ticket.rows[0].task.beam_count == 1:
            self._scopes.remember(ticket.spec, ticket.rows[0], ticket.updates)


def _timed(event: Event, ticket: Ticket) -> Event:
    if not (isinstance(event, Update | Pooled) and event.start):
        return event
    prompt_s = time.monotonic() - ticket.rows[0].began_at
    return replace(event, start=replace(event.start, load_s=ticket.load_s, prompt_s=prompt_s))


def _cancel(ticket: Ticket) -> None:
    ticket.cancelled = True
    for row in ticket.rows:
        row.cancelled = True


def _open_rows(ticket: Ticket) -> int:
    return sum(row.task.beam_count for row in ticket.rows if not row.finished)
