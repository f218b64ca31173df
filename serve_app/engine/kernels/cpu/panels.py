"""Multiply by one panel of a weight matrix, however that is stored."""

from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from serve_app.engine.kernels.cpu.formats import Panel, for_each_step, storing
from serve_app.engine.kernels.cpu.scalars import Pointer, address_of, floats, integers
from serve_app.engine.kernels.cpu.target import (
    COMPRESSED,
    EIGHT_BITS,
    FLOAT32,
    PAIRED,
    PAIRS,
    PANEL,
    TWELVE_BITS,
    VECTOR_BYTES,
)
from serve_app.engine.kernels.cpu.threads import Argument, compiled
from serve_app.engine.kernels.cpu.tiles import COMPRESSED_ROWS, KINDS, multiply, multiply_stored
from serve_app.engine.kernels.cpu.twelve_bits import add_misses
from serve_app.engine.kernels.cpu.vectors import I64, POINTER


class Matrix(NamedTuple):
    """A kernel gets the address of these integers."""

    kind: Argument
    panels: Argument
    inputs: Argument
    steps: Argument
    step_bytes: Argument
    tables: Argument
    """In 12 bits, a vector for each panel. In 4 bits, the values of the 16 codes."""
    scales: Argument
    """In 4 and 8 bits: [panels, groups of steps, PANEL]"""
    group: Argument
    threshold: Argument
    """In 8 bits, an input of this size is an outlier."""
    miss_starts: Argument
    misses: Argument


_MOST_PASSES = 5
"""For more, a compressed panel is expanded once, and not again in each pass."""


@intrinsic
def _expand(_: Any, *arguments: Any) -> Any:
    """(kind, out, and a `formats.Panel`): `out` gets it in FLOAT32, or in PAIRS if it is PAIRED."""

    def emit(_: Any, b: Any, __: Any, values: Any) -> None:
        kind, out, *panel = cgutils.unpack_tuple(b, values[0])
        for each in set(COMPRESSED) & set(KINDS):
            with b.if_then(b.icmp_signed("==", kind, I64(each))):
                for_each_step(b, each, Panel(*panel), storing(b, out))

    return types.void(types.StarArgTuple([types.int64, POINTER, *[types.int64] * 6])), emit


@compiled
def multiply_panel(
    matrix: Any,
    panel: int,
    next_panel: int,
    x: Pointer,
    x_stride: int,
    rows: int,
    out: Pointer,
    out_stride: int,
    columns: int,
    bias: int,
    scratch: Pointer,
) -> None:
    """out = x @ panel + bias, while `next_panel` is prefetched. `bias` is an address, or 0.

    `scratch` must have room for the panel in float32.
    """
    kind = matrix.kind
    w = matrix.panels + panel * matrix.steps * matrix.step_bytes
    upcoming = matrix.panels + next_panel * matrix.steps * matrix.step_bytes
    table = matrix.tables + (panel * VECTOR_BYTES if kind == TWELVE_BITS else 0)
    scales = address_of(floats(matrix.scales) + panel * (matrix.steps // matrix.group) * PANEL)
    if kind in COMPRESSED and rows > _MOST_PASSES * COMPRESSED_ROWS:
        _expand(kind, scratch, w, matrix.step_bytes, matrix.steps, table, scales, matrix.group)
        as_pairs = kind in PAIRED
        multiply(
            PAIRS if as_pairs else FLOAT32, x, x_stride, rows, address_of(scratch), 4 * PANEL,
            matrix.inputs // 2 if as_pairs else matrix.inputs,
            out, out_stride, columns, False, upcoming,
        )  # fmt: skip
    else:
        multiply_stored(
            kind, x, x_stride, rows, w, matrix.step_bytes, matrix.steps,
            out, out_stride, columns, 0, upcoming, table, scales, matrix.group,
        )  # fmt: skip
    if kind == TWELVE_BITS:
        start = integers(matrix.miss_starts)[panel]
        count = integers(matrix.miss_starts)[panel + 1] - start
        add_misses(integers(matrix.misses) + start, count, x, x_stride, rows, out, out_stride)
    if bias or kind == EIGHT_BITS:
        for row in range(rows):
            line = out + row * out_stride
            if kind == EIGHT_BITS:
                for column in range(columns):
                    line[column] *= floats(scales)[column]
            if bias:
                for column in range(columns):
                    line[column] += floats(bias)[column]
