"""Decide which tokens of which sequences run in each step."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator

from serve_app.adapters.adapter import Adapter
from serve_app.engine.cache.blocks import BLOCK_SIZE, BlockPool, blocks_for
from serve_app.engine.continuous.sequence import Chunk, Sequence

_MOST_OVERTAKEN = 64
"""A sequence that does not fit lets this many others pass. Then they wait, so that room appears."""


class Scheduler:
    """Requests share the batch evenly, and each request's rows go in order.

    When blocks or places run out, the newest sequence of the largest request gives its own back.
    """

    def __init__(
        self,
        pool: BlockPool,
        max_rows: int,
        step_tokens: int,
        prefix_cache: bool,
        adapters_fit: Callable[[Collection[Adapter]], bool],
    ) -> None:
        """`step_tokens` bounds a step's prompt tokens. Decoding is never held back by them."""
        self.pool = pool
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.reused_tokens = 0
        self._max_rows = max_rows
        self._step_tokens = step_tokens
        self._prefix_cache = prefix_cache
        self._adapters_fit = adapters_fit

    def schedule(self) -> dict[Sequence, Chunk]:
        """The next step's work. Every position of each chunk has a block."""
        self._make_room_to_decode()
        self._admit()
        work = {each: each.next_chunk(1) for each in self.running if each.pending == 1}
        prompts = [each for each in self.running if each.pending > 1]
        return work | self._share_out(prompts)

    def commit(self, sequence: Sequence, chunk: Chunk, new_tokens: list[int]) -> None:
        """Record that `chunk` has run and gave `new_tokens`, and offer its blocks for reuse."""
        sequence.tokens += new_tokens
        sequence.scoring = sequence.scoring[chunk.scores :]
        sequence.draft = []
        # The newest token has not run yet, and the keys of a refused draft do not count.
        sequence.computed = min(chunk.end, len(sequence.tokens) - 1)
        if self._prefix_cache:
            for index in range(chunk.start // BLOCK_SIZE, sequence.computed // BLOCK_SIZE):
                self.pool.publish(sequence.blocks[index], sequence.block_key(index))

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

    def _make_room_to_decode(self) -> None:
        while sum(map(_missing_blocks, self.running)) > self.pool.available:
            if any(sequence.draft for sequence in self.running):
                for sequence in self.running:
                    sequence.draft = []
            else:
                self._preempt(next(_by_who_gives_way(self.running))[0])
        for sequence in self.running:
            self._allocate(sequence)

    def _share_out(self, prompts: list[Sequence]) -> dict[Sequence, Chunk]:
        """The oldest prompt is sure of half the step. Then the shortest go first."""
        counts = dict.fromkeys(prompts, 0)
        for oldest in prompts[:1]:
            counts[oldest] = min(oldest.pending, (self._step_tokens + 1) // 2)
        budget = self._step_tokens - sum(counts.values())
        for sequence in sorted(prompts, key=lambda each: each.pending - counts[each]):
            extra = min(budget, sequence.pending - counts[sequence])
            counts[sequence], budget = counts[sequence] + extra, budget - extra
        return {sequence: sequence.next_chunk(count) for sequence, count in counts.items() if count}

    def _admit(self) -> None:
        """Each turn goes to the request with the fewest running rows."""
        queues: dict[str, deque[Sequence]] = {}
        for sequence in self.waiting:
            queues.setdefault(sequence.group, deque()).append(sequence)
        sizes, unread = Counter[str](), Counter[str]()
        for sequence in self.running:
            sizes[sequence.group] += 1
            unread[sequence.group] += sequence.pending - 1
        blocked: list[Sequence] = []
        while queues and not any(each.overtaken >= _MOST_OVERTAKEN for each in blocked):
            group = min(queues, key=lambda g: (queues[g][0].overtaken < _MOST_OVERTAKEN, sizes[g]))
            sequence = queues[group].popleft()
            if unread[group] >= self._step_tokens or self._next_block_is_coming(sequence):
                del queues[group]
            elif self._try_to_start(sequence, sizes):
                sizes[group] += 1
                unread[group] += sequence.pending - 1
                for each in blocked:
                    each.overtaken += 1
                if not queues[group]:
                    del queues[group]
            elif len(self.running) >= self._max_rows:
                return
            else:
                blocked.append(sequence)
                del queues[group]

    def _try_to_start(self, sequence: Sequence, sizes: Counter[str]) -> bool:
        if not self._adapters_fit({each.adapter for each in (sequence, *self.running)}):
            return False
        self._share_prefix(sequence)
        giving_way, freed = list[Sequence](), 0
        candidates = _by_who_gives_way(self.running)
        while not self._has_room(sequence, len(self.running) - len(giving_way), freed):
            other, size = next(candidates, (None, 0))
            # Taking a row from a request that has only one more would just swap their places.
            if other is None or size < sizes[sequence.group] + 2:
                self._release(sequence)
                return False
            giving_way.append(other)
            freed += self.pool.count_unshared(other.blocks)
        for other in giving_way:
            self._preempt(other)
            sizes[other.group] -= 1
        sequence.overtaken = 0
        self.reused_tokens += sequence.computed
        self._allocate(sequence)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _has_room(self, sequence: Sequence, running: int, freed_blocks: int) -> bool:
        """A spare block for each running sequence keeps the new one from being preempted."""
        has_blocks = _missing_blocks(sequence) + running <= self.pool.available + freed_blocks
        return has_blocks and running < self._max_rows

    def _preempt(self, sequence: Sequence) -> None:
        """Its keys are computed again when it returns."""
        self.running.remove(sequence)
        self._release(sequence)
        sequence.draft = []
        self.waiting.appendleft(sequence)

    def _share_prefix(self, sequence: Sequence) -> None:
        for index in range(_reusable_blocks(sequence) if self._prefix_cache else 0):
            if (block := self.pool.share(sequence.block_key(index))) is None:
                return
            sequence.blocks.append(block)
            sequence.computed += BLOCK_SIZE

    def _next_block_is_coming(self, sequence: Sequence) -> bool:
        """Whether a running sequence is about to compute it, so that waiting saves the work."""
        if not self._prefix_cache:
            return False
        blocks = range(_reusable_blocks(sequence))
        index = next((i for i in blocks if not self.pool.holds(sequence.block_key(i))), None)
        return index is not None and any(
            other.computed < (index + 1) * BLOCK_SIZE <= len(other.tokens)
            and other.block_key(index) == sequence.block_key(index)
            for other in self.running
        )

    def _allocate(self, sequence: Sequence) -> None:
        sequence.blocks += [self.pool.allocate() for _ in range(_missing_blocks(sequence))]

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0


def _by_who_gives_way(running: list[Sequence]) -> Iterator[tuple[Sequence, int]]:
    """Again and again, the newest sequence of what is then the largest request, and that size."""
    left = running[::-1]
    sizes = Counter(each.group for each in left)
    while left:
        sequence = max(left, key=lambda each: sizes[each.group])
        yield sequence, sizes[sequence.group]
        left.remove(sequence)
        sizes[sequence.group] -= 1


def _missing_blocks(sequence: Sequence) -> int:
    return max(0, blocks_for(len(sequence.tokens) + len(sequence.draft)) - len(sequence.blocks))


def _reusable_blocks(sequence: Sequence) -> int:
    """Tokens whose logits are needed always run: the last one, and those that score the prompt."""
    return (sequence.scoring.start if sequence.scoring else len(sequence.tokens) - 1) // BLOCK_SIZE
