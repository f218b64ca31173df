"""Whose turn it is to enter the batch, and who gives way when it is full."""

import heapq
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping

from serve_app.engine.continuous.sequence import Sequence

MOST_OVERTAKEN = 64
"""A sequence that does not fit lets this many others pass. Then they wait, so that room appears."""


class Turns:
    """The waiting requests. A starved one comes first, then the smallest, then the longest idle."""

    def __init__(
        self, waiting: Iterable[Sequence], rows: Counter[str], last_turns: Mapping[str, int]
    ) -> None:
        """`rows` counts each request's running rows, and is kept up to date by the caller."""
        self._rows = rows
        self._queues: dict[str, deque[Sequence]] = {}
        for sequence in waiting:
            self._queues.setdefault(sequence.request_id, deque()).append(sequence)
        self._ages = {
            request_id: (last_turns.get(request_id, 0), place)
            for place, request_id in enumerate(self._queues)
        }
        self._heap = list(map(self._entry, self._queues))
        heapq.heapify(self._heap)

    def __bool__(self) -> bool:
        return bool(self._heap)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._queues

    def next(self) -> Sequence:
        *_, request_id = heapq.heappop(self._heap)
        return self._queues[request_id].popleft()

    def again(self, request_id: str) -> None:
        if self._queues[request_id]:
            heapq.heappush(self._heap, self._entry(request_id))

    def _entry(self, request_id: str) -> tuple[bool, int, tuple[int, int], str]:
        can_wait = self._queues[request_id][0].overtaken < MOST_OVERTAKEN
        return can_wait, self._rows[request_id], self._ages[request_id], request_id


def by_who_gives_way(running: list[Sequence]) -> Iterator[tuple[Sequence, int]]:
    """Again and again, the newest row of what is then the largest request.

    With each comes the number of sequences that its request has without it.
    """
    left = [each for each in reversed(running) if each.lead is each]
    sizes = Counter(each.request_id for each in running)
    while left:
        lead = max(left, key=lambda each: sizes[each.request_id])
        left.remove(lead)
        sizes[lead.request_id] -= len(lead.beams)
        yield lead, sizes[lead.request_id]
