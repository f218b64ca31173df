"""Decide which tokens of which sequences run in each step."""

import time
from collections import Counter, deque
from collections.abc import Callable, Collection
from functools import cache
from itertools import count

from serve_app.adapters.adapter import LoweredAdapter
from serve_app.engine.cache.blocks import BLOCK_SIZE
from serve_app.engine.cache.manager import CacheManager
from serve_app.engine.continuous.sequence import Chunk, Sequence, Work
from serve_app.engine.continuous.turns import MOST_OVERTAKEN, Claim, Shares, Turns, by_who_gives_way
from serve_app.engine.tasks.row import Branch

_MOST_ROWS_OF_A_PERSON = 4  # a request that runs more is bulk work


class Scheduler:
    """turns.py says who enters the batch, and who gives back blocks and slots when they run out.

    A row's beams start, and give way, together. Only their lead waits.
    """

    def __init__(
        self,
        caches: CacheManager,
        max_rows: int,
        step_tokens: int,
        adapters_fit: Callable[[Collection[LoweredAdapter]], bool],
        source_tokens: int = 1,
        pauses_bulk: bool = False,
    ) -> None:
        """`step_tokens` bounds a step's prompt tokens. Decoding is never held back by them.

        A step takes whole inputs for its encoder until they have `source_tokens`.
        `pauses_bulk` is for a device whose steps take longer with each row. Bulk work then sits
        out the step that a new request begins in.
        """
        self.caches = caches
        self.pool = caches.pool
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.outgrown: list[Sequence] = []
        """Those that the cache cannot hold even alone. They neither run nor wait."""
        self.reused_tokens = 0
        self._source_tokens = source_tokens
        self._last_turns: dict[str, int] = {}
        self._had_a_newcomer = False
        self._pauses_bulk = pauses_bulk
        self._turn_numbers = count(1)
        self._free_slots = list(range(max_rows))
        self._step_tokens = step_tokens
        self._adapters_fit = adapters_fit

    def schedule(self) -> Work:
        """The next step's work. Each chunk has the blocks and the slots that it writes to."""
        for sequence in self.running:
            if sequence.draft:
                sequence.trim_draft()
        self._make_room_to_decode()
        paused: set[str] = set()
        if self.waiting:
            bulk = self._bulk_requests()
            self._admit()
            if self._had_a_newcomer:
                paused = bulk
        if not self.caches.has_states_for_drafts(self.running):
            self._drop_drafts()
        ready = [each for each in self.running if not each.source_is_pending]
        if paused:
            ready = [each for each in ready if each.request_id not in paused]
        work = {each: each.next_chunk(1) for each in ready if each.pending == 1}
        work |= self._share_out([each for each in ready if each not in work and each.pending])
        self.caches.reserve(work)
        return work | {each: each.next_chunk(1) for each in self.running if each.source_is_pending}

    def shorten(self, sequence: Sequence, most_tokens: int) -> Work:
        """Schedule a shorter chunk in place of one that has failed."""
        sequence.draft = []
        work = {sequence: sequence.next_chunk(most_tokens)}
        self.caches.reserve(work)
        return work

    def commit(self, sequence: Sequence, chunk: Chunk, new_tokens: list[int]) -> None:
        """Record that `chunk` has run and gave `new_tokens`, and offer its blocks for reuse."""
        if chunk.source:
            sequence.source_is_pending = False
            return
        # Of a draft, only the tokens that came before the newest one count.
        known = len(sequence.tokens) + max(len(new_tokens) - 1, 0)
        sequence.computed = min(chunk.end, known)
        sequence.tokens += new_tokens
        if chunk.scores:
            sequence.scoring = sequence.scoring[chunk.scores :]
        sequence.draft = []
        sequence.known_blocks = len(chunk.blocks)
        self.caches.commit(sequence, chunk.start)
        self._lengthen_keys_if_due(sequence)

    def branch(self, lead: Sequence, branches: list[Branch]) -> None:
        """Replace a row's beams. A beam's first child takes its place, and the others fork."""
        parents = [lead.beams[branch.parent] for branch in branches]
        idle = [beam for beam in lead.beams if beam not in parents]
        for beam in idle:
            self.caches.release_tokens(beam)
            beam.become_idle()
        children: list[Sequence] = []
        for parent in parents:
            child = idle.pop() if parent in children else parent
            if child is not parent:
                self.caches.fork(parent, child)
            children.append(child)
        for child, branch in zip(children, branches, strict=True):
            child.tokens += branch.tokens
        lead.beams = children + idle
        lead.has_branched = True
        self._lengthen_keys_if_due(children[0])

    def begin_again(self, lead: Sequence, prompt: list[int]) -> None:
        """Give the decoder another prompt. What the encoder has given stays."""
        self.caches.release_tokens(lead)
        lead.begin_again(prompt)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._stop(sequence)
        elif sequence.lead is sequence and sequence in self.waiting:
            self.waiting.remove(sequence)

    def _lengthen_keys_if_due(self, sequence: Sequence) -> None:
        if sequence.has_outgrown_its_keys:
            self._preempt(sequence.lead)
            sequence.lead.become_long()

    def _make_room_to_decode(self) -> None:
        growing = list(filter(self.caches.may_grow, self.running))
        while not self._has_room_to_grow(growing):
            if any(sequence.draft for sequence in self.running):
                self._drop_drafts()
                continue
            self._preempt(next(by_who_gives_way(self.running)))
            if not self.running:
                self.outgrown.append(self.waiting.popleft())
            growing = [sequence for sequence in growing if sequence in self.running]
        for sequence in growing:
            self.caches.allocate(sequence)

    def _has_room_to_grow(self, growing: list[Sequence]) -> bool:
        has_blocks = sum(map(self.caches.missing_blocks, growing)) <= self.pool.available
        return has_blocks and self.caches.window_demand(self.running) <= self.caches.window_capacity

    def _drop_drafts(self) -> None:
        for sequence in self.running:
            sequence.draft = []

    def _bulk_requests(self) -> set[str]:
        if not self._pauses_bulk:
            return set()
        rows = Counter(each.request_id for each in self.running if each.lead is each)
        return {request for request, count in rows.items() if count > _MOST_ROWS_OF_A_PERSON}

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
        return {sequence: sequence.next_chunk(most) for sequence, most in counts.items() if most}

    def _admit(self) -> None:
        """A request that cannot start a row gets no further turn, so the work is linear in them."""
        batch = _RunningBatch(self.running, self.caches, self._adapters_fit)
        turns = Turns(self.waiting, batch.shares, self._last_turns)
        self._last_turns = {each: turn for each, turn in self._last_turns.items() if each in turns}
        blocked: list[Sequence] = []
        under_way = set() if self._had_a_newcomer else set(+batch.shares.of_request)
        self._had_a_newcomer = False
        while turns and batch.source_tokens < self._source_tokens:
            sequence = turns.next()
            # Their prompts would delay a new request's first token. They never wait twice in a row.
            if self._had_a_newcomer and sequence.request_id in under_way:
                continue
            computing, edge = self._who_computes_its_prefix(sequence, batch)
            if computing:  # waiting saves that work, if the state after those blocks is kept too
                computing.checkpoints.add(edge)
                continue
            if batch.unread[sequence.request_id] >= self._step_tokens:
                continue
            if self._try_to_start(sequence, batch):
                self._last_turns[sequence.request_id] = next(self._turn_numbers)
                self._had_a_newcomer |= bool(under_way) and sequence.request_id not in under_way
                turns.again(sequence.request_id)
                turns.outrank(sequence.priority)
                for other in blocked:
                    other.overtaken += 1
                if any(other.overtaken >= MOST_OVERTAKEN for other in blocked):
                    return
            elif not self._free_slots or sequence.overtaken >= MOST_OVERTAKEN:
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
            if not self.running:
                self.waiting.remove(sequence)
                self.outgrown.append(sequence)
            return False
        for other in giving_way:
            self._preempt(other)
        if not sequence.began_at:  # one that was preempted only finds its own blocks again
            self.reused_tokens += sequence.computed
            sequence.reused = sequence.computed
            sequence.began_at = time.monotonic()
        sequence.overtaken = 0
        for beam in sequence.beams:
            beam.slot = self._free_slots.pop()
        self.caches.allocate(sequence)
        self.waiting.remove(sequence)
        self.running += sequence.beams
        if giving_way:
            batch.count_anew()
        else:
            batch.add(sequence.beams)
        return True

    def _who_gives_way(self, sequence: Sequence, batch: "_RunningBatch") -> list[Sequence] | None:
        """Those whose blocks and slots it needs, or None if there is no fair way to make room."""
        claim = batch.shares.claim(sequence)
        candidates = by_who_gives_way(self.running, claim)
        giving_way: list[Sequence] = []
        while not self._has_room(sequence, giving_way, batch):
            other = next(candidates, None) if batch.anyone_yields(claim) else None
            if other is None:
                return None
            giving_way.append(other)
        return giving_way

    def _has_room(
        self, sequence: Sequence, giving_way: list[Sequence], batch: "_RunningBatch"
    ) -> bool:
        """A spare block for each running sequence keeps the new one from being preempted."""
        leaving = [beam for other in giving_way for beam in other.beams]
        freed = sum(self.pool.count_unshared(each.blocks + each.source_blocks) for each in leaving)
        spare = len(self.running) - len(leaving)
        wanted = self.caches.missing_blocks(sequence) + sequence.room_to_resume + spare
        beams = len(sequence.beams)
        windows = batch.window_demand - self.caches.window_demand(leaving, spare=1)
        windows += beams * self.caches.window_demand([sequence])
        return (
            wanted <= self.pool.available + freed
            and windows <= self.caches.window_capacity
            and beams <= len(self._free_slots) + len(leaving)
        )

    def _preempt(self, lead: Sequence) -> None:
        """Make it wait again. Its keys are computed anew when it returns."""
        longest = max(beam.needed_blocks for beam in lead.beams)
        for beam in lead.beams:
            self._stop(beam)
        lead.draft = []
        if lead.has_branched:
            for beam in lead.beams:
                beam.become_idle()
            lead.begin_again()
            lead.beams.sort(key=lambda beam: beam is not lead)
            lead.room_to_resume = len(lead.beams) * (longest - lead.needed_blocks + 1)
        self.waiting.appendleft(lead)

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
        self.shares = Shares()
        self.unread = Counter[str]()
        """For each request, the prompt tokens that its running rows have yet to compute."""
        self._running = running
        self._caches = caches
        self._adapters: set[LoweredAdapter] = set()
        self.has_room_for = cache(lambda adapter: adapters_fit(self._adapters | {adapter}))
        self.coming_blocks = cache(lambda index: _coming_blocks(running, index))
        self.anyone_yields = cache(self._anyone_yields)
        self.count_anew()

    def count_anew(self) -> None:
        for facts in (self.shares.of_key, self.shares.of_request, self.unread, self._adapters):
            facts.clear()
        self.window_demand = self.source_tokens = 0
        self.has_room_for.cache_clear()
        self.add(self._running)

    def add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self.shares.add(sequence, 1)
            self.unread[sequence.request_id] += max(0, sequence.pending - 1)
            if sequence.source_is_pending:
                self.source_tokens += len(sequence.source_tokens)
            if sequence.adapter not in self._adapters:
                self._adapters.add(sequence.adapter)
                self.has_room_for.cache_clear()
        self.window_demand += self._caches.window_demand(sequences, spare=1)
        self.coming_blocks.cache_clear()
        self.anyone_yields.cache_clear()

    def _anyone_yields(self, claim: Claim) -> bool:
        return any(self.shares.yields(each.lead, claim) for each in self._running)


def _coming_blocks(running: list[Sequence], index: int) -> dict[bytes, Sequence]:
    """The sequences that have the tokens of block `index` and have not computed it, by its key."""
    end = (index + 1) * BLOCK_SIZE
    coming = (each for each in running if each.computed < end <= each.known_tokens)
    return {sequence.block_key(index): sequence for sequence in coming}
