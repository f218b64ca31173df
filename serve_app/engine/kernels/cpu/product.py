"""The kernel of a linear layer: the base's product and every token's own adapter, in one call."""

from typing import Any, NamedTuple

from serve_app.engine.kernels import weights
from serve_app.engine.kernels.cpu import eight_bits
from serve_app.engine.kernels.cpu.inputs import prepare, prepared_stride
from serve_app.engine.kernels.cpu.panels import SCRATCH_PER_INPUT, Matrix, multiply_panel
from serve_app.engine.kernels.cpu.scalars import (
    Pointer,
    address_of,
    floats,
    from_bits,
    integers,
)
from serve_app.engine.kernels.cpu.target import (
    ITEM_BYTES,
    PANEL,
    ROWS,
)
from serve_app.engine.kernels.cpu.threads import (
    HEADER,
    Argument,
    compiled,
    kernel,
    named,
    tasks,
    tasks_and_next,
    thread_index,
)
from serve_app.engine.kernels.cpu.tiles import multiply


@compiled
def shrink(
    term: Pointer,
    expert: int,
    kind: int,
    x: Pointer,
    inputs: int,
    rows: int,
    shrunk: Pointer,
    stride: int,
) -> None:
    """shrunk = x @ a. A Linear is expert 0. The terms of a blend lie side by side."""
    item = ITEM_BYTES[kind]
    while True:
        rank = term[weights.RANK]
        for first in range(0, rank, PANEL):
            a = term[weights.A] + (expert * inputs * rank + first) * item
            to = shrunk + first
            multiply(
                kind, x, inputs, rows, a, rank * item, inputs, to, stride, PANEL, False, a + 2048
            )
        if term[weights.GAIN]:
            for row in range(rows):
                for i in range(rank):
                    shrunk[row * stride + i] *= from_bits(term[weights.GAIN])
        if not term[weights.NEXT]:
            return
        shrunk = shrunk + rank
        term = integers(term[weights.NEXT])


@compiled
def expand(
    term: Pointer,
    expert: int,
    kind: int,
    part: int,
    widths: Any,
    shrunk: Pointer,
    stride: int,
    rows: int,
    out: Pointer,
    outputs: int,
) -> None:
    """For one part's columns: out = (out + shrunk @ b) * scale_out + shift"""
    start = 0
    item = ITEM_BYTES[kind]
    for earlier in range(part):
        start = start + widths[earlier]
    width = widths[part]
    while True:
        own = shrunk
        for earlier in range(part):
            own = own + term[weights.PART_RANKS + earlier]
        rank = term[weights.PART_RANKS + part]
        if rank:
            for first in range(0, width, PANEL):
                b = term[weights.PART_BS + part] + (expert * rank * width + first) * item
                to = out + (start + first)
                count = min(PANEL, width - first)
                multiply(
                    kind,
                    own,
                    stride,
                    rows,
                    b,
                    width * item,
                    rank,
                    to,
                    outputs,
                    count,
                    True,
                    b + 256,
                )
        if not term[weights.NEXT]:
            break
        shrunk = shrunk + term[weights.RANK]
        term = integers(term[weights.NEXT])
    for row in range(rows):
        row_out = out + row * outputs
        if term[weights.SCALE_OUT]:
            for column in range(start, start + width):
                row_out[column] *= floats(term[weights.SCALE_OUT])[column]
        if term[weights.SHIFT]:
            for column in range(start, start + width):
                row_out[column] += floats(term[weights.SHIFT])[column]


@compiled
def term_of(tile: Pointer, index: int) -> Pointer:
    """The row of a tile's adapter for the Linear or Norm with this index."""
    return integers(tile[2]) + index * weights.COLUMNS


def scratch_floats(tokens: int, inputs: int, largest_rank: int, threads: int) -> int:
    """Each thread's expanded panel, the prepared and the shrunk inputs, and the runs' peaks."""
    return threads * inputs * SCRATCH_PER_INPUT + tokens * (2 * inputs + largest_rank + 2 * PANEL)


