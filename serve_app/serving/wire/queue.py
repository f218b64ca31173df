"""The rows that an ingress holds for one base, shared between keys and then between requests."""

from collections import Counter
from collections.abc import Callable

from serve_app.errors import Fault, RequestError
from serve_app.settings.server import Limits

_HELD_FOR_EACH_FREE = 3
"""A named key holds at most so many places for each that is free, so others always find some."""


class Queue:
    def __init__(self, limits: Limits, on_change: Callable[[int], None] = lambda _: None) -> None:
        self.rows = 0
        self._limits = limits
        self._on_change = on_change
        self._of_key = Counter[str]()
        self._bulk_requests = Counter[str]()

    def enter(self, key: str, rows: int = 1, beams: int = 1) -> "Place":
        """A request is admitted if its first row fits. Each beam takes a place."""
        place = Place(self, key, min(beams, self._limits.max_pending_rows), is_bulk=rows > 1)
        if not self._has_room(place):
            raise RequestError("The server's queue is full. Try again soon.", Fault.OVERLOADED)
        self._bulk_requests[key] += place.is_bulk
        self.count(key, place.size)
        return place

    def leave(self, place: "Place") -> None:
        self._bulk_requests[place.key] -= place.is_bulk
        self.count(place.key, -place.held)

    def may_grow(self, place: "Place") -> bool:
        """Bulk work takes at most half of what the other keys leave, in equal parts."""
        of_key = self._of_key[place.key]
        room = (self._limits.max_pending_rows - self.rows + of_key) / 2
        share = min(room / self._bulk_requests[place.key], self._limits.rows_at_once)
        return place.held + place.size <= share and of_key + place.size <= room

    def count(self, key: str, change: int) -> None:
        self.rows += change
        self._of_key[key] += change
        if not self._of_key[key]:
            del self._of_key[key]
        self._on_change(self.rows)

    def _has_room(self, place: "Place") -> bool:
        free = self._limits.max_pending_rows - self.rows
        has_enough = bool(place.key) and self._of_key[place.key] >= _HELD_FOR_EACH_FREE * free
        return place.size <= free and not has_enough


class Place:
    """One request's. It always has room for one row, and for more while its share allows."""

    def __init__(self, queue: Queue, key: str, size: int, is_bulk: bool) -> None:
        self.key = key
        self.size = size
        """What each of its rows takes."""
        self.is_bulk = is_bulk
        self._queue = queue
        self._rows = 0

    @property
    def held(self) -> int:
        return self.size * max(1, self._rows)

    def take(self) -> bool:
        """Whether one more row may be sent. If so, it is counted."""
        if self._rows and not self._queue.may_grow(self):
            return False
        self._resize(self._rows + 1)
        return True

    def give_back(self) -> None:
        self._resize(self._rows - 1)

    def empty(self) -> None:
        self._resize(0)

    def close(self) -> None:
        self._queue.leave(self)

    def _resize(self, rows: int) -> None:
        before = self.held
        self._rows = rows
        if self.held != before:
            self._queue.count(self.key, self.held - before)
