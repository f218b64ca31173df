"""Which parts of the cache each sequence owns, and how much of a prompt it can reuse."""

from collections.abc import Iterable

from serve_app.engine.cache.blocks import BLOCK_SIZE, BlockPool
from serve_app.engine.cache.states import StateSlots
from serve_app.engine.cache.storage import CacheSizes
from serve_app.engine.cache.windows import WindowBlocks
from serve_app.engine.continuous.sequence import Sequence, Work

RecentCache = WindowBlocks | StateSlots
"""Keeps only what a row needs to go on from where it is. Both have the same methods for that."""


class CacheManager:
    """The scheduler keeps within `pool` and `window_capacity`. States suffice for all rows."""

    def __init__(
        self, sizes: CacheSizes, prefix_cache: bool, window: int, step_tokens: int
    ) -> None:
        self.pool = BlockPool(sizes.blocks)
        self.recent: list[RecentCache] = []
        self.window_capacity = 0
        self._prefix_cache = prefix_cache
        self._windows = None
        self._states = None
        if sizes.window_blocks:
            self._windows = WindowBlocks(BlockPool(sizes.window_blocks), window, step_tokens)
            self.window_capacity = self._windows.capacity
            self.recent.append(self._windows)
        if sizes.state_slots:
            self._states = StateSlots(BlockPool(sizes.state_slots))
            self.recent.append(self._states)

    @property
    def fullest_pool(self) -> BlockPool:
        """The pool of keys and values that has the least room left."""
        pools = [self.pool, self._windows.pool] if self._windows else [self.pool]
        return min(pools, key=lambda pool: pool.available / pool.size)

    def reusable_blocks(self, sequence: Sequence) -> range:
        """Tokens whose outputs are needed always run: the last, and those that score the prompt."""
        if not self._prefix_cache:
            return range(0)
        first_output = sequence.scoring.start if sequence.scoring else len(sequence.tokens) - 1
        return range(first_output // BLOCK_SIZE)

    def cached_blocks(self, sequence: Sequence) -> int:
        """How many of its first blocks the main pool holds."""
        reusable = self.reusable_blocks(sequence)
        missing = (index for index in reusable if not self.pool.holds(sequence.block_key(index)))
        return next(missing, len(reusable))

    def resumable_blocks(self, sequence: Sequence, cached: int) -> int:
        """The most of those, after which the row has its window and its state too."""
        for blocks in range(cached, 0, -1):
            if all(cache.can_resume(sequence, blocks) for cache in self.recent):
                return blocks
        return 0

    def share_prefix(self, sequence: Sequence) -> None:
        """Give the sequence the longest cached prefix that it can go on from."""
        cached = self.cached_blocks(sequence)
        blocks = self.resumable_blocks(sequence, cached)
        sequence.blocks = [self.pool.share(sequence.block_key(index)) for index in range(blocks)]
        sequence.computed = blocks * BLOCK_SIZE
        if blocks:
            for cache in self.recent:
                cache.resume(sequence, blocks)
        # Later prompts are likely to share what this one shared with others, or all of it.
        edges = (blocks, cached, len(self.reusable_blocks(sequence)))
        sequence.checkpoints = {edge * BLOCK_SIZE for edge in edges if edge}

    def may_grow(self, sequence: Sequence) -> bool:
        """Most steps of most rows write to a block that they have already, and own alone."""
        is_full = len(sequence.tokens) + len(sequence.draft) > len(sequence.blocks) * BLOCK_SIZE
        return is_full or sequence.source_is_pending or len(sequence.lead.beams) > 1

    def missing_blocks(self, sequence: Sequence) -> int:
        missing = max(0, sequence.needed_blocks - len(sequence.blocks))
        if sequence.source_is_pending:
            missing += sequence.needed_source_blocks - len(sequence.source_blocks)
        return missing + self._has_to_copy(sequence)

    def window_demand(self, sequences: Iterable[Sequence], spare: int = 0) -> int:
        """What they may hold of the windows' pool, once each has grown by `spare` blocks."""
        if self._windows is None:
            return 0
        return sum(self._windows.demand(each, spare) for each in sequences)

    def allocate(self, sequence: Sequence) -> None:
        if self._has_to_copy(sequence):
            self.pool.unshare(sequence.blocks, sequence.computed)
            sequence.known_blocks = min(sequence.known_blocks, sequence.computed // BLOCK_SIZE)
        while len(sequence.source_blocks) < sequence.needed_source_blocks:
            sequence.source_blocks.append(self.pool.allocate())
        while len(sequence.blocks) < sequence.needed_blocks:
            sequence.blocks.append(self.pool.allocate())

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Give a beam all that its parent has computed. A block is copied once it is written to."""
        child.continue_from(parent)
        self.pool.add_owner(parent.blocks)
        child.blocks = list(parent.blocks)
        for cache in self.recent:
            cache.fork(parent, child)

    def take_copies(self) -> list[dict[int, int]]:
        """For each block table, the blocks to fill before the next step, with their originals."""
        pools = [self.pool, self._windows.pool] if self._windows else [self.pool]
        copies = [pool.copies for pool in pools]
        for pool in pools:
            pool.copies = {}
        return copies

    def has_states_for_drafts(self, running: list[Sequence]) -> bool:
        if self._states is None:
            return True
        return sum(1 + len(sequence.draft) for sequence in running) <= self._states.pool.available

    def reserve(self, work: Work) -> None:
        """Give each chunk the places that it writes to."""
        for cache in self.recent:
            cache.reserve(work)

    def commit(self, sequence: Sequence, start: int) -> None:
        """The sequence has computed its tokens from `start` on."""
        if self._prefix_cache:
            for index in range(start // BLOCK_SIZE, sequence.computed // BLOCK_SIZE):
                self.pool.publish(sequence.blocks[index], sequence.block_key(index))
        for cache in self.recent:
            if self._prefix_cache:
                cache.publish(sequence, start)
            cache.advance(sequence, start)

    def release(self, sequence: Sequence) -> None:
        self.release_tokens(sequence)
        self.pool.release(sequence.source_blocks)
        sequence.source_blocks = []
        sequence.source_is_pending = sequence.source is not None

    def release_tokens(self, sequence: Sequence) -> None:
        """All but what the encoder has given."""
        for cache in self.recent:
            cache.release(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.known_blocks = 0
        sequence.computed = 0

    def is_consistent(self, running: list[Sequence]) -> bool:
        """Whether these sequences account for all that is owned, in every pool."""
        tables = (sequence.blocks + sequence.source_blocks for sequence in running)
        return self.pool.is_consistent(tables) and all(
            cache.pool.is_consistent(map(cache.held_by, running)) for cache in self.recent
        )

    def _has_to_copy(self, sequence: Sequence) -> bool:
        is_a_beam = len(sequence.lead.beams) > 1 and sequence.pending > 0
        return is_a_beam and self.pool.has_to_copy(sequence.blocks, sequence.computed)
