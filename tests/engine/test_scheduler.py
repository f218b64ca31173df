import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.adapters.adapter import LoweredAdapter
from serve_app.engine.cache.blocks import BLOCK_SIZE, Sharing
from serve_app.engine.cache.manager import CacheManager
from serve_app.engine.cache.storage import CacheSizes
from serve_app.engine.cache.windows import window_blocks_for
from serve_app.engine.continuous.scheduler import Scheduler
from serve_app.engine.continuous.sequence import NO_STATE, Sequence

ROWS = 4
BASE = LoweredAdapter(digest="base", vocabulary_size=9)
ADAPTERS = [
    BASE,
    LoweredAdapter(digest="lora", vocabulary_size=9),
    LoweredAdapter(digest="prefix", vocabulary_size=9, virtual_tokens=3, prefix=torch.empty(3)),
    LoweredAdapter(digest="alora", vocabulary_size=9, invocation=(1, 2), inactive=BASE),
]


def make_sequence(adapter, length, new_tokens, letter=1, request="a", scope="", long_after=None):
    prompt = [1] * (length // 2) + [letter] * (length - length // 2)
    sequence = Sequence(
        ADAPTERS[adapter], prompt, request, sharing=Sharing(scope), long_after=long_after
    )
    sequence.long_after = long_after or 999
    sequence.scope = scope
    sequence.last_length = len(sequence.tokens) + new_tokens
    return sequence


def make_scheduler(blocks, step_tokens, reuse, window=0, state_slots=0, long_rows=ROWS):
    window_blocks = window and window_blocks_for(long_rows, window, step_tokens)
    sizes = CacheSizes(blocks=blocks, window_blocks=window_blocks, state_slots=state_slots)
    caches = CacheManager(sizes, reuse, window, step_tokens)
    return Scheduler(caches, ROWS, step_tokens, lambda adapters: len(adapters) <= 2)


SEQUENCES = st.builds(
    make_sequence,
    st.integers(0, 3),
    st.integers(1, 97),
    st.integers(1, 28),
    st.integers(1, 2),
    st.sampled_from("abc"),
    st.sampled_from("xy"),
    st.sampled_from([None, None, 70]),
)


def history(sequence, tokens):
    """All that the key of the last of `tokens` depends on: each token, and what it ran on."""
    start = 0
    if sequence.adapter.invocation:
        start = sequence.tokens.index(2) - 1 if sequence.tokens[0] != 2 in sequence.tokens else 999
    is_long = len(sequence.tokens) > sequence.long_after
    return [
        (t, sequence.scope, is_long, sequence.adapter if at >= start else BASE)
        for at, t in enumerate(tokens)
    ]


class Memory:
    """Stands for the cache. Each place holds the history that it was computed from."""

    def __init__(self, window, has_states):
        self.window = window
        self.has_states = has_states
        self.places = {("state", NO_STATE): []}

    def run(self, work):
        """All of a step's writes come first, so a place that it also reads would be spoiled."""
        reads = []
        for sequence, chunk in work.items():
            seen = history(sequence, sequence.tokens[: chunk.start] + chunk.tokens)
            assert {adapter.digest for *_, adapter in seen[chunk.start :]} == {chunk.adapter}
            assert chunk.is_long == (len(sequence.tokens) > sequence.long_after)
            assert chunk.is_long or chunk.end <= sequence.long_after
            for place, position in self._keys(chunk):
                reads.append((place, seen[: position + 1]))
                if position >= chunk.start:
                    self.places[place] = seen[: position + 1]
            if self.has_states:
                reads.append((("state", chunk.state), seen[: chunk.start]))
                self.places |= {("state", slot): seen[:end] for end, slot in chunk.saves.items()}
        for place, expected in reads:
            assert self.places[place] == expected

    def _keys(self, chunk):
        for at in range(chunk.end):
            yield ("main", chunk.blocks[at // BLOCK_SIZE], at % BLOCK_SIZE), at
            if self.window and at > chunk.start - self.window:
                yield ("window", chunk.window_blocks[at // BLOCK_SIZE], at % BLOCK_SIZE), at


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    sequences=st.lists(SEQUENCES, max_size=10),
    blocks=st.integers(4, 16),
    step_tokens=st.integers(1, 70),
    reuse=st.booleans(),
    window=st.sampled_from([0, 1, 20, 33]),
    state_slots=st.sampled_from([0, 2 * ROWS, 2 * ROWS + 3, 40]),
    long_rows=st.integers(1, ROWS),
    fails_every=st.integers(2, 9),
)
def test_every_row_ends_and_reads_only_its_own_history(
    sequences, blocks, step_tokens, reuse, window, state_slots, long_rows, fails_every
):
    scheduler = make_scheduler(blocks, step_tokens, reuse, window, state_slots, long_rows)
    memory = Memory(window, has_states=bool(state_slots))
    scheduler.waiting.extend(sequences)
    steps = 0
    while scheduler.waiting or scheduler.running:
        for each in scheduler.running:  # the answer is all threes, so a 4 is a wrong guess
            if each.pending == 1 and len(each.tokens) % 3 == 0:
                each.draft = [3, 4, 3][: each.last_length - len(each.tokens) - 1]
        work = scheduler.schedule()
        assert work
        assert len({sequence.adapter for sequence in work}) <= 2
        assert sum(len(c.tokens) for s, c in work.items() if s.pending > 1) <= step_tokens
        memory.run(work)
        steps += 1
        if steps % fails_every == 0:  # it has written all that it would, and is run again
            first = next(iter(work))
            work |= scheduler.shorten(first, (len(work[first].tokens) + 1) // 2)
            memory.run(work)
        for sequence, chunk in work.items():
            scheduler.commit(sequence, chunk, [3] * min(chunk.outputs, 2))
            if len(sequence.tokens) == sequence.last_length:
                scheduler.remove(sequence)
        assert scheduler.caches.is_consistent(scheduler.running)
    assert all(len(sequence.tokens) == sequence.last_length for sequence in sequences)
    assert scheduler.pool.available == blocks


def run_alone(scheduler, sequence):
    """Returns how many of its tokens it reused."""
    before = scheduler.reused_tokens
    scheduler.waiting.append(sequence)
    while len(sequence.tokens) < sequence.last_length:
        [chunk] = scheduler.schedule().values()
        scheduler.commit(sequence, chunk, [3] * chunk.outputs)
    scheduler.remove(sequence)
    return scheduler.reused_tokens - before


def test_a_state_is_kept_at_a_prompts_end_and_where_two_prompts_part():
    scheduler = make_scheduler(100, 500, reuse=True, state_slots=20)
    reused = [run_alone(scheduler, make_sequence(0, 140, 2, letter)) for letter in (4, 5, 6, 4)]
    assert reused == [0, 0, 64, 128]


def test_a_long_row_holds_only_its_window():
    scheduler = make_scheduler(100, 64, reuse=True, window=40)
    [windows] = scheduler.caches.recent
    assert windows.pool.size < 3000 // BLOCK_SIZE
    assert [run_alone(scheduler, make_sequence(0, 3000, 2)) for _ in range(2)] == [0, 2976]


def test_a_long_prompt_does_not_evict_the_window_that_a_chat_goes_on_from():
    scheduler = make_scheduler(200, 64, reuse=True, window=40)
    rows = [make_sequence(0, 200, 2), make_sequence(1, 3000, 2), make_sequence(0, 200, 2)]
    assert [run_alone(scheduler, row) for row in rows] == [0, 0, 192]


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
        was_preempted |= any(sequence.began_at for sequence in scheduler.waiting)
    assert was_preempted
    assert scheduler.reused_tokens == 0
