"""Whose turn it is to enter the batch, and who gives way when it is full.

Priority decides first. Then the batch is shared evenly between keys, and then between a key's
requests.
"""

import heapq
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from serve_app.engine.continuous.sequence import Sequence

MOST_OVERTAKEN = 64
"""A sequence lets this many others pass, because it does not fit or because they outrank it."""


class Claim(NamedTuple):
    """What a waiting row's key and request would have of the batch, once it runs."""

    priority: int
    key: str
    of_key: int
    of_request: int


class Shares:
    """How many running sequences each key and each request has."""

    def __init__(self, running: Iterable[Sequence] = ()) -> None:
        self.of_key = Counter[str]()
        self.of_request = Counter[str]()
        for sequence in running:
            self.add(sequence, 1)

    def add(self, sequence: Sequence, count: int) -> None:
        self.of_key[sequence.key] += count
        self.of_request[sequence.request_id] += count

    def claim(self, lead: Sequence) -> Claim:
        beams = len(lead.beams)
        of_request = self.of_request[lead.request_id] + beams
        return Claim(lead.priority, lead.key, self.of_key[lead.key] + beams, of_request)

    def excess(self, lead: Sequence) -> tuple[int, int, int]:
        """The row with the largest gives way first."""
        return lead.priority, self.of_key[lead.key], self.of_request[lead.request_id]

    def yields(self, lead: Sequence, claim: Claim) -> bool:
        """It is never left with less than the other gets, which would only swap their places."""
        if lead.priority != claim.priority:
            return lead.priority > claim.priority
        if lead.key != claim.key:
            return self.of_key[lead.key] - len(lead.beams) >= claim.of_key
        return self.of_request[lead.request_id] - len(lead.beams) >= claim.of_request


def by_who_gives_way(running: list[Sequence], claim: Claim | None = None) -> Iterator[Sequence]:
    """Again and again, the newest row of what is then the largest share, if it yields."""
    shares = Shares(running)
    left = [each for each in reversed(running) if each.lead is each]
    while left := [each for each in left if claim is None or shares.yields(each, claim)]:
        lead = max(left, key=shares.excess)
        left.remove(lead)
        shares.add(lead, -len(lead.beams))
        yield lead


class _Request(NamedTuple):
    """Within a key, a starved one comes first, then the smallest, then the longest idle."""

    can_wait: bool
    running: int
    age: tuple[int, int]
    id: str


class Turns:
    """The waiting requests."""

    def __init__(
        self, waiting: Iterable[Sequence], shares: Shares, last_turns: Mapping[str, int]
    ) -> None:
        """The caller keeps `shares` up to date."""
        self._shares = shares
        self._rows: dict[str, deque[Sequence]] = {}
        for sequence in waiting:
            self._rows.setdefault(sequence.request_id, deque()).append(sequence)
        self._ages = {
            request_id: (last_turns.get(request_id, 0), place)
            for place, request_id in enumerate(self._rows)
        }
        self._heaps: dict[tuple[int, str], list[_Request]] = {}
        """By priority and key."""
        for request_id in self._rows:
            self.again(request_id)

    def __bool__(self) -> bool:
        return any(self._heaps.values())

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._rows

    def next(self) -> Sequence:
        group = min((each for each, heap in self._heaps.items() if heap), key=self._order)
        return self._rows[heapq.heappop(self._heaps[group]).id].popleft()

    def again(self, request_id: str) -> None:
        if not self._rows[request_id]:
            return
        first = self._rows[request_id][0]
        running = self._shares.of_request[request_id]
        can_wait = first.overtaken < MOST_OVERTAKEN
        request = _Request(can_wait, running, self._ages[request_id], request_id)
        heapq.heappush(self._heaps.setdefault((first.priority, first.key), []), request)

    def outrank(self, priority: int) -> None:
        """A row of this priority has started. One that has let enough pass is next, at that one."""
        for (lower, _), heap in list(self._heaps.items()):
            if lower <= priority or not heap:
                continue
            first = self._rows[heap[0].id][0]
            first.outranked += 1
            if first.outranked >= MOST_OVERTAKEN:
                first.priority = priority
                first.overtaken = MOST_OVERTAKEN
                self.again(heapq.heappop(heap).id)

    def _order(self, group: tuple[int, str]) -> tuple[object, ...]:
        priority, key = group
        first = self._heaps[group][0]
        return first.can_wait, priority, self._shares.of_key[key], first
