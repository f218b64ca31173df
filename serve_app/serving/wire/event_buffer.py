"""Collect the engine's events for one ingress, and hand them to the event loop in bundles."""

import asyncio
import math
import threading
import time

from serve_app.events import Event, Held, Update, is_last
from serve_app.messages import RowSpec


class EventBuffer:
    """Each row in a bundle costs the ingress and the proxy a message, so busier means rarer."""

    def __init__(self, stream_id: str, interval_s: float, max_slowdown: float = 1) -> None:
        self.stream_id = stream_id
        self.open_rows: set[str] = set()
        self._interval_s = interval_s
        self._max_slowdown = max_slowdown
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._held: list[Event] = []
        self._ready: list[Event] = []
        self._due = asyncio.Event()
        self._last_sent = -math.inf

    def expect(self, specs: list[RowSpec]) -> None:
        self.open_rows.update(spec.id for spec in specs)

    def put(self, events: list[Event]) -> None:
        """Called on the engine's thread. A row's first and last events are never held."""
        now = time.monotonic()
        with self._lock:
            self._held += events
            waiting = {event.row_id for event in self._held}
            slowdown = min(math.sqrt(len(waiting)), self._max_slowdown)
            if now - self._last_sent >= self._interval_s * slowdown:
                self._last_sent = now
                leaving = waiting
            else:
                leaving = {event.row_id for event in events if not _may_wait(event)}
            if leaving:
                self._ready += [event for event in self._held if event.row_id in leaving]
                self._held = [event for event in self._held if event.row_id not in leaving]
                self._loop.call_soon_threadsafe(self._due.set)

    async def take(self) -> list[Event]:
        await self._due.wait()
        self._due.clear()
        with self._lock:
            events = self._ready
            self._ready = []
        self.open_rows.difference_update(e.row_id for e in events if is_last(e))
        return events


def _may_wait(event: Event) -> bool:
    if isinstance(event, Held):
        return not event.start
    return isinstance(event, Update) and not (event.start or event.finish)
