"""The kernel of an encoder's attention, in which each token sees all others of its row."""

from typing import NamedTuple

from serve_app.engine.cache.blocks import BLOCK_SIZE
from serve_app.engine.kernels.cpu.attention import softmax
from serve_app.engine.kernels.cpu.scalars import (
    Pointer,
    address_of,
    f32,
    floats,
    from_bits,
    integers,
)
from serve_app.engine.kernels.cpu.target import FLOAT32, LANES, PANEL, ROWS
from serve_app.engine.kernels.cpu.threads import (
    HEADER,
    Argument,
    compiled,
    kernel,
    named,
    tasks,
    thread_index,
)
from serve_app.engine.kernels.cpu.tiles import multiply

_TOKENS_OF_A_TASK = 8 * ROWS
_NO_SINK = float("-inf")


class Arguments(NamedTuple):
    """`query`, `key` and `value` are float32 [tokens, heads, size]."""

    out: Argument
    query: Argument
    key: Argument
    value: Argument
    query_stride: Argument
    key_stride: Argument
    value_stride: Argument
    """These three are from one token to the next."""
    bias: Argument
    """float32 [heads, longest, longest], or none."""
    edges: Argument
    """Each row's first token, and then the number of tokens."""
    rows: Argument
    longest: Argument
    heads: Argument
    size: Argument
    scale: Argument
    scratch: Argument
    threads: Argument


def scratch_floats(
    tokens: int, rows: int, longest: int, heads: int, size: int, threads: int
) -> int:
    """Each thread's own, and then the keys and values of all rows, in panels."""
    width = -(-size // PANEL) * PANEL
    own = ROWS * (2 * width + longest + BLOCK_SIZE + LANES + 1)
    return threads * own + 2 * heads * (tokens + rows * BLOCK_SIZE) * width


@compiled
def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@compiled
def _own_floats(args: Arguments) -> int:
    floats_of_a_token: int = 2 * _rounded_up(args.size, PANEL) + args.longest + BLOCK_SIZE + LANES
    return ROWS * (floats_of_a_token + 1)


@compiled
def _panels_of(args: Arguments, row: int, head: int) -> tuple[Pointer, Pointer]:
    """Keys are [panels of tokens, size, PANEL], and values [panels of size, tokens, PANEL]."""
    edges = integers(args.edges)
    width = _rounded_up(args.size, PANEL)
    places = edges[args.rows] + args.rows * BLOCK_SIZE
    start = head * places + edges[row] + row * BLOCK_SIZE
    keys = floats(args.scratch) + (args.threads * _own_floats(args) + start * width)
    return keys, keys + args.heads * places * width


@compiled
def _pack(args: Arguments, row: int, head: int) -> None:
    first = integers(args.edges)[row]
    length = integers(args.edges)[row + 1] - first
    keys, values = _panels_of(args, row, head)
    for token in range(_rounded_up(length, PANEL)):
        # The last key fills its panel up.
        source = first + min(token, length - 1)
        key = floats(args.key) + (source * args.key_stride + head * args.size)
        to = keys + (token // PANEL * args.size * PANEL + token % PANEL)
        for i in range(args.size):
            to[i * PANEL] = key[i]
    for column in range(0, args.size, PANEL):
        count = min(PANEL, args.size - column)
        for token in range(length):
            value = floats(args.value) + ((first + token) * args.value_stride + head * args.size)
            to = values + (column * length + token * PANEL)
            for i in range(count):
                to[i] = value[column + i]
            for i in range(count, PANEL):
                to[i] = 0


@compiled
def _attend_tile(args: Arguments, row: int, head: int, start: int, count: int) -> None:
    """For `count` tokens of the row, from its place `start` on."""
    first = integers(args.edges)[row]
    length = integers(args.edges)[row + 1] - first
    padded = _rounded_up(length, BLOCK_SIZE)
    width = _rounded_up(args.size, PANEL)
    keys, values = _panels_of(args, row, head)
    queries = floats(args.scratch) + thread_index() * _own_floats(args)
    results = queries + ROWS * width
    totals = results + ROWS * width
    scores = totals + ROWS
    stride = padded + LANES

    for token in range(count):
        at = (first + start + token) * args.query_stride + head * args.size
        query = floats(args.query) + at
        to = queries + token * width
        for i in range(args.size):
            to[i] = query[i] * from_bits(args.scale)
    for column in range(0, length, PANEL):
        panel = address_of(keys + column * args.size)
        multiply(
            FLOAT32, queries, width, count, panel, 4 * PANEL, args.size,
            scores + column, stride, PANEL, False, panel + 4 * PANEL * args.size,
        )  # fmt: skip
    for token in range(count):
        own = scores + token * stride
        if args.bias:
            biases = floats(args.bias) + (head * args.longest + start + token) * args.longest
            for i in range(length):
                own[i] += biases[i]
        totals[token] = softmax(own, padded, 0, length, f32(0), f32(_NO_SINK))
    for column in range(0, args.size, PANEL):
        panel = address_of(values + column * length)
        multiply(
            FLOAT32, scores, stride, count, panel, 4 * PANEL, length,
            results + column, width, PANEL, False, panel + 1024,
        )  # fmt: skip
    for token in range(count):
        to = floats(args.out) + ((first + start + token) * args.heads + head) * args.size
        result = results + token * width
        for i in range(args.size):
            to[i] = result[i] / totals[token]


@kernel
def attend_within_rows(launch: Pointer) -> None:
    args = named(launch + HEADER, Arguments)
    for task in tasks(launch, 0, args.rows * args.heads):
        _pack(args, task // args.heads, task % args.heads)

    # A head's tasks follow each other, so that its keys and values stay in the cache.
    parts = -(-args.longest // _TOKENS_OF_A_TASK)
    for task in tasks(launch, 1, args.rows * args.heads * parts):
        row = task // parts // args.heads
        head = task // parts % args.heads
        length = integers(args.edges)[row + 1] - integers(args.edges)[row]
        first = task % parts * _TOKENS_OF_A_TASK
        end = min(first + _TOKENS_OF_A_TASK, length)
        for start in range(first, end, ROWS):
            _attend_tile(args, row, head, start, min(ROWS, end - start))
