import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.adapters.adapter import LoweredAdapter
from serve_app.engine.cache.blocks import BLOCK_SIZE, BlockPool, Sharing
from serve_app.engine.continuous.scheduler import Scheduler
from serve_app.engine.continuous.sequence import Sequence

BASE = LoweredAdapter(digest="base", vocabulary_size=9)
ADAPTERS = [
    BASE,
    LoweredAdapter(digest="lora", vocabulary_size=9),
    LoweredAdapter(digest="prefix", vocabulary_size=9, virtual_tokens=3, prefix=torch.empty(3)),
    LoweredAdapter(digest="alora", vocabulary_size=9, invocation=(1, 2), inactive=BASE),
]


def make_sequence(adapter, length, new_tokens, letter=1, request="a", scope=""):
    prompt = [1] * (length // 2) + [letter] * (length - length // 2)
    sequence = Sequence(ADAPTERS[adapter], prompt, request, sharing=Sharing(scope))
    sequence.scope = scope
    sequence.last_length = len(sequence.tokens) + new_tokens
    return sequence


def make_scheduler(blocks, step_tokens, reuse):
    return Scheduler(BlockPool(blocks), 4, step_tokens, reuse, lambda adapters: len(adapters) <= 2)


SEQUENCES = st.builds(
    make_sequence,
    st.integers(0, 3),
    st.integers(1, 97),
    st.integers(1, 28),
    st.integers(1, 2),
    st.sampled_from("abc"),
    st.sampled_from("xy"),
)


def history(sequence, tokens):
    """All that the key of the last of `tokens` depends on: each token, and what it ran on."""
    start = 0
    if sequence.adapter.invocation:
        start = sequence.tokens.index(2) - 1 if sequence.tokens[0] != 2 in sequence.tokens else 999
    return [
        (t, sequence.scope, sequence.adapter if at >= start else BASE)
        for at, t in enumerate(tokens)
    ]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(SEQUENCES, max_size=10), st.integers(4, 12), st.integers(1, 70), st.booleans())
def test_every_row_ends_and_reads_only_its_own_history(sequences, blocks, step_tokens, reuse):
    scheduler, memory = make_scheduler(blocks, step_tokens, reuse), {}
    scheduler.waiting.extend(sequences)
    while scheduler.waiting or scheduler.running:
        for each in scheduler.running:  # the answer is all threes, so a 4 is a wrong guess
            if each.pending == 1 and len(each.tokens) % 3 == 0:
                each.draft = [3, 4, 3][: each.last_length - len(each.tokens) - 1]
        work = scheduler.schedule()
        assert work
        assert len({sequence.adapter for sequence in work}) <= 2
        assert sum(len(c.tokens) for s, c in work.items() if s.pending > 1) <= step_tokens
        for sequence, chunk in work.items():
            seen = history(sequence, sequence.tokens[: chunk.start] + chunk.tokens)
            assert {adapter for *_, adapter in seen[chunk.start :]} == {chunk.adapter}
            for position in range(chunk.end):
                slot = chunk.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE
                if position >= chunk.start:
                    memory[slot] = seen[: position + 1]
                assert memory[slot] == seen[: position + 1]
            scheduler.commit(sequence, chunk, [3] * min(chunk.outputs, 2))
            if len(sequence.tokens) == sequence.last_length:
                scheduler.remove(sequence)
        assert scheduler.pool.is_consistent(sequence.blocks for sequence in scheduler.running)
    assert all(len(sequence.tokens) == sequence.last_length for sequence in sequences)
    assert scheduler.pool.available == blocks


def test_a_long_prompt_does_not_stall_a_running_row():
    scheduler, steps = make_scheduler(100, 64, reuse=False), []
    scheduler.waiting.append(make_sequence(0, 1, 10))
    for step in range(5):
        work = scheduler.schedule()
        steps.append([len(chunk.tokens) for chunk in work.values()])
        for sequence, chunk in work.items():
            scheduler.commit(sequence, chunk, [3] * chunk.outputs)
        if step == 0:
            scheduler.waiting.append(make_sequence(0, 200, 1))
    assert steps == [[1], [1, 64], [1, 64], [1, 64], [1, 8]]


def test_a_row_that_finds_its_own_blocks_again_has_reused_nothing():
    scheduler = make_scheduler(5, 200, reuse=True)
    sequences = [make_sequence(adapter, 62, 10, request=str(adapter)) for adapter in (0, 1)]
    scheduler.waiting.extend(sequences)
    was_preempted = False
    while scheduler.waiting or scheduler.running:
        for sequence, chunk in scheduler.schedule().items():
            scheduler.commit(sequence, chunk, [3] * chunk.outputs)
            if len(sequence.tokens) == sequence.last_length:
                scheduler.remove(sequence)
        was_preempted |= any(sequence.has_run for sequence in scheduler.waiting)
    assert was_preempted
    assert scheduler.reused_tokens == 0
