"""The rows that a host holds, each from `submit` until its last event."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from serve_app.engine.tasks.row import Row
from serve_app.messages import Event, RowSpec, Update, is_last
from serve_app.runtime.catalog.row_adapters import RowAdapters
from serve_app.runtime.loaded import LoadedAdapter
from serve_app.runtime.sharing import Scopes

Sink = Callable[[list[Event]], None]
"""Gets all of one step's events at once, on another thread. It must not block."""


@dataclass
class Ticket:
    spec: RowSpec
    sink: Sink
    loaded: LoadedAdapter | None = None
    row: Row | None = None
    cancelled: bool = False
    updates: list[Update] = field(default_factory=list)


class Tickets:
    """Any thread may use it."""

    def __init__(self, adapters: RowAdapters, scopes: Scopes) -> None:
        self.adapters = adapters
        self._scopes = scopes
        self._open: dict[str, Ticket] = {}
        self._lock = threading.Lock()

    def count(self) -> int:
        with self._lock:
            return len(self._open)

    def specs(self) -> list[RowSpec]:
        with self._lock:
            return [ticket.spec for ticket in self._open.values()]

    def open(self, specs: Sequence[RowSpec], sink: Sink) -> list[Ticket]:
        tickets = [Ticket(spec, sink) for spec in specs]
        with self._lock:
            self._open |= {ticket.spec.id: ticket for ticket in tickets}
        return tickets

    def attach(self, ticket: Ticket, row: Row) -> None:
        with self._lock:
            ticket.row = row
            row.cancelled = ticket.cancelled

    def cancel(self, row_ids: Iterable[str]) -> None:
        with self._lock:
            for ticket in filter(None, map(self._open.get, row_ids)):
                ticket.cancelled = True
                if ticket.row:
                    ticket.row.cancelled = True

    def deliver(self, events: list[Event]) -> None:
        by_sink: defaultdict[Sink, list[Event]] = defaultdict(list)
        with self._lock:
            for event in events:
                ticket = self._open.get(event.row_id)
                if ticket is None:
                    continue
                by_sink[ticket.sink].append(event)
                if isinstance(event, Update):
                    ticket.updates.append(event)
                if is_last(event):
                    self._close(ticket, is_answered=isinstance(event, Update))
        for sink, its_events in by_sink.items():
            sink(its_events)

    def _close(self, ticket: Ticket, is_answered: bool) -> None:
        del self._open[ticket.spec.id]
        if ticket.loaded:
            self.adapters.release(ticket.loaded)
        if is_answered and ticket.row:
            self._scopes.remember(ticket.spec.prompt, ticket.row, ticket.updates)
