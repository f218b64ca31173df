"""The kernel of a linear layer: the base's product and every token's own adapter, in one call."""

from typing import Any, NamedTuple

from serve_app.engine.kernels import weights
from serve_app.engine.kernels.cpu.scalars import (
    Pointer,
    address_of,
    floats,
    halves,
    integers,
    to_bfloat16,
)
from serve_app.engine.kernels.cpu.target import ITEM_BYTES, LANES, PAIRS, PANEL, ROWS
from serve_app.engine.kernels.cpu.threads import (
    Argument,
    arguments_of,
    compiled,
    kernel,
    tasks,
    tasks_and_next,
    thread_index,
)
from serve_app.engine.kernels.cpu.tiles import dequantize, multiply


@compiled
def prepare(x: Pointer, scale: int, prepared: Pointer, inputs: int, kind: int) -> None:
    """Copy one token's input, scaled if `scale` is an address, in the format that `kind` takes."""
    for i in range(inputs):
        value = x[i] * floats(scale)[i] if scale else x[i]
        if kind == PAIRS:
            halves(address_of(prepared))[i] = to_bfloat16(value)
        else:
            prepared[i] = value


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
    """shrunk = x @ a. A Linear is expert 0."""
    rank = term[weights.RANK]
    item = ITEM_BYTES[kind]
    for first in range(0, rank, PANEL):
        a = term[weights.A] + (expert * inputs * rank + first) * item
        to = shrunk + first
        multiply(kind, x, inputs, rows, a, rank * item, inputs, to, stride, PANEL, False, a + 2048)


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
        shrunk = shrunk + term[weights.PART_RANKS + earlier]
    rank = term[weights.PART_RANKS + part]
    width = widths[part]
    for first in range(0, width if rank else 0, PANEL):
        b = term[weights.PART_BS + part] + (expert * rank * width + first) * item
        to = out + (start + first)
        count = min(PANEL, width - first)
        multiply(
            kind, shrunk, stride, rows, b, width * item, rank, to, outputs, count, True, b + 256
        )
    for row in range(rows):
        row_out = out + row * outputs
        for column in range(start, start + width if term[weights.SCALE_OUT] else 0):
            row_out[column] *= floats(term[weights.SCALE_OUT])[column]
        for column in range(start, start + width if term[weights.SHIFT] else 0):
            row_out[column] += floats(term[weights.SHIFT])[column]


@compiled
def term_of(tile: Pointer, index: int) -> Pointer:
    """The row of a tile's adapter for the Linear or Norm with this index."""
    return integers(tile[2]) + index * weights.COLUMNS


def scratch_floats(tokens: int, inputs: int, largest_rank: int, threads: int) -> int:
    return tokens * (inputs + largest_rank + 2 * PANEL) + threads * inputs * PANEL


class ProjectArguments(NamedTuple):
    out: Argument
    x: Argument
    tokens: Argument
    scratch: Argument
    inputs: Argument
    first_width: Argument
    second_width: Argument = 0
    third_width: Argument = 0
    # The adapters. With no tiles, only the base's product is computed.
    tiles: Argument = 0
    tile_count: Argument = 0
    largest_rank: Argument = 0
    linear_index: Argument = 0
    adapter_kind: Argument = 0
    # The base's weights. With no panels, `out` already holds their product.
    kind: Argument = 0
    panel_bytes: Argument = 0
    groups: Argument = 0
    panels: Argument = 0
    bias: Argument = 0
    scales: Argument = 0
    levels: Argument = 0


@kernel
def project(launch: Pointer) -> None:
    args = arguments_of(launch, ProjectArguments)
    widths = (args.first_width, args.second_width, args.third_width)
    outputs = args.first_width + args.second_width + args.third_width
    depth = args.inputs // 2 if args.kind == PAIRS else args.inputs
    # Rows that lie a power of two apart would all fall into one set of the cache.
    prepared = floats(args.scratch)
    prepared_stride = depth + LANES
    shrunk = prepared + args.tokens * (args.inputs + PANEL)
    shrunk_stride = args.largest_rank + PANEL
    expanded = shrunk + (args.tokens * shrunk_stride + thread_index() * args.inputs * PANEL)

    for task in tasks(
        launch, 0, (args.tile_count or (args.tokens + ROWS - 1) // ROWS) if args.panels else 0
    ):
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
            to = prepared + token * prepared_stride
            prepare(source, scale, to, args.inputs, args.kind)

    # The first tasks shrink a tile each, and the others multiply a panel each.
    panel_count = (outputs + PANEL - 1) // PANEL if args.panels else 0
    for task, following in tasks_and_next(launch, 1, args.tile_count + panel_count):
        if task < args.tile_count:
            tile = integers(args.tiles) + 3 * task
            source = floats(args.x) + tile[0] * args.inputs
            to = shrunk + tile[0] * shrunk_stride
            shrink(
                term_of(tile, args.linear_index),
                0,
                args.adapter_kind,
                source,
                args.inputs,
                tile[1],
                to,
                shrunk_stride,
            )
            continue
        panel = task - args.tile_count
        w = args.panels + panel * args.panel_bytes
        upcoming = w + (following - task) * args.panel_bytes
        if args.groups:
            lines = args.inputs // args.groups // 4
            for group in range(args.groups):
                codes = floats(w) + group * lines * LANES
                panel_scales = floats(args.scales) + (panel * args.groups + group) * PANEL
                to = expanded + group * (depth // args.groups) * PANEL
                dequantize(codes, lines, panel_scales, floats(args.levels), to, args.kind == PAIRS)
            w = address_of(expanded)
        to = floats(args.out) + panel * PANEL
        count = min(PANEL, outputs - panel * PANEL)
        for token in range(args.tokens if args.bias else 0):
            for column in range(count):
                to[token * outputs + column] = floats(args.bias)[panel * PANEL + column]
        multiply(
            args.kind, prepared, prepared_stride, args.tokens,
            w, PANEL * ITEM_BYTES[args.kind], depth,
            to, outputs, count, args.bias != 0, upcoming,
        )  # fmt: skip

    parts = 1 + (args.second_width > 0) + (args.third_width > 0)
    for task in tasks(launch, 2, args.tile_count * parts):
        tile = integers(args.tiles) + 3 * (task // parts)
        expand(
            term_of(tile, args.linear_index), 0, args.adapter_kind, task % parts, widths,
            shrunk + tile[0] * shrunk_stride, shrunk_stride, tile[1],
            floats(args.out) + tile[0] * outputs, outputs,
        )  # fmt: skip
