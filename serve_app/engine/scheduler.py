"""Decide which tokens of which rows run in each step. No tensors here."""

from collections import deque
from dataclasses import dataclass, field

from serve_app.engine.blocks import BLOCK_SIZE, BlockPool, blocks_for, chain_key
from serve_app.engine.row import Row, Weights


@dataclass(eq=False)
class Seat:
    """A running row's place in the KV cache."""

    row: Row
    key: bytes
    """Names the prefix that ends with the last full block."""
    blocks: list[int] = field(default_factory=list)
    computed: int = 0

    @property
    def pending(self) -> int:
        return len(self.row.tokens) - self.computed


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of one row: one when it decodes, many while it prefills."""

    weights: Weights
    tokens: list[int]
    start: int
    blocks: list[int]
    wants_logits: bool

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Scheduler:
    """First come, first served. When blocks run out, the newest row gives its own back."""

    def __init__(
        self, pool: BlockPool, max_rows: int, max_adapters: int, step_tokens: int, reuse: bool
    ) -> None:
        self.pool = pool
        self.waiting: deque[Row] = deque()
        self.running: list[Seat] = []
        self.reused_tokens = 0
        self._max_rows = max_rows
        self._max_adapters = max_adapters
        self._step_tokens = step_tokens
        self._reuse = reuse

    def schedule(self) -> list[tuple[Seat, Chunk]]:
        self._make_room_to_decode()
        work, budget = [], self._step_tokens
        seats = iter(list(self.running))
        while seat := next(seats, None) or (self._admit() if budget else None):
            count = 1 if seat.pending == 1 else min(seat.pending, budget)
            budget -= count if seat.pending > 1 else 0
            if count:
                tokens = seat.row.tokens[seat.computed : seat.computed + count]
                last = count == seat.pending
                work.append(
                    (seat, Chunk(seat.row.weights, tokens, seat.computed, seat.blocks, last))
                )
        return work

    def commit(self, seat: Seat, chunk: Chunk) -> None:
        """Record that the chunk's KV is written, and offer its full blocks for reuse."""
        seat.computed = chunk.end
        if self._reuse:
            for index in range(chunk.start // BLOCK_SIZE, chunk.end // BLOCK_SIZE):
                seat.key = _key_of_block(seat, index)
                self.pool.publish(seat.blocks[index], seat.key)

    def drop_finished(self) -> None:
        for seat in self.running:
            if seat.row.finished:
                self.pool.release(seat.blocks)
        self.running = [seat for seat in self.running if not seat.row.finished]
        self.waiting = deque(row for row in self.waiting if not row.finished)

    def _make_room_to_decode(self) -> None:
        while sum(map(_blocks_short, self.running)) > self.pool.available:
            newest = self.running.pop()
            self.pool.release(newest.blocks)
            self.waiting.appendleft(newest.row)  # its KV is computed again when it returns
        for seat in self.running:
            self._grow(seat)

    def _admit(self) -> Seat | None:
        if not self.waiting or len(self.running) >= self._max_rows:
            return None
        row = self.waiting[0]
        rows = [row, *(seat.row for seat in self.running)]
        if len({r.weights.digest for r in rows if r.weights.lora}) > self._max_adapters:
            return None
        seat = Seat(row, row.weights.digest.encode())
        if self._reuse:
            self._share_prefix(seat)
        # A spare block for each running row keeps a new row from being pushed out at once.
        fits = _blocks_short(seat) + len(self.running) <= self.pool.available
        if not fits or (self._reuse and self._next_block_is_coming(seat)):
            self.pool.release(seat.blocks)
            return None
        self.reused_tokens += seat.computed
        self._grow(seat)
        self.waiting.popleft()
        self.running.append(seat)
        return seat

    def _share_prefix(self, seat: Seat) -> None:
        # The last token always runs, since its logits are needed.
        for index in range((len(seat.row.tokens) - 1) // BLOCK_SIZE):
            key = _key_of_block(seat, index)
            if (block := self.pool.share(key)) is None:
                return
            seat.blocks.append(block)
            seat.key, seat.computed = key, seat.computed + BLOCK_SIZE

    def _next_block_is_coming(self, seat: Seat) -> bool:
        """Whether a running row is about to compute it, so that waiting a step saves the work."""
        row, end = seat.row, seat.computed + BLOCK_SIZE
        return end < len(row.tokens) and any(
            other.computed < end
            and other.row.weights.digest == row.weights.digest
            and other.row.tokens[:end] == row.tokens[:end]
            for other in self.running
        )

    def _grow(self, seat: Seat) -> None:
        seat.blocks += [self.pool.allocate() for _ in range(_blocks_short(seat))]


def _blocks_short(seat: Seat) -> int:
    return blocks_for(len(seat.row.tokens)) - len(seat.blocks)


def _key_of_block(seat: Seat, index: int) -> bytes:
    return chain_key(seat.key, seat.row.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE])
