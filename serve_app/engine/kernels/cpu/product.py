"""The kernel of a linear layer: the base's product and every token's own adapter, in one call."""

from typing import Any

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
from serve_app.engine.kernels.cpu.team import (
    compiled,
    kernel,
    tasks,
    tasks_and_next,
    thread_index,
    unpack,
)
from serve_app.engine.kernels.cpu.tiles import dequantize, multiply

NO_PANELS = (0,) * 7


@compiled
def _prepare(x: Pointer, scale: int, prepared: Pointer, inputs: int, kind: int) -> None:
    """Copy one token's input, scaled if `scale` is an address, in the format that `kind` takes."""
    for i in range(inputs):
        value = x[i] * floats(scale)[i] if scale else x[i]
        if kind == PAIRS:
            halves(address_of(prepared))[i] = to_bfloat16(value)
        else:
            prepared[i] = value


@compiled
def _shrink(
    term: Pointer, kind: int, x: Pointer, inputs: int, rows: int, shrunk: Pointer, stride: int
) -> None:
    """shrunk = x @ a"""
    rank, item = term[weights.RANK], ITEM_BYTES[kind]
    for first in range(0, rank, PANEL):
        a, to = term[weights.A] + first * item, shrunk + first
        multiply(kind, x, inputs, rows, a, rank * item, inputs, to, stride, PANEL, False, a + 2048)


@compiled
def _expand(
    term: Pointer,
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
    start, item = 0, ITEM_BYTES[kind]
    for earlier in range(part):
        start, shrunk = start + widths[earlier], shrunk + term[weights.PART_RANKS + earlier]
    rank, width = term[weights.PART_RANKS + part], widths[part]
    for first in range(0, width if rank else 0, PANEL):
        b, to = term[weights.PART_BS + part] + first * item, out + (start + first)
        count = min(PANEL, width - first)
        multiply(
            kind, shrunk, stride, rows, b, width * item, rank, to, outputs, count, True, b + 256
        )
    for row in range(rows):
        own = out + row * outputs
        for column in range(start, start + width if term[weights.SCALE_OUT] else 0):
            own[column] *= floats(term[weights.SCALE_OUT])[column]
        for column in range(start, start + width if term[weights.SHIFT] else 0):
            own[column] += floats(term[weights.SHIFT])[column]


@compiled
def term_of(tile: Pointer, index: int) -> Pointer:
    """The row of a tile's adapter for the Linear or Norm with this index."""
    return integers(tile[2]) + index * weights.COLUMNS


def scratch_floats(tokens: int, inputs: int, largest_rank: int, threads: int) -> int:
    return tokens * (inputs + largest_rank + 2 * PANEL) + threads * inputs * PANEL


@kernel
def project(launch: Pointer) -> None:
    """With NO_PANELS, `out` already holds the base's product, and only adapters are applied."""
    (
        out, x, tokens, scratch, tiles, tile_count, largest_rank, index, adapter_kind,
        inputs, first_width, second_width, third_width,
        kind, panel_bytes, groups, panels, bias, scales, levels,
    ) = unpack(launch, 20)  # fmt: skip
    widths = (first_width, second_width, third_width)
    outputs = first_width + second_width + third_width
    depth = inputs // 2 if kind == PAIRS else inputs
    # Rows that lie a power of two apart would all fall into one set of the cache.
    prepared, prepared_stride = floats(scratch), depth + LANES
    shrunk, shrunk_stride = prepared + tokens * (inputs + PANEL), largest_rank + PANEL
    expanded = shrunk + (tokens * shrunk_stride + thread_index() * inputs * PANEL)

    for task in tasks(launch, 0, (tile_count or (tokens + ROWS - 1) // ROWS) if panels else 0):
        first, count, scale = task * ROWS, min(ROWS, tokens - task * ROWS), 0
        if tile_count:
            tile = integers(tiles) + 3 * task
            first, count, scale = tile[0], tile[1], term_of(tile, index)[weights.SCALE_IN]
        for token in range(first, first + count):
            source, to = floats(x) + token * inputs, prepared + token * prepared_stride
            _prepare(source, scale, to, inputs, kind)

    # The first tasks shrink a tile each, and the others multiply a panel each.
    panel_count = (outputs + PANEL - 1) // PANEL if panels else 0
    for task, following in tasks_and_next(launch, 1, tile_count + panel_count):
        if task < tile_count:
            tile = integers(tiles) + 3 * task
            source, to = floats(x) + tile[0] * inputs, shrunk + tile[0] * shrunk_stride
            _shrink(term_of(tile, index), adapter_kind, source, inputs, tile[1], to, shrunk_stride)
            continue
        panel = task - tile_count
        w = panels + panel * panel_bytes
        upcoming = w + (following - task) * panel_bytes
        if groups:
            lines = inputs // groups // 4
            for group in range(groups):
                codes = floats(w) + group * lines * LANES
                own_scales = floats(scales) + (panel * groups + group) * PANEL
                to = expanded + group * (depth // groups) * PANEL
                dequantize(codes, lines, own_scales, floats(levels), to, kind == PAIRS)
            w = address_of(expanded)
        to, count = floats(out) + panel * PANEL, min(PANEL, outputs - panel * PANEL)
        for token in range(tokens if bias else 0):
            for column in range(count):
                to[token * outputs + column] = floats(bias)[panel * PANEL + column]
        multiply(
            kind, prepared, prepared_stride, tokens, w, PANEL * ITEM_BYTES[kind], depth,
            to, outputs, count, bias != 0, upcoming,
        )  # fmt: skip

    parts = 1 + (second_width > 0) + (third_width > 0)
    for task in tasks(launch, 2, tile_count * parts):
        tile = integers(tiles) + 3 * (task // parts)
        _expand(
            term_of(tile, index), adapter_kind, task % parts, widths,
            shrunk + tile[0] * shrunk_stride, shrunk_stride, tile[1],
            floats(out) + tile[0] * outputs, outputs,
        )  # fmt: skip
