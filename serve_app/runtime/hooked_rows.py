"""Pass rows through the hooks on their way in and out.

Each call has a thread of its own, so that one which hangs holds up no other request.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from serve_app.errors import Fault, RequestError
from serve_app.events import Event, Failure, Held, Output, Pooled, Update, is_last
from serve_app.messages import RowSpec
from serve_app.runtime.hooks import Hooks
from serve_app.runtime.tickets import Sink

Submit = Callable[[Sequence[RowSpec], Sink], None]


@dataclass
class _Open:
    sink: Sink
    is_in_a_hook: bool = True
    held: list[Output] = field(default_factory=list)


class HookedRows:
    """Each row gets exactly one last event, also if it is cancelled while a hook has it."""

    def __init__(self, hooks: Hooks, submit: Submit) -> None:
        self._hooks = hooks
        self._submit = submit
        self._open: dict[str, _Open] = {}
        self._lock = threading.RLock()

    def count(self) -> int:
        """Those that a hook has now."""
        with self._lock:
            return sum(row.is_in_a_hook for row in self._open.values())

    def submit(self, specs: Sequence[RowSpec], sink: Sink) -> None:
        with self._lock:
            self._open |= {spec.id: _Open(sink) for spec in specs}
        for _, of_one_request in groupby(specs, lambda spec: spec.request_id or spec.id):
            _on_a_thread(self._before, list(of_one_request))

    def cancel(self, row_ids: Iterable[str]) -> None:
        error = RequestError("The request was cancelled.", Fault.GENERATION)
        with self._lock:
            for row_id in row_ids:
                if row_id in self._open and self._open[row_id].is_in_a_hook:
                    self._end(row_id, [Failure(row_id, error)])

    def _before(self, specs: list[RowSpec]) -> None:
        changed = []
        for spec in specs:
            try:
                changed.append(self._hooks.before(spec))
            except Exception as error:
                self._end(spec.id, [Failure(spec.id, _for_the_client(error))])
        with self._lock:
            wanted = [spec for spec in changed if spec.id in self._open]
            for spec in wanted:
                self._open[spec.id].is_in_a_hook = False
            self._submit(wanted, self._receive)

    def _receive(self, events: list[Event]) -> None:
        for event in events:
            row = self._open[event.row_id]
            if self._hooks.has_after and isinstance(event, Update | Pooled):
                row.held.append(event)
                tokens = len(row.held) if isinstance(event, Update) else 0
                row.sink([Held(event.row_id, event.start, tokens)])
                if is_last(event):
                    row.is_in_a_hook = True
                    _on_a_thread(self._after, event.row_id, row.held)
            elif is_last(event):
                self._end(event.row_id, [event])
            else:
                row.sink([event])

    def _after(self, row_id: str, outputs: list[Output]) -> None:
        try:
            self._end(row_id, self._hooks.after(outputs))
        except Exception as error:
            self._end(row_id, [Failure(row_id, _for_the_client(error), outputs[0].start)])

    def _end(self, row_id: str, events: Sequence[Event]) -> None:
        with self._lock:
            row = self._open.pop(row_id, None)
        if row:
            row.sink(list(events))


def _for_the_client(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    return RequestError(f"The hooks could not be run: {type(error).__name__}.", Fault.GENERATION)


def _on_a_thread(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, name="hook", daemon=True).start()
