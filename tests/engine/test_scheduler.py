from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st
from serve_app.engine.scheduler import Scheduler

from serve_app.engine.batching.blocks import BLOCK_SIZE, BlockPool
from serve_app.engine.requests.row import Weights

WEIGHTS = [Weights(str(index), lora={"module": None}) for index in range(3)]


def make_row(adapter, length, new_tokens, letter=1):
    tokens = [1] * (length // 2) + [letter] * (length - length // 2)
    end = length + new_tokens
    return SimpleNamespace(weights=WEIGHTS[adapter], tokens=tokens, end=end, finished=False)


ROWS = st.builds(
    make_row, st.integers(0, 2), st.integers(1, 100), st.integers(1, 28), st.integers(1, 2)
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(ROWS, max_size=10), st.integers(4, 12), st.integers(1, 70), st.booleans())
def test_every_row_ends_and_reads_only_its_own_history(rows, blocks, step_tokens, reuse):
    scheduler = Scheduler(BlockPool(blocks), 4, 2, step_tokens, reuse)
    scheduler.waiting.extend(rows)
    memory = {}
    while scheduler.waiting or scheduler.running:
        work = scheduler.schedule()
        assert work
        assert len({chunk.weights for _, chunk in work}) <= 2
        assert sum(len(c.tokens) for _, c in work if len(c.tokens) > 1) <= step_tokens
        for seat, chunk in work:
            for position in range(chunk.end):
                slot = chunk.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE
                content = chunk.weights, seat.row.tokens[: position + 1]
                if position >= chunk.start:
                    memory[slot] = content
                assert memory[slot] == content
            scheduler.commit(seat, chunk)
            if chunk.wants_logits:
                seat.row.tokens.append(3)
                seat.row.finished = len(seat.row.tokens) == seat.row.end
        scheduler.drop_finished()
        assert scheduler.pool.is_consistent(seat.blocks for seat in scheduler.running)
    assert all(row.finished for row in rows)
    assert scheduler.pool.available == blocks


def test_a_long_prompt_does_not_stall_a_running_row():
    scheduler = Scheduler(BlockPool(100), 4, 2, 64, reuse=False)
    short, long = make_row(0, 1, 10), make_row(0, 200, 1)
    scheduler.waiting.extend([short, long])
    steps = []
    for _ in range(4):
        work = scheduler.schedule()
        steps.append([len(chunk.tokens) for _, chunk in work])
        for seat, chunk in work:
            scheduler.commit(seat, chunk)
        short.tokens.append(3)
    assert steps == [[1, 64], [1, 64], [1, 64], [1, 8]]
