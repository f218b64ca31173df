"""Share out the slots of recurrent state. One slot holds a row's state for all layers.

A step never writes the slot that it reads. So a failed step can run again, a refused draft is
undone by keeping an earlier slot, and rows can start from one slot without copying it.
"""

from serve_app.engine.cache.blocks import BLOCK_SIZE, BlockPool
from serve_app.engine.continuous.sequence import NO_STATE, Sequence, Work

SLOTS_PER_ROW = 2
"""One to read and one to write. With as many for each running row, the pool never runs out."""


class StateSlots:
    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool

    def can_resume(self, sequence: Sequence, blocks: int) -> bool:
        return self.pool.holds(sequence.block_key(blocks - 1))

    def resume(self, sequence: Sequence, blocks: int) -> None:
        sequence.state = self.pool.share(sequence.block_key(blocks - 1))

    def fork(self, parent: Sequence, child: Sequence) -> None:
        self.pool.add_owner([parent.state])
        child.state = parent.state

    def reserve(self, work: Work) -> None:
        for sequence, chunk in work.items():
            self.pool.release(list(sequence.saves.values()))  # those of a step that failed
            # The row may go on from its last known token, or from any token of its draft.
            ends = range(min(chunk.end, len(sequence.tokens)), chunk.end + 1)
            sequence.saves = {end: self.pool.allocate() for end in ends}
            chunk.saves = sequence.saves
        for sequence, chunk in work.items():
            for end in sequence.checkpoints - sequence.saves.keys():
                if chunk.start < end < chunk.end and self.pool.available:
                    sequence.saves[end] = self.pool.allocate()

    def publish(self, sequence: Sequence, start: int) -> None:
        for end in sequence.checkpoints & sequence.saves.keys():
            self.pool.publish(sequence.saves[end], sequence.block_key(end // BLOCK_SIZE - 1))

    def advance(self, sequence: Sequence, start: int) -> None:
        adopted = sequence.saves.pop(sequence.computed)
        self.release(sequence)
        sequence.state = adopted

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self.held_by(sequence))
        sequence.state = NO_STATE
        sequence.saves = {}

    def held_by(self, sequence: Sequence) -> list[int]:
        return [slot for slot in (*sequence.saves.values(), sequence.state) if slot != NO_STATE]
