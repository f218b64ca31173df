"""The kernels of the causal convolution and of the recurrence.

Both do the same arithmetic for a token wherever its chunk begins, so no chunking changes a bit.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from serve_app.engine.kernels.contract import LENGTH_EPSILON
from serve_app.engine.kernels.cpu.scalars import Pointer, f32, floats, integers
from serve_app.engine.kernels.cpu.target import LANES, PANEL
from serve_app.engine.kernels.cpu.threads import (
    HEADER,
    Argument,
    compiled,
    kernel,
    named,
    tasks,
    thread_index,
)
from serve_app.engine.kernels.cpu.vectors import FLOATS, I64, POINTER, fma, spread, vector_at


class ConvolveArguments(NamedTuple):
    out: Argument
    x: Argument
    tokens: Argument
    channels: Argument
    taps: Argument
    weight: Argument
    bias: Argument
    states: Argument
    runs: Argument
    token_runs: Argument
    saves: Argument


@kernel
def convolve(launch: Pointer) -> None:
    args = named(launch + HEADER, ConvolveArguments)
    kept = args.taps - 1
    for token in tasks(launch, 0, args.tokens):
        run = integers(args.runs) + 3 * integers(args.token_runs)[token]
        saved = integers(args.saves)[token]
        out = floats(args.out) + token * args.channels
        for i in range(args.channels):
            out[i] = floats(args.bias)[i]
        for tap in range(args.taps):
            earlier = token - kept + tap
            source = floats(args.x) + earlier * args.channels
            if earlier < run[0]:
                line = run[2] * kept + kept - (run[0] - earlier)
                source = floats(args.states) + line * args.channels
            weight = floats(args.weight) + tap * args.channels
            for i in range(args.channels):
                out[i] += weight[i] * source[i]
            if saved and tap:
                to = floats(args.states) + (saved * kept + tap - 1) * args.channels
                for i in range(args.channels):
                    to[i] = source[i]


@intrinsic
def _step(_: Any, *arguments: Any) -> Any:
    """(state, new_state, rows, decay, key, query, next_key, vectors), on [rows, PANEL] states.

    new_state = decay * state + outer(key, update). `vectors` is three of PANEL floats: the update,
    and places for query @ new_state and next_key @ new_state. One pass gives both products.
    """

    def emit(_: Any, b: Any, __: Any, values: Any) -> None:
        state, new_state, rows, decay, *lefts, vectors = cgutils.unpack_tuple(b, values[0])
        halves = (0, LANES)
        updates = [b.load(vector_at(b, vectors, I64(at)), align=4) for at in halves]
        sums = [cgutils.alloca_once_value(b, FLOATS(None)) for _ in range(4)]
        decays = spread(b, decay)
        with cgutils.for_range(b, rows) as loop:
            key, *readers = (spread(b, b.load(b.gep(left, [loop.index]))) for left in lefts)
            for half, at in enumerate(halves):
                place = b.add(b.mul(loop.index, I64(PANEL)), I64(at))
                decayed = b.fmul(b.load(vector_at(b, state, place), align=4), decays)
                new = fma(b, key, updates[half], decayed)
                b.store(new, vector_at(b, new_state, place), align=4)
                for reader, total in zip(readers, sums[half::2], strict=True):
                    b.store(fma(b, reader, new, b.load(total)), total)
        for index, total in enumerate(sums):
            b.store(b.load(total), vector_at(b, vectors, I64(PANEL + index * LANES)), align=4)

    wanted = [POINTER, POINTER, types.int64, types.float32, *[POINTER] * 4]
    return types.void(types.StarArgTuple(wanted)), emit


@compiled
def _normalize(vector: Pointer, to: Pointer, size: int, length: float) -> None:
    squares = f32(0)
    for i in range(size):
        squares += vector[i] * vector[i]
    scale = length / np.sqrt(squares + f32(LENGTH_EPSILON))
    for i in range(size):
        to[i] = vector[i] * scale


def scratch_floats(tokens: int, key_heads: int, key_size: int, threads: int) -> int:
    """Each thread's state and vectors, and then the queries and keys at their new lengths."""
    return threads * (key_size + 3) * PANEL + 2 * tokens * key_heads * key_size


class RecurArguments(NamedTuple):
    out: Argument
    query: Argument
    key: Argument
    value: Argument
    log_decay: Argument
    strength: Argument
    tokens: Argument
    heads: Argument
    key_heads: Argument
    key_size: Argument
    value_size: Argument
    is_delta_rule: Argument
    states: Argument
    state_columns: Argument
    runs: Argument
    run_count: Argument
    saves: Argument
    scratch: Argument
    threads: Argument


@kernel
def recur(launch: Pointer) -> None:
    """A state's columns are independent, so it is stored and run in panels that fit the cache."""
    args = named(launch + HEADER, RecurArguments)
    size = args.key_size
    token_floats = args.key_heads * size
    working = floats(args.scratch) + thread_index() * (size + 3) * PANEL
    update = working + size * PANEL
    result = update + PANEL
    recalled = result + PANEL
    queries = floats(args.query)
    keys = floats(args.key)
    if args.is_delta_rule:
        queries = floats(args.scratch) + args.threads * (size + 3) * PANEL
        keys = queries + args.tokens * token_floats
    for token in tasks(launch, 0, args.is_delta_rule * args.tokens):
        for at in range(token * token_floats, (token + 1) * token_floats, size):
            _normalize(floats(args.query) + at, queries + at, size, f32(1) / np.sqrt(f32(size)))
            _normalize(floats(args.key) + at, keys + at, size, f32(1))

    head_floats = size * args.state_columns
    for task in tasks(launch, 1, args.run_count * args.heads):
        # The longest runs come last in the batch, and should start first.
        run = integers(args.runs) + 3 * (args.run_count - 1 - task // args.heads)
        head = task % args.heads
        key_at = head // (args.heads // args.key_heads) * size
        end = run[0] + run[1]
        if run[1]:
            for column in range(0, args.value_size, PANEL):
                count = min(PANEL, args.value_size - column)
                panel = floats(args.states) + (head * head_floats + column * size)
                state = panel + run[2] * args.heads * head_floats
                for i in range(3 * PANEL):
                    update[i] = 0
                if args.is_delta_rule:  # a step that changes nothing, for the first key's product
                    key = keys + (run[0] * token_floats + key_at)
                    _step(state, working, size, f32(1), key, key, key, update)
                    state = working
                for token in range(run[0], end):
                    line = token * args.heads + head
                    decay = np.exp(floats(args.log_decay)[line])
                    forgotten = decay if args.is_delta_rule else f32(0)
                    value = floats(args.value) + (line * args.value_size + column)
                    for i in range(count):
                        update[i] = floats(args.strength)[line] * (
                            value[i] - forgotten * recalled[i]
                        )
                    saved = integers(args.saves)[token]
                    new_state = panel + saved * args.heads * head_floats if saved else working
                    here = token * token_floats + key_at
                    next_key = keys + (min(token + 1, end - 1) * token_floats + key_at)
                    _step(
                        state, new_state, size, decay, keys + here, queries + here, next_key, update
                    )
                    state = new_state
                    out = floats(args.out) + (line * args.value_size + column)
                    for i in range(count):
                        out[i] = result[i]
