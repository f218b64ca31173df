"""The replica's end of the wire: start a group's rows, and stream their events back."""

from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from typing import Protocol

from serve_app.events import Event
from serve_app.messages import RowSpec
from serve_app.serving.wire.event_buffer import EventBuffer
from serve_app.serving.wire.messages import Accepted, Group, Reply


class Host(Protocol):
    def submit(self, specs: Sequence[RowSpec], sink: Callable[[list[Event]], None]) -> None: ...

    def cancel(self, row_ids: Collection[str]) -> None: ...


class EventStreams:
    def __init__(self, host: Host, interval_s: float, max_slowdown: float) -> None:
        self._host = host
        self._pace = (interval_s, max_slowdown)
        self._buffers: dict[str, EventBuffer] = {}

    async def run(self, group: Group) -> AsyncGenerator[Reply, None]:
        """messages.py says which call the group's events come back on."""
        buffer = self._buffers.get(group.stream_key) or EventBuffer(group.id, *self._pace)
        self._host.submit(group.rows, buffer.put)
        buffer.expect(group.rows)
        if buffer.stream_id != group.id:
            yield Accepted(buffer.stream_id)
            return
        self._buffers[group.stream_key] = buffer
        try:
            yield Accepted(group.id)
            while buffer.open_rows:
                events = await buffer.take()
                if events:
                    yield events
        finally:
            del self._buffers[group.stream_key]
            self._host.cancel(buffer.open_rows)
