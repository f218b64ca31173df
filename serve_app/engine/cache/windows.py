"""Give each row only the blocks that its layers with a window can still see."""

from serve_app.engine.cache.blocks import BLOCK_SIZE, BlockPool, blocks_for
from serve_app.engine.continuous.sequence import Sequence, Work

_GIVEN_BACK = 0  # any block will do, since no kernel reads behind a window


def window_blocks_for(rows: int, window: int, step_tokens: int) -> int:
    """A pool for so many rows of any length: each has its window, and a step adds its tokens."""
    return rows * _most_for_a_row(window) + blocks_for(step_tokens)


def _most_for_a_row(window: int) -> int:
    return blocks_for(window) + 2  # the window may straddle two blocks, and grow into a new one


class WindowBlocks:
    def __init__(self, pool: BlockPool, window: int, step_tokens: int) -> None:
        self.pool = pool
        self.capacity = pool.size - blocks_for(step_tokens)
        """While the running rows' demands add up to no more, the pool never runs out."""
        self._window = window

    def demand(self, sequence: Sequence, spare: int) -> int:
        """The most that it holds, once it has grown by `spare` blocks."""
        most = _most_for_a_row(self._window) + blocks_for(sequence.overshoot)
        return min(sequence.needed_blocks + spare, most)

    def can_resume(self, sequence: Sequence, blocks: int) -> bool:
        """Whether it has what a row needs to go on after this many of its blocks."""
        visible = range(self._first_block(blocks * BLOCK_SIZE), blocks)
        return all(self.pool.holds(sequence.block_key(index)) for index in visible)

    def resume(self, sequence: Sequence, blocks: int) -> None:
        first = self._first_block(blocks * BLOCK_SIZE)
        visible = [self.pool.share(sequence.block_key(index)) for index in range(first, blocks)]
        sequence.window_blocks = [_GIVEN_BACK] * first + visible

    def fork(self, parent: Sequence, child: Sequence) -> None:
        self.pool.add_owner(self.held_by(parent))
        child.window_blocks = list(parent.window_blocks)

    def reserve(self, work: Work) -> None:
        for sequence, chunk in work.items():
            if self.pool.has_to_copy(sequence.window_blocks, chunk.start):
                self.pool.unshare(sequence.window_blocks, chunk.start)
            missing = blocks_for(chunk.end) - len(sequence.window_blocks)
            sequence.window_blocks += [self.pool.allocate() for _ in range(missing)]
            chunk.window_blocks = sequence.window_blocks

    def publish(self, sequence: Sequence, start: int) -> None:
        """Offer for reuse what the sequence has computed since `start`."""
        for index in range(start // BLOCK_SIZE, sequence.computed // BLOCK_SIZE):
            self.pool.publish(sequence.window_blocks[index], sequence.block_key(index))

    def advance(self, sequence: Sequence, start: int) -> None:
        """Give back what it no longer needs, now that it has moved on from `start`."""
        blocks = sequence.window_blocks
        ahead = slice(blocks_for(sequence.computed), None)  # a refused draft's
        self.pool.release(blocks[ahead])
        del blocks[ahead]
        # The middle of a long prompt must not push out the windows that rows go on from.
        wanted = [range(self._first_block(end), end // BLOCK_SIZE) for end in sequence.checkpoints]
        for index in range(self._first_block(start), self._first_block(sequence.computed)):
            is_wanted = any(index in window for window in wanted)
            self.pool.release([blocks[index]], evict_first=not is_wanted)
            blocks[index] = _GIVEN_BACK

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self.held_by(sequence))
        sequence.window_blocks = []

    def held_by(self, sequence: Sequence) -> list[int]:
        return sequence.window_blocks[self._first_block(sequence.computed) :]

    def _first_block(self, position: int) -> int:
        """The first that the token at this position sees."""
        return max(0, position + 1 - self._window) // BLOCK_SIZE
