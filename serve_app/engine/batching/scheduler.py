"""Decide which tokens of which sequences run in each step."""

from collections import deque
from collections.abc import Callable, Collection

from serve_app.artifacts.adapter import Adapter
from serve_app.engine.batching.blocks import BLOCK_SIZE, BlockPool, blocks_for
from serve_app.engine.batching.sequence import Chunk, Sequence


class Scheduler:
    """First come, first served. When blocks run out, the newest sequence gives its own back."""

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
        work: dict[Sequence, Chunk] = {}
        budget = self._step_tokens
        for sequence in self.running:
            if sequence.pending == 1:
                work[sequence] = sequence.next_chunk(1)
            elif budget:
                work[sequence] = sequence.next_chunk(budget)
                budget -= len(work[sequence].tokens)
        while budget and (admitted := self._admit()):
            work[admitted] = admitted.next_chunk(budget)
            budget -= len(work[admitted].tokens)
        return work

    def commit(self, sequence: Sequence, chunk: Chunk, new_tokens: list[int]) -> None:
        """Record that `chunk` has run and gave `new_tokens`, and offer its blocks for reuse."""
        sequence.tokens += new_tokens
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
                newest = self.running.pop()
                self._release(newest)
                self.waiting.appendleft(newest)  # its keys are computed again when it returns
        for sequence in self.running:
            self._allocate(sequence)

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self._max_rows:
            return None
        sequence = self.waiting[0]
        if not self._adapters_fit({each.adapter for each in (sequence, *self.running)}):
            return None
        if self._prefix_cache:
            self._share_prefix(sequence)
        # A spare block for each running sequence keeps the new one from being pushed out at once.
        fits = _missing_blocks(sequence) + len(self.running) <= self.pool.available
        if not fits or (self._prefix_cache and self._next_block_is_coming(sequence)):
            self._release(sequence)
            return None
        self.reused_tokens += sequence.computed
        self._allocate(sequence)
        self.running.append(self.waiting.popleft())
        return sequence

    def _share_prefix(self, sequence: Sequence) -> None:
        for index in range(_reusable_blocks(sequence)):
            if (block := self.pool.share(sequence.block_key(index))) is None:
                return
            sequence.blocks.append(block)
            sequence.computed += BLOCK_SIZE

    def _next_block_is_coming(self, sequence: Sequence) -> bool:
        """Whether a running sequence is about to compute it, so that waiting saves the work."""
        index = len(sequence.blocks)
        end = (index + 1) * BLOCK_SIZE
        return index < _reusable_blocks(sequence) and any(
            other.computed < end <= len(other.tokens)
            and other.block_key(index) == sequence.block_key(index)
            for other in self.running
        )

    def _allocate(self, sequence: Sequence) -> None:
        sequence.blocks += [self.pool.allocate() for _ in range(_missing_blocks(sequence))]

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0


def _missing_blocks(sequence: Sequence) -> int:
    return max(0, blocks_for(len(sequence.tokens) + len(sequence.draft)) - len(sequence.blocks))


def _reusable_blocks(sequence: Sequence) -> int:
    """The last token always runs, because its logits are needed."""
    return (len(sequence.tokens) - 1) // BLOCK_SIZE