class ProjectArguments(NamedTuple):
    out: Argument
    x: Argument
    tokens: Argument
    scratch: Argument
    threads: Argument
    inputs: Argument
    matrix: Argument
    """The base's weights. If it has no panels, `out` already holds their product."""
    bias: Argument
    first_width: Argument
    second_width: Argument = 0
    third_width: Argument = 0
    # The batch. With no tiles, only the base's product is computed, and all tokens are one run.
    tiles: Argument = 0
    tile_count: Argument = 0
    runs: Argument = 0
    run_count: Argument = 1
    token_runs: Argument = 0
    largest_rank: Argument = 0
    linear_index: Argument = 0
    adapter_kind: Argument = 0


@kernel
def project(launch: Pointer) -> None:
    args = named(launch + HEADER, ProjectArguments)
    matrix = named(integers(args.matrix), Matrix)
    widths = (args.first_width, args.second_width, args.third_width)
    outputs = args.first_width + args.second_width + args.third_width
    expanded = floats(args.scratch) + thread_index() * args.inputs * SCRATCH_PER_INPUT
    prepared = floats(args.scratch) + args.threads * args.inputs * SCRATCH_PER_INPUT
    stride = prepared_stride(matrix)
    shrunk = prepared + args.tokens * (args.inputs + PANEL)
    shrunk_stride = args.largest_rank + PANEL
    peaks = shrunk + args.tokens * shrunk_stride

    tile_count = args.tile_count or (args.tokens + ROWS - 1) // ROWS
    for task in tasks(launch, 0, tile_count if matrix.panels else 0):
        first = task * ROWS
        count = min(ROWS, args.tokens - task * ROWS)
        scale = 0
        if args.tile_count:
            tile = integers(args.tiles) + 3 * task
            first = tile[0]
            count = tile[1]
            scale = term_of(tile, args.linear_index)[weights.SCALE_IN]
        for token in range(first, first + count):
            source = floats(args.x) + token * args.inputs
            to = prepared + token * stride
            prepare(matrix, 0, source, scale, to, expanded)

    if matrix.threshold:
        for run in tasks(launch, 1, args.run_count):
            first = integers(args.runs)[3 * run] if args.runs else 0
            count = integers(args.runs)[3 * run + 1] if args.runs else args.tokens
            source = prepared + first * stride
            to = peaks + run * args.inputs
            eight_bits.find_peaks(source, stride, count, args.inputs, to)
        for token in tasks(launch, 2, args.tokens):
            run = integers(args.token_runs)[token] if args.runs else 0
            to = prepared + token * stride
            threshold = from_bits(matrix.threshold)
            eight_bits.round_inputs(to, args.inputs, peaks + run * args.inputs, threshold)

    # The first tasks shrink a tile each, and the others multiply a panel each.
    panel_count = (outputs + PANEL - 1) // PANEL if matrix.panels else 0
    for task, following in tasks_and_next(launch, 3, args.tile_count + panel_count):
        if task < args.tile_count:
            tile = integers(args.tiles) + 3 * task
            shrink(
                term_of(tile, args.linear_index), 0, args.adapter_kind,
                floats(args.x) + tile[0] * args.inputs, args.inputs, tile[1],
                shrunk + tile[0] * shrunk_stride, shrunk_stride,
            )  # fmt: skip
            continue
        panel = task - args.tile_count
        to = floats(args.out) + panel * PANEL
        count = min(PANEL, outputs - panel * PANEL)
        bias = args.bias and address_of(floats(args.bias) + panel * PANEL)
        multiply_panel(
            matrix, panel, following - args.tile_count, prepared, stride, args.tokens,
            to, outputs, count, bias, expanded,
        )  # fmt: skip

    parts = 1 + (args.second_width > 0) + (args.third_width > 0)
    for task in tasks(launch, 4, args.tile_count * parts):
        tile = integers(args.tiles) + 3 * (task // parts)
        expand(
            term_of(tile, args.linear_index), 0, args.adapter_kind, task % parts, widths,
            shrunk + tile[0] * shrunk_stride, shrunk_stride, tile[1],
            floats(args.out) + tile[0] * outputs, outputs,
        )  # fmt: skip
