"""The kernel of attention: rotary, the cache write and paged attention, for all tokens."""

import math
from typing import Any, NamedTuple

from serve_app.engine.cache.blocks import BLOCK_SIZE
from serve_app.engine.kernels.cpu.scalars import (
    Pointer,
    exp,
    f32,
    floats,
    from_bits,
    integers,
    largest,
    store,
)
from serve_app.engine.kernels.cpu.target import ITEM_BYTES, LANES, PANEL
from serve_app.engine.kernels.cpu.team import (
    Argument,
    arguments_of,
    compiled,
    kernel,
    tasks,
    thread_index,
)
from serve_app.engine.kernels.cpu.tiles import multiply, prefetch

_BLOCKS_AHEAD = 3


@compiled
def _rotate(head: Pointer, cos: Pointer, sin: Pointer, half: int) -> None:
    for i in range(half):
        first, second = head[i], head[half + i]
        head[i] = first * cos[i] - second * sin[i]
        head[half + i] = second * cos[i] + first * sin[i]


@compiled
def _softmax(scores: Pointer, count: int, start: int, end: int, softcap: float) -> Any:
    """Turn scores[start:end] into shares and the rest into zeros. Returns the shares' sum."""
    seen = scores + start
    for i in range(end - start if softcap else 0):
        small = exp(f32(-2) * abs(seen[i]) / softcap)
        seen[i] = math.copysign(softcap * (f32(1) - small) / (f32(1) + small), seen[i])
    # Whole blocks leave the vectorized loops no remainder.
    low, high = start // BLOCK_SIZE * BLOCK_SIZE, -(-end // BLOCK_SIZE) * BLOCK_SIZE
    for i in range(low, start):
        scores[i] = -math.inf
    for i in range(end, high):
        scores[i] = -math.inf
    blocks, total = scores + low, f32(0)
    best = largest(blocks, high - low)
    for i in range(high - low):
        blocks[i] = exp(blocks[i] - best)
        total += blocks[i]
    for i in range(low):
        scores[i] = 0
    for i in range(high, count):
        scores[i] = 0
    return total


@compiled
def _head_in(stream: Any, index: int) -> Any:
    """The address of the block that a task reads as its `index`th: its keys, then its values."""
    keys, values, table, blocks, block_bytes = stream
    if index < blocks:
        return keys + table[index] * block_bytes
    return values + table[min(index - blocks, blocks - 1)] * block_bytes


def scratch_floats(rows: int, head_size: int, table_width: int) -> int:
    """What each thread needs for `rows` queries: those, their results, their scores and sums."""
    return rows * (2 * (head_size + PANEL) + table_width * BLOCK_SIZE + 2 * LANES)


class AttendArguments(NamedTuple):
    out: Argument
    qkv: Argument
    cos: Argument
    sin: Argument
    keys: Argument
    values: Argument
    scratch: Argument
    scratch_stride: Argument
    positions: Argument
    kv_blocks: Argument
    tables: Argument
    table_width: Argument
    tiles: Argument
    tile_count: Argument
    kind: Argument
    heads: Argument
    kv_heads: Argument
    size: Argument
    scale: Argument
    window: Argument
    softcap: Argument


