"""Decide which tokens of which sequences run in each step."""

import heapq
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from functools import cache

from serve_app.adapters.adapter import LoweredAdapter
from serve_app.engine.cache.blocks import BLOCK_SIZE
from serve_app.engine.cache.manager import CacheManager
from serve_app.engine.continuous.sequence import Chunk, Sequence, Work

_MOST_OVERTAKEN = 64
"""A sequence that does not fit lets this many others pass. Then they wait, so that room appears."""


class Scheduler:
    """Requests share the batch evenly, and each request's rows go in order.

    When blocks or slots run out, the newest sequence of the largest request gives its own back.
    """

    def __init__(
        self,
        caches: CacheManager,
        max_rows: int,
        step_tokens: int,
        adapters_fit: Callable[[Collection[LoweredAdapter]], bool],
    ) -> None:
        """`step_tokens` bounds a step's prompt tokens. Decoding is never held back by them."""
        self.caches = caches
        self.pool = caches.pool
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.reused_tokens = 0
        self._free_slots = list(range(max_rows))
        self._step_tokens = step_tokens
        self._adapters_fit = adapters_fit

    def schedule(self) -> Work:
        """The next step's work. Each chunk has the blocks and the slots that it writes to."""
        for sequence in self.running:
            sequence.trim_draft()
        self._make_room_to_decode()
        if self.waiting:
            self._admit()
        if not self.caches.has_states_for_drafts(self.running):
            self._drop_drafts()
        work = {each: each.next_chunk(1) for each in self.running if each.pending == 1}
        work |= self._share_out([each for each in self.running if each.pending > 1])
        self.caches.reserve(work)
        return work

    def shorten(self, sequence: Sequence, most_tokens: int) -> Work:
        """Schedule a shorter chunk in place of one that has failed."""
        sequence.draft = []
        work = {sequence: sequence.next_chunk(most_tokens)}
        self.caches.reserve(work)
        return work

    def commit(self, sequence: Sequence, chunk: Chunk, new_tokens: list[int]) -> None:
        """Record that `chunk` has run and gave `new_tokens`, and offer its blocks for reuse."""
        # Of a draft, only the tokens that came before the newest one count.
        known = len(sequence.tokens) + max(len(new_tokens) - 1, 0)
        sequence.computed = min(chunk.end, known)
        sequence.tokens += new_tokens
        sequence.scoring = sequence.scoring[chunk.scores :]
        sequence.draft = []
        sequence.known_blocks = len(chunk.blocks)
        self.caches.commit(sequence, chunk.start)
        if sequence.has_outgrown_its_keys:
            self._preempt(sequence)
            sequence.become_long()

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._stop(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def _make_room_to_decode(self) -> None:
        while not self._running_rows_fit():
            if any(sequence.draft for sequence in self.running):
                self._drop_drafts()
            else:
                newest, _ = next(_by_who_gives_way(self.running))
                self._preempt(newest)
        for sequence in self.running:
            self.caches.allocate(sequence)

    def _running_rows_fit(self) -> bool:
        has_blocks = sum(map(self.caches.missing_blocks, self.running)) <= self.pool.available
        return has_blocks and self.caches.window_demand(self.running) <= self.caches.window_capacity

    def _drop_drafts(self) -> None:
        for sequence in self.running:
            sequence.draft = []

    def _share_out(self, prompts: list[Sequence]) -> Work:
        """The oldest prompt is sure of half the step. Then the shortest go first."""
        counts = dict.fromkeys(prompts, 0)
        if prompts:
            counts[prompts[0]] = min(prompts[0].pending, (self._step_tokens + 1) // 2)
        budget = self._step_tokens - sum(counts.values())
        for sequence in sorted(prompts, key=lambda each: each.pending - counts[each]):
            extra = min(budget, sequence.pending - counts[sequence])
            counts[sequence] += extra
            budget -= extra
        return {sequence: sequence.next_chunk(count) for sequence, count in counts.items() if count}

    def _admit(self) -> None:
        """Each turn goes to the request with the fewest running rows.

        A request that cannot start a row gets no further turn, so the work is linear in them.
        """
        batch = _RunningBatch(self.running, self.caches, self._adapters_fit)
        turns = _Turns(self.waiting, batch.rows)
        blocked: list[Sequence] = []
        while turns:
            sequence = turns.next()
            computing, edge = self._who_computes_its_prefix(sequence, batch)
            if computing:  # waiting saves that work, if the state after those blocks is kept too
                computing.checkpoints.add(edge)
                continue
            if batch.unread[sequence.request_id] >= self._step_tokens:
                continue
            if self._try_to_start(sequence, batch):
                batch = _RunningBatch(self.running, self.caches, self._adapters_fit)
                turns.again(sequence.request_id, batch.rows)
                for other in blocked:
                    other.overtaken += 1
                if any(other.overtaken >= _MOST_OVERTAKEN for other in blocked):
                    return
            elif not self._free_slots or sequence.overtaken >= _MOST_OVERTAKEN:
                return
            else:
                blocked.append(sequence)

    def _try_to_start(self, sequence: Sequence, batch: "_RunningBatch") -> bool:
        if not batch.has_room_for(sequence.adapter):
            return False
        self.caches.share_prefix(sequence)
        giving_way = self._who_gives_way(sequence, batch)
        if giving_way is None:
            self.caches.release(sequence)
            return False
        for other in giving_way:
            self._preempt(other)
        if not sequence.has_run:  # one that was preempted only finds its own blocks again
            self.reused_tokens += sequence.computed
            sequence.reused = sequence.computed
        sequence.has_run = True
        sequence.overtaken = 0
        sequence.slot = self._free_slots.pop()
        self.caches.allocate(sequence)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _who_gives_way(self, sequence: Sequence, batch: "_RunningBatch") -> list[Sequence] | None:
        """Those whose blocks and slots it needs, or None if there is no fair way to make room."""
        # Taking a row from a request that has only one more would just swap their places.
        least_size = batch.rows[sequence.request_id] + 2
        candidates = _by_who_gives_way(self.running if batch.largest_request >= least_size else [])
        giving_way: list[Sequence] = []
        while not self._has_room(sequence, giving_way, batch):
            other, size = next(candidates, (None, 0))
            if other is None or size < least_size:
                return None
            giving_way.append(other)
        return giving_way

    def _has_room(
        self, sequence: Sequence, giving_way: list[Sequence], batch: "_RunningBatch"
    ) -> bool:
        """A spare block for each running sequence keeps the new one from being preempted."""
        freed = sum(self.pool.count_unshared(other.blocks) for other in giving_way)
        spare = len(self.running) - len(giving_way)
        has_blocks = self.caches.missing_blocks(sequence) + spare <= self.pool.available + freed
        windows = batch.window_demand - self.caches.window_demand(giving_way, spare=1)
        has_window = windows + self.caches.window_demand([sequence]) <= self.caches.window_capacity
        return has_blocks and has_window and bool(self._free_slots or giving_way)

    def _preempt(self, sequence: Sequence) -> None:
        """Make it wait again. Its keys are computed anew when it returns."""
        self._stop(sequence)
        sequence.draft = []
        self.waiting.appendleft(sequence)

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._free_slots.append(sequence.slot)
        self.caches.release(sequence)

    def _who_computes_its_prefix(
        self, sequence: Sequence, batch: "_RunningBatch"
    ) -> tuple[Sequence | None, int]:
        """A running sequence that is about to compute more of it, and up to which position."""
        cached = self.caches.cached_blocks(sequence)
        resumable = self.caches.resumable_blocks(sequence, cached)
        computing = None
        edge = 0
        for index in self.caches.reusable_blocks(sequence)[resumable:]:
            other = batch.coming_blocks(index).get(sequence.block_key(index))
            if other:
                computing = other
                edge = (index + 1) * BLOCK_SIZE
            elif index >= cached:
                break
        return computing, edge


class _RunningBatch:
    """Facts about the running sequences, found once and not again for each that waits."""

    def __init__(
        self,
        running: list[Sequence],
        caches: CacheManager,
        adapters_fit: Callable[[Collection[LoweredAdapter]], bool],
    ) -> None:
        self.rows = Counter(sequence.request_id for sequence in running)
        self.largest_request = max(self.rows.values(), default=0)
        self.unread = Counter[str]()
        """For each request, the prompt tokens that its running rows have yet to compute."""
        for sequence in running:
            self.unread[sequence.request_id] += sequence.pending - 1
        self.window_demand = caches.window_demand(running, spare=1)
        adapters = {sequence.adapter for sequence in running}
        self.has_room_for = cache(lambda adapter: adapters_fit(adapters | {adapter}))
        self.coming_blocks = cache(lambda index: _coming_blocks(running, index))


class _Turns:
    """The waiting requests. A starved one comes first, then the smallest, then the oldest."""

    def __init__(self, waiting: deque[Sequence], rows: Counter[str]) -> None:
        self._queues: dict[str, deque[Sequence]] = {}
        for sequence in waiting:
            self._queues.setdefault(sequence.request_id, deque()).append(sequence)
        self._ages = {request_id: age for age, request_id in enumerate(self._queues)}
        self._heap = [self._entry(request_id, rows) for request_id in self._queues]
        heapq.heapify(self._heap)

    def __bool__(self) -> bool:
        return bool(self._heap)

    def next(self) -> Sequence:
        *_, request_id = heapq.heappop(self._heap)
        return self._queues[request_id].popleft()

    def again(self, request_id: str, rows: Counter[str]) -> None:
        if self._queues[request_id]:
            heapq.heappush(self._heap, self._entry(request_id, rows))

    def _entry(self, request_id: str, rows: Counter[str]) -> tuple[bool, int, int, str]:
        can_wait = self._queues[request_id][0].overtaken < _MOST_OVERTAKEN
        return can_wait, rows[request_id], self._ages[request_id], request_id


def _coming_blocks(running: list[Sequence], index: int) -> dict[bytes, Sequence]:
    """The sequences that have the tokens of block `index` and have not computed it, by its key."""
    end = (index + 1) * BLOCK_SIZE
    coming = (each for each in running if each.computed < end <= each.known_tokens)
    return {sequence.block_key(index): sequence for sequence in coming}


def _by_who_gives_way(running: list[Sequence]) -> Iterator[tuple[Sequence, int]]:
    """Again and again, the newest sequence of what is then the largest request, and that size."""
    left = running[::-1]
    sizes = Counter(each.request_id for each in left)
    while left:
        sequence = max(left, key=lambda each: sizes[each.request_id])
        yield sequence, sizes[sequence.request_id]
        left.remove(sequence)
        sizes[sequence.request_id] -= 1
