"""The replica's end of the wire: start a group's rows, and stream their events back."""

from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import Protocol

from serve_app.messages import Event, Request
from serve_app.serving.wire.event_buffer import EventBuffer
from serve_app.serving.wire.messages import Accepted, Group, Reply


class Host(Protocol):
    def submit(self, requests: Sequence[Request], sink: Callable[[list[Event]], None]) -> None: ...

    def cancel(self, request_ids: Iterable[str]) -> None: ...


class EventStreams:
    def __init__(self, host: Host, interval_s: float, max_slowdown: float) -> None:
        self._host, self._pace = host, (interval_s, max_slowdown)
        self._buffers: dict[str, EventBuffer] = {}

    async def run(self, group: Group) -> AsyncGenerator[Reply, None]:
        """wire.py says which call the group's events come back on."""
        buffer = self._buffers.get(group.ingress) or EventBuffer(group.id, *self._pace)
        self._host.submit(group.requests, buffer.put)
        buffer.expect(group.requests)
        if buffer.carrier != group.id:
            yield Accepted(buffer.carrier)
            return
        self._buffers[group.ingress] = buffer
        try:
            yield Accepted(group.id)
            while buffer.open_rows:
                if events := await buffer.take():
                    yield events
        finally:
            del self._buffers[group.ingress]
            self._host.cancel(buffer.open_rows)