@kernel
def attend(launch: Pointer) -> None:
    args = arguments_of(launch, AttendArguments)
    group, width, item = (
        args.heads // args.kv_heads,
        (args.heads + 2 * args.kv_heads) * args.size,
        ITEM_BYTES[args.kind],
    )
    head_bytes = args.size * BLOCK_SIZE * item

    for task in tasks(launch, 0, args.tile_count * args.kv_heads):
        tile, kv_head = integers(args.tiles) + 3 * (task // args.kv_heads), task % args.kv_heads
        for token in range(tile[0], tile[0] + tile[1]):
            own = floats(args.qkv) + token * width
            key = own + (args.heads + kv_head) * args.size
            if args.cos:
                own_cos, own_sin = (
                    floats(args.cos) + token * args.size,
                    floats(args.sin) + token * args.size,
                )
                _rotate(key, own_cos, own_sin, args.size // 2)
                for head in range(kv_head * group, (kv_head + 1) * group):
                    _rotate(own + head * args.size, own_cos, own_sin, args.size // 2)
            at = (integers(args.kv_blocks)[token] * args.kv_heads + kv_head) * head_bytes
            offset = integers(args.positions)[token] % BLOCK_SIZE
            store(args.kind, args.keys + at + offset * item, BLOCK_SIZE, key, args.size)
            store(
                args.kind,
                args.values + at + offset * args.size * item,
                1,
                key + args.kv_heads * args.size,
                args.size,
            )

    # A task is a few tokens of one chunk, with the query heads that share one key head.
    for task in tasks(launch, 1, args.tile_count * args.kv_heads):
        tile, kv_head = (
            integers(args.tiles) + 3 * (args.tile_count - 1 - task // args.kv_heads),
            task % args.kv_heads,
        )
        rows, position = tile[1] * group, integers(args.positions)[tile[0]]
        table, end = integers(args.tables) + tile[2] * args.table_width, position + tile[1]
        first = max(0, position + 1 - args.window) // BLOCK_SIZE if args.window else 0
        last = (end - 1) // BLOCK_SIZE
        blocks, stride = last + 1 - first, args.size + PANEL
        count, own_head = blocks * BLOCK_SIZE, kv_head * head_bytes
        stream = (
            args.keys + own_head,
            args.values + own_head,
            table + first,
            blocks,
            args.kv_heads * head_bytes,
        )
        for index in range(_BLOCKS_AHEAD):
            prefetch(_head_in(stream, index), head_bytes)
        queries = floats(args.scratch) + thread_index() * args.scratch_stride
        results, scores = queries + rows * stride, queries + 2 * rows * stride
        score_stride = count + LANES
        totals = scores + rows * score_stride

        for row in range(rows):
            token, head = tile[0] + row // group, kv_head * group + row % group
            query, to = (
                floats(args.qkv) + (token * width + head * args.size),
                queries + row * stride,
            )
            for i in range(args.size):
                to[i] = query[i] * from_bits(args.scale)
        for block in range(first, last + 1):
            here = _head_in(stream, block - first)
            upcoming = _head_in(stream, block - first + _BLOCKS_AHEAD)
            for i in range(0, BLOCK_SIZE, PANEL):
                multiply(
                    args.kind, queries, stride, rows, here + i * item, BLOCK_SIZE * item, args.size,
                    scores + ((block - first) * BLOCK_SIZE + i), score_stride, PANEL, False,
                    upcoming + i * item,
                )  # fmt: skip
        for row in range(rows):
            seen = position + row // group + 1 - first * BLOCK_SIZE
            start = max(0, seen - args.window) if args.window else 0
            own = scores + row * score_stride
            totals[row] = _softmax(own, count, start, seen, from_bits(args.softcap))
        for block in range(first, last + 1):
            here = _head_in(stream, blocks + block - first)
            upcoming = _head_in(stream, blocks + block - first + _BLOCKS_AHEAD)
            written = min(BLOCK_SIZE, end - block * BLOCK_SIZE)  # later slots may hold NaN
            for i in range(0, args.size, PANEL):
                multiply(
                    args.kind, scores + (block - first) * BLOCK_SIZE, score_stride, rows,
                    here + i * item, args.size * item, written, results + i, stride, PANEL,
                    block > first, upcoming + i * item,
                )  # fmt: skip
        for row in range(rows):
            token, head = tile[0] + row // group, kv_head * group + row % group
            to, result = (
                floats(args.out) + (token * args.heads + head) * args.size,
                results + row * stride,
            )
            for i in range(args.size):
                to[i] = result[i] / totals[row]
