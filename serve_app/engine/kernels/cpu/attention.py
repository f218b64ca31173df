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
    load,
    maximum,
    store,
)
from serve_app.engine.kernels.cpu.target import FLOAT32, ITEM_BYTES, LANES, PANEL
from serve_app.engine.kernels.cpu.threads import (
    HEADER,
    Argument,
    compiled,
    kernel,
    named,
    tasks,
    thread_index,
)
from serve_app.engine.kernels.cpu.tiles import multiply, prefetch

_BLOCKS_AHEAD = 3


@compiled
def _rotate(head: Pointer, cos: Pointer, sin: Pointer, half: int) -> None:
    for i in range(half):
        first = head[i]
        second = head[half + i]
        head[i] = first * cos[i] - second * sin[i]
        head[half + i] = second * cos[i] + first * sin[i]


@compiled
def softmax(scores: Pointer, count: int, start: int, end: int, softcap: float, sink: float) -> Any:
    """Turn scores[start:end] into shares and the rest into zeros. Returns the sum of all shares."""
    seen = scores + start
    if softcap:
        for i in range(end - start):
            small = exp(f32(-2) * abs(seen[i]) / softcap)
            seen[i] = math.copysign(softcap * (f32(1) - small) / (f32(1) + small), seen[i])
    # Whole blocks leave the vectorized loops no remainder.
    low = start // BLOCK_SIZE * BLOCK_SIZE
    high = -(-end // BLOCK_SIZE) * BLOCK_SIZE
    for i in range(low, start):
        scores[i] = -math.inf
    for i in range(end, high):
        scores[i] = -math.inf
    blocks = scores + low
    total = f32(0)
    best = maximum(largest(blocks, high - low), sink)
    for i in range(high - low):
        blocks[i] = exp(blocks[i] - best)
        total += blocks[i]
    for i in range(low):
        scores[i] = 0
    for i in range(high, count):
        scores[i] = 0
    return total + exp(sink - best)


@compiled
def _head_in(stream: Any, index: int) -> Any:
    """The address of the block that a task reads as its `index`th: its keys, then its values."""
    keys, values, table, blocks, key_stride, value_stride = stream
    if index < blocks:
        return keys + table[index] * key_stride
    return values + table[min(index - blocks, blocks - 1)] * value_stride


@compiled
def _first_visible(position: int, window: int, is_chunked: int) -> int:
    if not window:
        return 0
    return position - position % window if is_chunked else max(0, position + 1 - window)


def scratch_floats(rows: int, head_size: int, table_width: int) -> int:
    """What each thread needs for `rows` queries: those, their results, their scores and sums."""
    return rows * (2 * (head_size + PANEL) + table_width * BLOCK_SIZE + 2 * LANES)


@compiled
def _weigh_values(
    kind: int, stream: Any, tokens: int, shares: Any, results: Any, size: int
) -> None:
    """Add up the values of so many `tokens`, for each row by its shares."""
    scores, score_stride, rows = shares
    out, stride = results
    item = ITEM_BYTES[kind]
    blocks = -(-tokens // BLOCK_SIZE)
    for block in range(blocks):
        here = _head_in(stream, blocks + block)
        upcoming = _head_in(stream, blocks + block + _BLOCKS_AHEAD)
        written = min(BLOCK_SIZE, tokens - block * BLOCK_SIZE)  # later slots may hold NaN
        for i in range(0, size, PANEL):
            multiply(
                kind, scores + block * BLOCK_SIZE, score_stride, rows, here + i * item,
                size * item, written, out + i, stride, PANEL, block > 0, upcoming + i * item,
            )  # fmt: skip


def latent_scratch_floats(rows: int, value_size: int) -> int:
    """What `_weigh_latents` needs besides."""
    return value_size * BLOCK_SIZE + (value_size + BLOCK_SIZE) * (rows + PANEL)


@compiled
def _weigh_latents(
    kind: int, stream: Any, tokens: int, shares: Any, results: Any, size: int, scratch: int
) -> None:
    """A latent's values lie in its keys, with their tokens last. So the product is transposed."""
    scores, score_stride, rows = shares
    columns = -(-rows // PANEL) * PANEL
    turned = floats(scratch)
    latents = turned + BLOCK_SIZE * columns
    sums = latents + size * BLOCK_SIZE
    for block in range(-(-tokens // BLOCK_SIZE)):
        written = min(BLOCK_SIZE, tokens - block * BLOCK_SIZE)  # later slots may hold NaN
        load(kind, _head_in(stream, block), latents, size * BLOCK_SIZE)
        for token in range(written):
            for row in range(columns):
                at = min(row, rows - 1) * score_stride + block * BLOCK_SIZE + token
                turned[token * columns + row] = scores[at]
        for i in range(0, columns, PANEL):
            multiply(
                FLOAT32, latents, BLOCK_SIZE, size, scratch + 4 * i, 4 * columns, written,
                sums + i, columns, PANEL, block > 0, scratch,
            )  # fmt: skip
    out, stride = results
    for row in range(rows):
        for i in range(size):
            out[row * stride + i] = sums[i * columns + row]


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
    value_size: Argument
    writes: Argument
    is_latent: Argument
    scale: Argument
    is_cross: Argument
    """All tokens of a tile then have the same position."""
    sinks: Argument
    bias: Argument
    distances: Argument
    window: Argument
    is_chunked: Argument
    softcap: Argument


@kernel
def attend(launch: Pointer) -> None:
    args = named(launch + HEADER, AttendArguments)
    group = args.heads // args.kv_heads
    width = args.heads * args.size + args.writes * args.kv_heads * (args.size + args.value_size)
    item = ITEM_BYTES[args.kind]
    key_bytes = args.size * BLOCK_SIZE * item
    value_bytes = args.value_size * BLOCK_SIZE * item

    for task in tasks(launch, 0, args.writes * args.tile_count * args.kv_heads):
        tile = integers(args.tiles) + 3 * (task // args.kv_heads)
        kv_head = task % args.kv_heads
        for token in range(tile[0], tile[0] + tile[1]):
            token_qkv = floats(args.qkv) + token * width
            key = token_qkv + (args.heads + kv_head) * args.size
            if args.cos:
                cos = floats(args.cos) + token * args.size
                sin = floats(args.sin) + token * args.size
                _rotate(key, cos, sin, args.size // 2)
                for head in range(kv_head * group, (kv_head + 1) * group):
                    _rotate(token_qkv + head * args.size, cos, sin, args.size // 2)
            at = integers(args.kv_blocks)[token] * args.kv_heads + kv_head
            offset = integers(args.positions)[token] % BLOCK_SIZE
            store(args.kind, args.keys + at * key_bytes + offset * item, BLOCK_SIZE, key, args.size)
            if args.is_latent:
                continue
            value = token_qkv + (width - (args.kv_heads - kv_head) * args.value_size)
            place = args.values + at * value_bytes + offset * args.value_size * item
            store(args.kind, place, 1, value, args.value_size)

    # A task is a few tokens of one chunk, with the query heads that share one key head.
    for task in tasks(launch, 1, args.tile_count * args.kv_heads):
        tile = integers(args.tiles) + 3 * (args.tile_count - 1 - task // args.kv_heads)
        kv_head = task % args.kv_heads
        rows = tile[1] * group
        if not rows:
            continue
        position = integers(args.positions)[tile[0]]
        table = integers(args.tables) + tile[2] * args.table_width
        end = position + (1 if args.is_cross else tile[1])
        first = _first_visible(position, args.window, args.is_chunked) // BLOCK_SIZE
        last = (end - 1) // BLOCK_SIZE
        blocks = last + 1 - first
        stride = max(args.size, args.value_size) + PANEL
        count = blocks * BLOCK_SIZE
        stream = (
            args.keys + kv_head * key_bytes,
            args.values + kv_head * value_bytes,
            table + first,
            blocks,
            args.kv_heads * key_bytes,
            args.kv_heads * value_bytes,
        )
        for index in range(_BLOCKS_AHEAD):
            prefetch(_head_in(stream, index), key_bytes)
        queries = floats(args.scratch) + thread_index() * args.scratch_stride
        results = queries + rows * stride
        scores = queries + 2 * rows * stride
        score_stride = count + LANES
        totals = scores + rows * score_stride

        for row in range(rows):
            token = tile[0] + row // group
            head = kv_head * group + row % group
            query = floats(args.qkv) + (token * width + head * args.size)
            to = queries + row * stride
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
            own = min(position + row // group, end - 1)
            start = _first_visible(own, args.window, args.is_chunked) - first * BLOCK_SIZE
            seen = own + 1 - first * BLOCK_SIZE
            sink = f32(-math.inf)
            if args.sinks:
                sink = floats(args.sinks)[kv_head * group + row % group]
            row_scores = scores + row * score_stride
            if args.bias:
                biases = floats(args.bias) + (kv_head * group + row % group) * args.distances
                for i in range(start, seen):
                    row_scores[i] += biases[min(seen - 1 - i, args.distances - 1)]
            totals[row] = softmax(row_scores, count, start, seen, from_bits(args.softcap), sink)
        tokens = end - first * BLOCK_SIZE
        shares = (scores, score_stride, rows)
        if args.is_latent:
            used = thread_index() * args.scratch_stride + rows * (2 * stride + score_stride + 1)
            spare = args.scratch + 4 * used
            _weigh_latents(
                args.kind, stream, tokens, shares, (results, stride), args.value_size, spare
            )
        else:
            _weigh_values(args.kind, stream, tokens, shares, (results, stride), args.value_size)

        for row in range(rows):
            token = tile[0] + row // group
            head = kv_head * group + row % group
            to = floats(args.out) + (token * args.heads + head) * args.value_size
            result = results + row * stride
            for i in range(args.value_size):
                to[i] = result[i] / totals[row]
