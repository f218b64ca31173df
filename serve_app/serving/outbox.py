"""Collect the engine's events for one ingress, and hand them to the event loop in bundles."""

import asyncio
import threading
import time

from serve_app.messages import Event, Request, Update, is_last


class Outbox:
    def __init__(self, carrier: str, interval_s: float) -> None:
        self.carrier = carrier
        self.open_rows: set[str] = set()
        self._interval_s = interval_s
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._events: list[Event] = []
        self._due = asyncio.Event()
        self._last_sent = 0.0

    def expect(self, requests: list[Request]) -> None:
        self.open_rows.update(request.id for request in requests)

    def put(self, events: list[Event]) -> None:
        """Called on the engine's thread. A row's first and last events are never held."""
        with self._lock:
            self._events += events
        now = time.monotonic()
        is_middle = all(isinstance(e, Update) and not (e.start or e.finish) for e in events)
        if not is_middle or now - self._last_sent >= self._interval_s:
            self._last_sent = now
            self._loop.call_soon_threadsafe(self._due.set)

    async def take(self) -> list[Event]:
        await self._due.wait()
        self._due.clear()
        with self._lock:
            events, self._events = self._events, []
        self.open_rows.difference_update(e.request_id for e in events if is_last(e))
        return events
